package caddytest

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// stored returns the files of the values that have a purpose, or with "*" of all.
func stored(c *Caddy, purpose string) []string {
	return pki.Must(filepath.Glob(c.Data + "/caddy/certmount/v1/" + purpose + "/*.pem"))
}

// awaitValue waits for a value that holds the text.
func awaitValue(c *Caddy, purpose string, text []byte) {
	c.T.Helper()
	Eventually(c.T, "the value is stored under "+purpose, func() bool {
		return slices.ContainsFunc(stored(c, purpose), func(file string) bool {
			value, _ := os.ReadFile(file)
			return bytes.Contains(value, text)
		})
	})
}

func awaitStored(c *Caddy, cert *pki.Cert) {
	c.T.Helper()
	awaitValue(c, "persist", pki.Join(cert.ChainPEM(), cert.KeyPEM()))
}

func awaitRemembered(c *Caddy, cert *pki.Cert) {
	c.T.Helper()
	awaitValue(c, "chain", pki.Bundle(cert))
}

func shown(c *Caddy) *x509.Certificate {
	return pki.Must(Handshake(c.Addr, Unverified(pki.Name))).PeerCertificates[0]
}

func TestReplicasShareOneBootstrapPair(t *testing.T) {
	t.Parallel()
	v, data := newVolume(t, pki.Files{}), t.TempDir()
	config := app(v.dir, "bootstrap", "names "+pki.Name+" 127.0.0.1")
	replicas := []*Caddy{New(t), New(t), New(t), New(t)}
	for _, c := range replicas {
		c.Data = data
	}
	// Caddy makes its local CA under no lock, so that must be there beforehand.
	replicas[3].Start("").Stop()
	var group errgroup.Group
	for _, c := range replicas[:3] {
		group.Go(func() error { return c.TryStart(config) })
	}
	must(t, group.Wait())
	Eventually(t, "the replicas agree", func() bool {
		return shown(replicas[0]).Equal(shown(replicas[1])) && shown(replicas[0]).Equal(shown(replicas[2]))
	})
	standIn, late := shown(replicas[0]), replicas[3].Start(config)
	must(t, standIn.VerifyHostname("127.0.0.1"))
	if lines := late.Logged("loaded"); len(lines) != 1 || !strings.Contains(lines[0], standIn.SerialNumber.Text(16)) {
		t.Fatalf("the late replica made a pair of its own: %q", lines)
	}
	if late.Load(config); !shown(late).Equal(standIn) {
		t.Fatal("a reload replaced it")
	}

	// cert-manager delivers the key first, and a broken Secret ends nothing.
	v.put(Issuer.Leaf().Secret().With("tls.crt", nil))
	late.AwaitState(v.dir, "bootstrap", "empty")
	arrived := v.rotate(pki.Names(pki.Name, "127.0.0.1"))
	for _, c := range replicas {
		c.AwaitServed(arrived)
	}
	v.put(pki.Files{})
	late.AwaitState(v.dir, "stale", "missing")
	late.WantServed(arrived)
	if files := stored(late, "bootstrap"); len(files) != 1 || pki.Must(os.Stat(files[0])).Mode() != 0o600 {
		t.Fatalf("stored %q", files)
	}
}

func TestBootstrapOnlyWhenNothingHasArrived(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	config := app(v.dir, "bootstrap", "names "+pki.Name)
	c := Start(t, config)
	c.WantServed(cert)
	if c.Stop(); len(stored(c, "bootstrap"))+len(c.Logged(`"state":"bootstrap"`)) > 0 {
		t.Fatal("a pair was made")
	}
	v.put(junk)
	wantError(t, New(t).TryStart(config), "(malformed)")
}

func TestValidateAndFailedLoadsStoreNothing(t *testing.T) {
	t.Parallel()
	at, asked := responder(t)
	v, _ := issued(t, at("/good"))
	config := app(v.dir, "persist", "names "+pki.Name) + site("b.test", mount(t.TempDir(), "bootstrap", "names b.test"))
	c := New(t)
	if out, ok := c.Run("validate", "--config", c.ConfigFile(config)); !ok {
		t.Fatal(out)
	}
	c.Start("").FailLoad(config)
	if c.Stop(); len(stored(c, "*")) > 0 || asked.Load() > 0 {
		t.Fatalf("stored %q, and asked for OCSP %d times", stored(c, "*"), asked.Load())
	}
}

func TestKilledWhileRotatingItComesUpOnABrokenMount(t *testing.T) {
	heavy(t)
	t.Parallel()
	v, cert := issued(t)
	config, random := app(v.dir, "persist", "names "+pki.Name), rand.New(rand.NewPCG(1, 0))
	c := Start(t, config)
	awaitStored(c, cert)
	for range 12 {
		certs := []*pki.Cert{cert}
		writer := Hammer(t, func() error {
			certs = append(certs, v.rotate())
			return nil
		})
		time.Sleep(time.Duration(random.IntN(100_000)) * time.Microsecond) // the random moment
		c.Kill()
		writer.Stop()

		v.put(junk)
		c.Start(config).AwaitState(v.dir, "stale", "malformed")
		i := slices.IndexFunc(certs, c.Serves)
		if i < 0 {
			t.Fatalf("it came up with serial %x", shown(c).SerialNumber)
		}
		cert = certs[i]
	}
	files := stored(c, "persist")
	if len(files) != 1 || pki.Must(os.Stat(files[0])).Mode() != 0o600 {
		t.Fatalf("stored %q", files)
	}

	// The stored pair also holds back a worse one, and belongs to these names alone.
	c.Kill()
	v.rotate(pki.Expired)
	c.Start(config).WantServed(cert)
	c.Kill()
	v.put(junk)
	wantError(t, c.TryStart(app(v.dir, "persist", "names "+pki.Name+" b.test")), "(malformed)")

	expired := Issuer.Leaf(pki.Expired)
	for i, bad := range [][]byte{cert.ChainPEM(), pki.Join(cert.ChainPEM(), cert.KeyPEM()[:99]), pki.Join(expired.ChainPEM(), expired.KeyPEM())} {
		must(t, os.WriteFile(files[0], bad, 0o600))
		c.Start(config).AwaitState(v.dir, "failed", "malformed")
		if c.Kill(); len(c.Logged(`"warn"`, "ignoring certmount/v1/persist/")) != i+1 {
			t.Fatalf("value %d was not warned of", i)
		}
	}
	cert = v.rotate()
	awaitStored(c.Start(config), cert)
}

func TestFaultyStorageDelaysNoSwap(t *testing.T) {
	heavy(t)
	t.Parallel()
	for fault, cause := range map[string]string{"read-only": "read-only file system", "full": "no space left", "hanging": "deadline exceeded"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			v, c := newVolume(t, pki.Files{}), New(t)
			c.Globals = fmt.Sprintf("storage faulty %s\nstorage_clean_interval off", fault)
			c.Start(site("", mount(v.dir, "persist", "bootstrap", "names "+pki.Name)))
			must(t, shown(c).VerifyHostname(pki.Name))
			c.AwaitLog(`"warn"`, "storing certmount/v1/bootstrap/", cause)
			// Were each to wait for storage to time out, the test would.
			for range 200 {
				c.AwaitServed(v.rotate())
			}
			c.AwaitLog(`"warn"`, "storing certmount/v1/persist/", cause)
			c.Stop()
		})
	}
}
