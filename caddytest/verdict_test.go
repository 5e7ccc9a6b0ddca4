package caddytest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// publicCaddy returns a Caddy whose system trusts Root, and which gets its managed
// certificates from Root too. So Root stands for a public CA, and any other is private.
func publicCaddy(t *testing.T) *Caddy {
	c := withSystemRoots(t, Root)
	pki.Files{"root.crt": pki.Bundle(Root), "root.key": Root.KeyPEM()}.Write(c.Dir)
	c.Globals = fmt.Sprintf("local_certs\npki {\nca local {\nroot {\ncert %[1]s/root.crt\nkey %[1]s/root.key\n}\n}\n}\n", c.Dir)
	return c
}

// accepts makes a handshake as a client that trusts only the root of want, and must get want.
func accepts(c *Caddy, host string, want *pki.Cert) error {
	root, client := want, TLS(host, nil)
	for root.Parent != nil {
		root = root.Parent
	}
	client.RootCAs = pki.Pool(root)
	state, err := Handshake(c.Addr, client)
	if err == nil && !state.PeerCertificates[0].Equal(want.Certificate) {
		err = fmt.Errorf("got serial %x", state.PeerCertificates[0].SerialNumber)
	}
	return err
}

func wantAccepted(t *testing.T, c *Caddy, host string, want *pki.Cert) {
	t.Helper()
	if err := accepts(c, host, want); err != nil {
		t.Fatalf("a client of %s does not connect with serial %s: %v", host, serialOf(want), err)
	}
}

func awaitAccepted(t *testing.T, c *Caddy, host string, want *pki.Cert) {
	t.Helper()
	Eventually(t, "a client of "+host+" connects with serial "+serialOf(want), func() bool { return accepts(c, host, want) == nil })
}

// wantConnects is for a managed certificate, whose serial number the test does not know.
func wantConnects(t *testing.T, c *Caddy, host, when string) {
	t.Helper()
	if _, err := Handshake(c.Addr, TLS(host, nil)); err != nil {
		t.Fatalf("%s, a client of %s fails: %v", when, host, err)
	}
}

func awaitConnects(t *testing.T, c *Caddy, host string) {
	t.Helper()
	Eventually(t, "a client of "+host+" connects", func() bool {
		_, err := Handshake(c.Addr, TLS(host, nil))
		return err == nil
	})
}

// A statusAnswer has the two verdicts of the admin API.
type statusAnswer struct {
	Ready  *bool
	Mounts []struct {
		Path    string
		Serving *bool
	}
}

func askStatus(t *testing.T, c *Caddy) (answer statusAnswer) {
	t.Helper()
	_, body := c.Call(http.MethodGet, "/certmount/status", "")
	must(t, json.Unmarshal([]byte(body), &answer))
	return answer
}

// wantWorking checks that the command, the metric and the admin API agree on whether a mount works.
func wantWorking(t *testing.T, c *Caddy, path string, want bool) {
	t.Helper()
	wantExit(t, c, want, "status")
	wantMetric(t, c, series("serving", path, "server"), map[bool]float64{true: 1}[want])
	for _, m := range askStatus(t, c).Mounts {
		if m.Path == path && (m.Serving == nil || *m.Serving != want) {
			t.Errorf("the field serving of %s is absent, or not %v", path, want)
		}
	}
}

// serveBriefly has Caddy take a certificate that expires in a few seconds. On a
// busy machine one may expire on its way, and then the next is delivered.
func serveBriefly(t *testing.T, c *Caddy, dir string, names ...string) (cert *pki.Cert) {
	t.Helper()
	Eventually(t, "a brief certificate is served", func() bool {
		cert = Issuer.Leaf(pki.Names(names...), pki.Valid(-time.Hour, 3*time.Second))
		cert.Secret().Publish(dir)
		c.Recheck()
		return c.Serves(cert)
	})
	return cert
}

// published returns a new directory that holds the files.
func published(t *testing.T, files pki.Files) string {
	dir := t.TempDir()
	files.Publish(dir)
	return dir
}
