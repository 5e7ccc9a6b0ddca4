package caddytest

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A flatFolder has one file for each tenant, with its chain and its key.
type flatFolder struct {
	*Caddy
	dir string
	// tell is what an operator must do after a file is renamed into place, if anything.
	tell func(path string, content []byte)
}

func newFlatFolder(b *testing.B) *flatFolder {
	f := &flatFolder{Caddy: New(b), dir: b.TempDir(), tell: func(string, []byte) {}}
	for i := range fleetSize {
		cert := Issuer.Leaf(pki.Names(tenantName(i)))
		pki.Files{tenantName(i) + ".pem": pki.Join(cert.ChainPEM(), cert.KeyPEM())}.Write(f.dir)
	}
	return f
}

func (f *flatFolder) underCaddy() *flatFolder {
	f.Start(site("", mount(f.dir+"/*.pem")))
	return f
}

// underHAProxy tells it of each file through its runtime API.
func (f *flatFolder) underHAProxy(b *testing.B) *flatFolder {
	socket := f.Dir + "/haproxy.sock"
	pki.Files{"haproxy.cfg": fmt.Appendf(nil, `global
	maxconn 100
	stats socket %s level admin
frontend tenants
	mode http
	timeout client 10s
	bind %s ssl crt %s/
	http-request return status 200
`, socket, f.Addr, f.dir)}.Write(f.Dir)
	cmd := exec.CommandContext(b.Context(), "haproxy", "-f", f.Dir+"/haproxy.cfg")
	if err := cmd.Start(); err != nil {
		b.Fatalf("this benchmark needs HAProxy: %v", err)
	}
	b.Cleanup(func() { _ = cmd.Wait() }) // it is killed
	Eventually(b, "HAProxy listens", func() bool { return f.Handshakes(tenantName(0))() == nil })
	f.tell = func(path string, content []byte) {
		for _, command := range []string{fmt.Sprintf("set ssl cert %s <<\n%s\n", path, content), "commit ssl cert " + path + "\n"} {
			conn := pki.Must(net.Dial("unix", socket))
			pki.Must(io.WriteString(conn, command))
			pki.Must(io.ReadAll(conn))
			pki.Check(conn.Close())
		}
	}
	return f
}

// swap times one rotation, from the rename to the end of the first handshake that shows it.
func (f *flatFolder) swap(round int) float64 {
	name := tenantName(round * 7919 % fleetSize)
	cert := Issuer.Leaf(pki.Names(name))
	path, content := f.dir+"/"+name+".pem", pki.Join(cert.ChainPEM(), cert.KeyPEM())
	pki.Check(os.WriteFile(path+"~", content, 0o600))
	quiet()

	start := time.Now()
	pki.Check(os.Rename(path+"~", path))
	for f.tell(path, content); !f.Serves(cert); {
		if time.Since(start) > patience {
			f.T.Fatal("the new certificate is not served")
		}
	}
	return milliseconds(time.Since(start))
}

func (f *flatFolder) bareHandshake(round int) float64 {
	return (&peer{Caddy: f.Caddy}).bareHandshake(round)
}

func BenchmarkFlatFolder(b *testing.B) {
	haproxy, ours := newFlatFolder(b).underHAProxy(b), newFlatFolder(b).underCaddy()
	compare("A file renamed among 10,000, ms", 300,
		&contender{name: "HAProxy, told through its API", sample: haproxy.swap},
		&contender{name: "certmount", sample: ours.swap},
		&contender{name: "floor: a bare handshake with HAProxy", sample: haproxy.bareHandshake},
		&contender{name: "floor: a bare handshake with Caddy", sample: ours.bareHandshake})
}
