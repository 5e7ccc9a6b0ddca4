package caddytest

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/crypto/ocsp"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// wasReset tells what Caddy does to a connection that a closing listener had
// not accepted. A missing certificate is an alert, and not this.
func wasReset(err error) bool {
	return errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || errors.Is(err, io.EOF)
}

// despiteReloads excuses a reset.
func despiteReloads(attempt func() error) func() error {
	return func() error {
		if err := attempt(); !wasReset(err) {
			return err
		}
		return nil
	}
}

// managesAName reports whether automatic HTTPS has taken on any name.
func managesAName(c *Caddy) bool {
	return strings.Contains(c.Log(), "enabling automatic TLS certificate management") || c.Escapes.Load() > 0
}

func TestFailedLoadChangesNothing(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	other, _ := issued(t)
	c := Start(t, app(v.dir))
	cert := v.rotate()
	c.AwaitServed(cert)
	for _, config := range []string{app(v.dir), app(v.dir, "settle 1s"), app(other.dir), ""} {
		c.FailLoad(config)
		c.WantServed(cert)
		if n, mounts := c.Cached(pki.Name), c.Statuses(""); n != 1 || len(mounts) != 1 || mounts[0].Path != v.dir {
			t.Fatalf("%d entries, and the mounts %+v", n, mounts)
		}
	}
	c.AwaitServed(v.rotate())
}

func TestLoadsRaceRotationsAndRollbacks(t *testing.T) {
	heavy(t)
	t.Parallel()
	v, a := issued(t)
	c := Start(t, app(v.dir))
	before, b, turn := c.Usage(), Issuer.Leaf(), 0
	load := Hammer(t,
		despiteReloads(func() error {
			_, err := Handshake(c.Addr, TLS(pki.Name, nil))
			return err
		}),
		func() error {
			turn++
			v.put([]*pki.Cert{a, b}[turn%2].Secret())
			time.Sleep(2 * time.Millisecond) // a pace, not a wait
			return nil
		})
	for i := range 200 {
		if config := app([]string{v.dir, v.dir + "/..data"}[i/8%2], fmt.Sprintf("settle %dms", 100+i/2%2)); i%4 == 3 {
			c.FailLoad(config)
		} else {
			c.Load(config)
		}
	}
	load.Stop()
	c.AwaitServed(v.rotate())
	c.AwaitUsage(before)
	if n := c.Cached(pki.Name); n != 1 || c.Escapes.Load() > 0 {
		t.Fatalf("the cache has %d entries", n)
	}
}

