package caddytest

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/cert-manager/csi-lib/third_party/util"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestMain(m *testing.M) { Main(m) }

// heavy leaves a test that takes many seconds to make test-all.
func heavy(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("a heavy test; make test-all runs it")
	}
}

// eventsOnly takes polls out of a test: what it then sees came by an event.
const eventsOnly = "poll_interval 1h"

// site is a Caddyfile site for a host.
func site(host string, directives ...string) string {
	return host + ":{$PORT} {\n" + strings.Join(directives, "\n") + "\n}\n"
}

// block is a directive or an option with a path and options of its own.
func block(name, path string, options ...string) string {
	if len(options) == 0 {
		return fmt.Sprintf("%s %q", name, path)
	}
	return fmt.Sprintf("%s %q {\n%s\n}", name, path, strings.Join(options, "\n"))
}

func mount(path string, options ...string) string { return block("tls_mount", path, options...) }

func app(path string, options ...string) string { return site(pki.Name, mount(path, options...)) }

// A volume is written by kubelet's own code.
type volume struct {
	dir    string
	writer *util.AtomicWriter
}

func newVolume(t *testing.T, files pki.Files) volume { return volumeAt(t.TempDir(), files) }

func volumeAt(dir string, files pki.Files) volume {
	pki.Check(os.MkdirAll(dir, 0o755))
	v := volume{dir, pki.Must(util.NewAtomicWriter(dir, "test"))}
	v.put(files)
	return v
}

func (v volume) put(files pki.Files) {
	payload := make(map[string]util.FileProjection)
	for name, content := range files {
		payload[name] = util.FileProjection{Data: content, Mode: 0o644}
	}
	pki.Check(v.writer.Write(payload, nil))
}

// rotate delivers a new certificate.
func (v volume) rotate(options ...pki.Option) *pki.Cert {
	cert := Issuer.Leaf(options...)
	v.put(cert.Secret())
	return cert
}

// issued returns a volume and the certificate in it.
func issued(t *testing.T, options ...pki.Option) (volume, *pki.Cert) {
	cert := Issuer.Leaf(options...)
	return newVolume(t, cert.Secret()), cert
}

var junk = pki.Files{"tls.crt": []byte("junk"), "tls.key": []byte("junk")}

// wantChosen asks often enough to catch a choice that is made at random.
func wantChosen(t *testing.T, c *Caddy, serverName string, want *pki.Cert) {
	t.Helper()
	for range 16 {
		state, err := Handshake(c.Addr, Unverified(serverName))
		if err != nil {
			t.Fatalf("%q gets no certificate: %v", serverName, err)
		}
		if got := state.PeerCertificates[0]; !got.Equal(want.Certificate) {
			t.Fatalf("%q gets serial %x for %v, want %x for %v", serverName, got.SerialNumber, got.DNSNames, want.SerialNumber, want.DNSNames)
		}
	}
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("%q is missing from:\n%s", part, text)
		}
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want %q", parts)
	}
	wantText(t, err.Error(), parts...)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
