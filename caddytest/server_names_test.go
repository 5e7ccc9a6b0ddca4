package caddytest

import (
	"errors"
	"net/http"
	"testing"

	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// requestAs sends one name in the handshake, and another as the request's host.
func requestAs(t *testing.T, c *Caddy, version, serverName, host string, cert *pki.Cert) error {
	config := TLS(serverName, cert)
	config.InsecureSkipVerify = true
	client := NewClient(c.Addr, config, version == "2")
	if version == "3" {
		client = http3Client(t, c, cert)
		client.Transport.(*http3.Transport).TLSClientConfig = config
	}
	defer client.CloseIdleConnections()
	client.URL = "https://" + host
	return client.Try()
}

// Unicode folds these letters to ASCII ones, and the parts of Caddy do not agree on that.
func TestServerNameThatIsNotASCIIGets421(t *testing.T) {
	t.Parallel()
	const (
		host        = "desk.example.test"
		misdirected = StatusError(http.StatusMisdirectedRequest)
	)
	verifier := clientAuth(block("verifier mount", published(t, trust(Root))))
	wildcard, _ := mounted(t, "*.example.test")
	exact, _ := mounted(t, host)
	other, _ := mounted(t, "other.test")

	for name, setup := range map[string]struct{ globals, sites string }{
		"a wildcard pair": {"", site(host, wildcard, verifier)},
		"a hostless site": {"", site(host, exact, verifier) + site("", other)},
		"fallback_sni":    {"fallback_sni " + host, site(host, exact, verifier)},
	} {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			c.Globals = setup.globals
			c.Start(setup.sites)
			for _, version := range []string{"1", "2", "3"} {
				for name, test := range map[string]struct {
					serverName string
					cert       *pki.Cert
					want       error
					// mayFailHandshake is for a name whose lower case is the host. A release of Caddy
					// may give it the policy of the site, which needs a certificate.
					mayFailHandshake bool
				}{
					"ASCII":                      {serverName: host, cert: Root.Leaf()},
					"ASCII capitals":             {serverName: "DESK.example.test", cert: Root.Leaf()},
					"U+017F with no certificate": {serverName: "de\u017fk.example.test", want: misdirected},
					"U+017F with a certificate":  {serverName: "de\u017fk.example.test", cert: Root.Leaf(), want: misdirected},
					"U+212A with no certificate": {serverName: "des\u212a.example.test", want: misdirected, mayFailHandshake: true},
					"U+212A with a certificate":  {serverName: "des\u212a.example.test", cert: Root.Leaf(), want: misdirected},
				} {
					t.Run("HTTP"+version+" "+name, func(t *testing.T) {
						err := requestAs(t, c, version, test.serverName, host, test.cert)
						if test.mayFailHandshake && isAlert(err) {
							return
						}
						if !errors.Is(err, test.want) {
							t.Errorf("the request gave the error %v, want %v", err, test.want)
						}
					})
				}
			}
		})
	}
}