func TestOneCertificateInSeveralPlaces(t *testing.T) {
	t.Parallel()
	names := pki.Names("a.test", "b.test", "stock.test")
	a, shared := issued(t, names)
	b, files := newVolume(t, shared.Secret()), t.TempDir()
	shared.Secret().Write(files)
	stock := site("stock.test", fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key", files))
	c := Start(t, site("a.test", mount(a.dir))+site("b.test", mount(b.dir))+stock)
	want := func(host string, cert *pki.Cert) {
		t.Helper()
		if state, err := Handshake(c.Addr, TLS(host, nil)); err != nil || !state.PeerCertificates[0].Equal(cert.Certificate) {
			t.Fatalf("%s does not have serial %x: %v", host, cert.SerialNumber, err)
		}
	}
	Hammer(t, despiteReloads(c.Handshakes("b.test")), despiteReloads(c.Handshakes("stock.test")))

	next := a.rotate(names)
	c.Recheck()
	want("a.test", next)
	want("b.test", shared)
	want("stock.test", shared)
	c.Load(site("b.test", mount(b.dir)) + stock)
	want("b.test", shared)
	want("stock.test", shared)
}

func TestStockEntryLeavesAndTheMountKeepsItsOwn(t *testing.T) {
	t.Parallel()
	v, cert := issued(t, pki.Names(pki.Name, "stock.test"))
	c := Start(t, app(v.dir)+site("stock.test", fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key", v.dir)))
	c.Load(app(v.dir))
	c.WantServed(cert)
}

func TestBrokenMountBlocksNoReloadButATypoDoes(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := Start(t, app(v.dir))
	v.put(junk)
	c.Load(app(v.dir))
	c.Load(site(pki.Name, mount(v.dir+"/", "poll_interval 1m", "tags new")))
	for config, want := range map[string]string{
		app(v.dir + "x"): "(missing)", app(v.dir, "key tls.crt"): "(malformed)", app(v.dir, "names other.test"): "(malformed)",
	} {
		wantError(t, c.TryLoad(config), v.dir, want)
	}
	c.WantServed(cert)
	c.Kill()
	wantError(t, New(t).TryStart(app(v.dir)), v.dir+": tls.crt: holds no PEM", "(malformed)")
}

func TestAutomaticHTTPSLeavesMountedNamesAlone(t *testing.T) {
	t.Parallel()
	const public = "mounted.example.com"
	v, _ := issued(t, pki.Names(public))
	glob := t.TempDir()
	Issuer.Leaf(pki.Names("*.tenant.example.com")).Secret().Publish(glob + "/a")
	config := site(public, mount(v.dir)) + site("x.tenant.example.com", mount(glob+"/*")) +
		site("late.example.com", mount(t.TempDir(), "bootstrap", "names late.example.com"))
	c := Start(t, config)
	c.AwaitServed(v.rotate(pki.Names(public)))
	c.Load(config)
	if managesAName(c) {
		t.Fatal("Caddy manages a mounted name")
	}
	c.Load(config + site("unmounted.example.com"))
	Eventually(t, "a name with no mount does go to a CA", func() bool { return c.Escapes.Load() > 0 })
}

// responder serves OCSP at /good, and never answers at /hang.
func responder(t *testing.T) (at func(path string) pki.Option, asked *atomic.Int32) {
	asked = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request := pki.Must(pki.OCSPRequest(r))
		if asked.Add(1); strings.HasPrefix(r.URL.Path, "/hang") {
			<-t.Context().Done()
			return
		}
		_, _ = w.Write(pki.Must(ocsp.CreateResponse(Issuer.Certificate, Issuer.Certificate, ocsp.Response{
			Status: ocsp.Good, SerialNumber: request.SerialNumber, ThisUpdate: time.Now(), NextUpdate: time.Now().Add(time.Hour),
		}, Issuer.Key)))
	}))
	t.Cleanup(server.Close)
	return func(path string) pki.Option { return func(c *pki.Cert) { c.OCSPServer = []string{server.URL + path} } }, asked
}

func stapled(c *Caddy, cert *pki.Cert) bool {
	state, _ := Handshake(c.Addr, TLS(pki.Name, nil))
	_, err := ocsp.ParseResponseForCert(state.OCSPResponse, cert.Certificate, Issuer.Certificate)
	return err == nil
}

func TestOCSP(t *testing.T) {
	t.Parallel()
	at, asked := responder(t)
	v, cert := issued(t, at("/good"))
	c := Start(t, app(v.dir))
	Eventually(t, "the first staple comes", func() bool { return stapled(c, cert) })

	cert = v.rotate(at("/hang"))
	Eventually(t, "the responder is asked", func() bool { return asked.Load() == 2 })
	c.WantServed(cert)

	cert = v.rotate(at("/good"))
	Eventually(t, "the next staple comes", func() bool { return stapled(c, cert) })
	must(t, os.RemoveAll(c.Data+"/caddy/ocsp"))
	if c.Load(app(v.dir)); !stapled(c, cert) {
		t.Fatal("a reload lost the staple")
	}
}

func TestOCSPStaplingOff(t *testing.T) {
	t.Parallel()
	at, asked := responder(t)
	v, _ := issued(t, at("/good"))
	c := New(t)
	c.Globals = "ocsp_stapling off"
	c.Start(app(v.dir))
	for range 5 {
		c.AwaitServed(v.rotate(at("/good")))
	}
	if asked.Load() > 0 {
		t.Fatal("the responder was asked")
	}
}

func TestMountsDoNotCountAgainstTheCapacity(t *testing.T) {
	t.Parallel()
	dir, c := t.TempDir(), New(t)
	config := c.Config(`{"cache":{"capacity":10},"certificates":{"load_mounts":[{"path":"` + dir + `/*"}]}}`)
	c.Start(strings.Replace(config, `[{}]`, `[{"fallback_sni":"`+tenantName(0)+`"}]`, 1))
	var certs []*pki.Cert
	for i := range 30 {
		certs = append(certs, tenant(dir, i))
		c.AwaitServed(certs[i])
	}
	c.WantServed(certs...)
	// CertMagic ignores fallback_sni in a cache that is nearly full.
	if state, err := Handshake(c.Addr, Unverified("unknown.test")); err != nil || !state.PeerCertificates[0].Equal(certs[0].Certificate) {
		t.Fatalf("fallback_sni has no effect: %v", err)
	}
}
