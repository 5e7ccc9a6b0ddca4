package caddytest

import (
	"context"
	"errors"
	"net"
	"net/http"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// straddle returns an HTTP/2 client whose one connection is accepted before a
// load and finishes its handshake after it. Caddy never shuts that connection
// down, so the replaced config goes on serving it.
func straddle(c *Caddy, cert *pki.Cert, load func()) *Client {
	c.T.Helper()
	conns := make(chan net.Conn, 1)
	conn := pki.Must(net.Dial("tcp", c.Addr))
	c.T.Cleanup(func() { _ = conn.Close() })
	conns <- conn
	close(conns)
	// Connections are accepted in order, so this one shows that the first was.
	_, _ = Handshake(c.Addr, Unverified(pki.Name))
	load()

	client := NewClient(c.Addr, TLS(pki.Name, cert), true)
	client.Transport.(*http.Transport).DialContext = func(context.Context, string, string) (net.Conn, error) {
		if conn, ok := <-conns; ok {
			return conn, nil
		}
		return nil, errConnectionClosed
	}
	return client
}

var errConnectionClosed = errors.New("the server has closed the connection")

// workingStraddler tries again if a slow machine lets Caddy drop the
// connection for being idle.
func workingStraddler(c *Caddy, cert *pki.Cert, config string, load func()) (client *Client) {
	c.T.Helper()
	Eventually(c.T, "a connection outlives its config", func() bool {
		c.Load(config)
		client = straddle(c, cert, load)
		return client.Try() == nil
	})
	return client
}

func TestTrustFollowsAConnectionOnAReplacedConfig(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		directives func(dir, backend string, options ...string) []string
		refusal    StatusError
	}{
		"tls_mount_verify": {func(dir, _ string, options ...string) []string {
			return []string{clientAuth("mode require"), block("tls_mount_verify", dir, options...)}
		}, http.StatusForbidden},
		"transport mount": {func(dir, backend string, options ...string) []string {
			return []string{proxy(backend, block("trust", dir, options...))}
		}, http.StatusBadGateway},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ca := pki.NewCA("peers")
			v, _ := issued(t)
			cas, b, c := newVolume(t, trust(ca)), newBackend(t).serve(backendCert(ca)), Start(t, "")
			config := func(options ...string) string {
				return site(pki.Name, append(test.directives(cas.dir, b.URL, options...), mount(v.dir))...)
			}
			wantRefusal := func(t *testing.T, client *Client) {
				t.Helper()
				if err := client.Try(); !errors.Is(err, test.refusal) {
					t.Fatalf("got %v, want %v", err, test.refusal)
				}
			}

			for name, next := range map[string]string{"the same mount": config(), "other options": config("settle 1s")} {
				t.Run(name, func(t *testing.T) {
					cas.put(trust(ca))
					client := workingStraddler(c, ca.Leaf(), config(), func() { c.Load(next) })
					cas.put(trust(ca, Root))
					c.Recheck()
					must(t, client.Try())
					cas.put(trust(Root))
					c.Recheck()
					wantRefusal(t, client)
				})
			}
			t.Run("the new config lacks the mount", func(t *testing.T) {
				cas.put(trust(ca))
				client := workingStraddler(c, ca.Leaf(), config(), func() { c.Load(config()) })
				c.Load(app(v.dir))
				must(t, client.Try())
				cas.put(trust(Root))
				Eventually(t, "the peer is refused", func() bool { return client.Try() != nil })
			})
		})
	}
}

func TestVerifierOfAReplacedConfigFollowsItsMount(t *testing.T) {
	t.Parallel()
	removed, added := pki.NewCA("removed"), pki.NewCA("added")
	v, _ := issued(t)
	cas := newVolume(t, trust(removed))
	config := site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir)))
	c := Start(t, config)
	replaceCA := func() {
		c.Load(config)
		cas.put(trust(added))
		c.Recheck()
	}
	wantError(t, straddle(c, removed.Leaf(), replaceCA).Try())
	cas.put(trust(removed))
	workingStraddler(c, added.Leaf(), config, replaceCA)
}

func TestVerifiedConnectionFollowsAMountThatTheNewConfigLacks(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	cas := newVolume(t, trust(Root))
	config := site(pki.Name, mount(v.dir), onlyVerifier(cas.dir))
	c := Start(t, config)
	client := workingStraddler(c, Root.Leaf(), config, func() { c.Load(config) })
	c.Load(app(v.dir))
	must(t, client.Try())
	cas.put(trust(pki.NewCA("next")))
	Eventually(t, "the connection is closed", func() bool { return errors.Is(client.Try(), errConnectionClosed) })
}

func TestTenantIsServedToAConnectionOnAReplacedConfig(t *testing.T) {
	t.Parallel()
	dir, c := t.TempDir(), New(t)
	Issuer.Leaf().Secret().Publish(dir + "/a")
	before, after := site("", mount(dir+"/*")), site("", mount(dir+"/*", "settle 50ms"))
	c.Start(before)
	workingStraddler(c, nil, before, func() { c.Load(after) })
}
