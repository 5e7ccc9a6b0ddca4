package caddytest

import (
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"testing"

	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var httpVersions = []string{"1", "2", "3"}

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
			for _, version := range httpVersions {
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

// askHost is requestAs for a host that no URL can hold, and returns the answer's body.
func askHost(t *testing.T, c *Caddy, version string, config *tls.Config, host string) (string, error) {
	config = config.Clone()
	config.InsecureSkipVerify = true
	client := NewClient(c.Addr, config, version == "2")
	if version == "3" {
		client = http3Client(t, c, nil)
		client.Transport.(*http3.Transport).TLSClientConfig = config
	}
	defer client.CloseIdleConnections()
	return fetchHost(t, client, host)
}

// fetchHost sends a request for any host over the client's connection.
func fetchHost(t *testing.T, client *Client, host string) (string, error) {
	request := pki.Must(http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+pki.Name, nil))
	request.Host = host
	resp, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = StatusError(resp.StatusCode)
	}
	return string(body), err
}

// Caddy's host matcher and its SNI matcher do not agree on which site such a name is for.
func TestServerNameThatIsNoHostNameGets421(t *testing.T) {
	t.Parallel()
	const misdirected = StatusError(http.StatusMisdirectedRequest)
	pair, _ := mounted(t, "secure.test", "*.wild.test")
	other, _ := mounted(t, "other.test")
	secure := siteOf("secure.test *.wild.test", pair, clientAuth(block("verifier mount", published(t, trust(Root)))), "respond secret")

	for name, setup := range map[string]struct{ globals, sites string }{
		"a hostless site": {"", secure + site("", other)},
		"fallback_sni":    {"fallback_sni secure.test", secure},
	} {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			c.Globals = setup.globals
			c.Start(setup.sites)
			for _, version := range httpVersions {
				for name, test := range map[string]struct {
					serverName string
					cert       *pki.Cert
					want       error
				}{
					"a host name":                        {"secure.test", Root.Leaf(), nil},
					"an underscore":                      {"my_host.wild.test", Root.Leaf(), nil},
					"brackets with no certificate":       {"[secure.test]", nil, misdirected},
					"brackets with a certificate":        {"[secure.test]", Root.Leaf(), misdirected},
					"an opening bracket":                 {"[secure.test", nil, misdirected},
					"a closing bracket":                  {"secure.test]", nil, misdirected},
					"an empty label with no certificate": {".wild.test", nil, misdirected},
					"an empty label with a certificate":  {".wild.test", Root.Leaf(), misdirected},
				} {
					t.Run("HTTP"+version+" "+name, func(t *testing.T) {
						body, err := askHost(t, c, version, TLS(test.serverName, test.cert), test.serverName)
						if test.serverName == "[secure.test]" && test.cert == nil && isAlert(err) {
							return // Caddy may give this name the site's policy, which needs a certificate
						}
						if !errors.Is(err, test.want) {
							t.Errorf("the request gave %q and the error %v, want the error %v", body, err, test.want)
						}
					})
				}
			}
		})
	}
}
