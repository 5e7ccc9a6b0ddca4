//go:build interop

package interop

import (
	"crypto/x509"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A pebble is Let's Encrypt's test CA. It takes every challenge as met, and so
// connects to nothing.
type pebble struct {
	directory string
	// apiCA is a file with the CA of its API, and roots verify what it issues.
	apiCA string
	roots *x509.CertPool
}

func startPebble(t *testing.T) pebble {
	p := need(t, "pebble", "pebble")
	api, management := "127.0.0.1:"+caddytest.FreePort(), "127.0.0.1:"+caddytest.FreePort()
	config := fmt.Sprintf(`{"pebble": {"listenAddress": %q, "managementListenAddress": %q, "certificate": "tls.crt", "privateKey": "tls.key"}}`, api, management)
	caddytest.Issuer.Leaf(pki.Names("127.0.0.1")).Secret().With("ca.crt", pki.Bundle(caddytest.Root)).With("config.json", []byte(config)).Write(p.dir)
	p.env = []string{"PEBBLE_VA_ALWAYS_VALID=1", "PEBBLE_VA_NOSLEEP=1", "PEBBLE_WFE_NONCEREJECT=0"}
	cmd := p.command(t.Context(), "-config", "config.json")
	pki.Check(cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the end of the test kills it

	ca := pebble{"https://" + api + "/dir", filepath.Join(p.dir, "ca.crt"), x509.NewCertPool()}
	caddytest.Eventually(t, "pebble answers", func() bool {
		root, _ := caddytest.NewClient(management, caddytest.TLS("127.0.0.1", nil), false).Fetch("/roots/0")
		_, err := caddytest.Handshake(api, caddytest.TLS("127.0.0.1", nil))
		return err == nil && ca.roots.AppendCertsFromPEM([]byte(root))
	})
	return ca
}

func TestCertbot(t *testing.T) {
	certbot, ca := need(t, "certbot", "certbot"), startPebble(t)
	certbot.env = []string{"REQUESTS_CA_BUNDLE=" + ca.apiCA}
	certbot.args = []string{"--non-interactive", "--config-dir", "etc", "--work-dir", "work", "--logs-dir", "log", "--server", ca.directory}
	issue := func(name string, options ...string) {
		certbot.run(append([]string{
			"certonly", "--agree-tos", "--register-unsafely-without-email", "--webroot", "-w", certbot.dir, "--cert-name", name, "-d", name,
		}, options...)...)
	}
	live := filepath.Join(certbot.dir, "etc", "live")
	leaf := func(name string) string { return filepath.Join(live, name, "cert.pem") }

	issue("a.test", "--key-type", "ecdsa")
	c := caddytest.Start(t, fmt.Sprintf(":{$PORT} {\ntls_mount %s/* {\npoll_interval 1h\nremove_after 100ms\n}\n}", live))
	first := awaitFile(c, ca.roots, leaf("a.test"))
	load := hammer(c, ca.roots, "a.test")

	issue("b.test")
	awaitFile(c, ca.roots, leaf("b.test"))
	if out, ok := c.Run(append([]string{"certmount", "check"}, pki.Must(filepath.Glob(live+"/*"))...)...); !ok {
		t.Errorf("check live/* failed:\n%s", out)
	}

	certbot.run("renew", "--force-renewal", "--no-random-sleep-on-renew")
	if awaitFile(c, ca.roots, leaf("a.test")).Equal(first) {
		t.Error("certbot did not renew")
	}
	awaitFile(c, ca.roots, leaf("b.test"))

	issue("a.test", "--key-type", "rsa", "--force-renewal")
	if got := awaitFile(c, ca.roots, leaf("a.test")).PublicKeyAlgorithm; got != x509.RSA {
		t.Errorf("after the change of key type, the key is %v", got)
	}

	certbot.run("delete", "--cert-name", "b.test")
	caddytest.Eventually(t, "the deleted lineage is not served", func() bool {
		_, err := served(c, ca.roots, "b.test")
		return err != nil
	})
	load.Pause(2)
}

func TestLego(t *testing.T) {
	for name, sites := range map[string]string{
		"a glob of files":               ":{$PORT} {\ntls_mount %[1]s/*.crt\n}",
		"the directory, picked by host": "a.test:{$PORT} {\ntls_mount %[1]s\n}\nb.test:{$PORT} {\ntls_mount %[1]s\n}",
	} {
		t.Run(name, func(t *testing.T) {
			lego, ca := need(t, "lego", "lego"), startPebble(t)
			lego.env = []string{"LEGO_CA_CERTIFICATES=" + ca.apiCA}
			lego.args = []string{"--server", ca.directory, "--accept-tos", "--email", "ops@a.test", "--path", lego.dir, "--http", "--http.webroot", lego.dir}
			dir := filepath.Join(lego.dir, "certificates")
			config := fmt.Sprintf(sites, dir)

			lego.run("-d", "a.test", "run")
			lego.run("-d", "b.test", "run", "--no-bundle") // its issuer is only in b.test.issuer.crt
			c := caddytest.Start(t, config)
			awaitFile(c, ca.roots, dir+"/a.test.crt")
			first := awaitFile(c, ca.roots, dir+"/b.test.crt")

			load := hammer(c, ca.roots, "a.test", "b.test")
			lego.run("-d", "c.test", "run")
			lego.run("-d", "b.test", "renew", "--days", "9999", "--no-bundle", "--no-random-sleep")
			if awaitFile(c, ca.roots, dir+"/b.test.crt").Equal(first) {
				t.Error("lego did not renew")
			}
			load.Stop()

			c.Stop()
			c.Start(config)
			awaitFile(c, ca.roots, dir+"/a.test.crt")
			awaitFile(c, ca.roots, dir+"/b.test.crt")
			for _, s := range c.Statuses("") {
				if s.State != "current" || len(s.Warnings) > 0 {
					t.Errorf("%s is %s: %s %q", s.Path, s.State, s.Error, s.Warnings)
				}
			}
		})
	}
}
