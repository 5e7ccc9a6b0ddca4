package caddytest

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pires/go-proxyproto"
	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func proxy(upstream string, options ...string) string {
	return "reverse_proxy " + upstream + " {\ntransport mount {\n" + strings.Join(options, "\n") + "\n}\n}"
}

// front starts a site, and returns a client of it.
func front(t *testing.T, c *Caddy, directives ...string) *Client {
	t.Helper()
	v, _ := issued(t)
	c.Start(site(pki.Name, append(directives, mount(v.dir))...))
	return NewClient(c.Addr, TLS(pki.Name, nil), true)
}

func wantIdentity(t *testing.T, client *Client, cert *pki.Cert) {
	t.Helper()
	if got, err := client.Fetch("/"); err != nil || got != cert.SerialNumber.String() {
		t.Fatalf("the backend saw serial %s, want %s: %v", got, cert.SerialNumber, err)
	}
}

// One directory is the server's pair, its client certificate and both its trusts.
func TestCARollOverOnBothSides(t *testing.T) {
	t.Parallel()
	old, next := pki.NewCA("old"), pki.NewCA("new")
	secret := func(issuer *pki.Cert, cas ...*pki.Cert) pki.Files {
		return issuer.Leaf().Secret().With("ca.crt", pki.Bundle(cas...))
	}
	v, b := newVolume(t, secret(old, old)), newBackend(t).serve(backendCert(old), old)
	upstream := func(path, version string) string {
		return proxy(path+" "+b.URL, block("trust", v.dir), block("identity", v.dir), "versions "+version)
	}
	c := Start(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", v.dir)), upstream("/1", "1.1"), upstream("/2", "2")))

	var clientCert atomic.Pointer[pki.Cert]
	clientCert.Store(old.Leaf())
	requests := func(path string, http2 bool) func() error {
		return func() error {
			config := TLS(pki.Name, clientCert.Load())
			config.RootCAs = pki.Pool(old, next)
			client := NewClient(c.Addr, config, http2)
			defer client.CloseIdleConnections()
			for range 5 {
				if _, err := client.Fetch(path); err != nil {
					return err
				}
			}
			return nil
		}
	}
	// Pooled connections alone would hide credentials that have not followed.
	attempts := []func() error{requests("/1", false), requests("/2", true), requests("/2", false), requests("/1?close", true)}
	for _, step := range []func(){
		func() { v.put(secret(old, old, next)) },
		func() { b.serve(backendCert(old), old, next) },
		func() { b.serve(backendCert(next), old, next); clientCert.Store(next.Leaf()) },
		// A new identity also drains the connections on which the backend has its old certificate.
		func() { v.put(secret(next, old, next)) },
		func() { v.put(secret(next, next)) },
		func() { b.serve(backendCert(next), next) },
	} {
		// Each step has a load of its own, so that none begins before all have followed the last.
		load := Hammer(t, attempts...)
		load.Pause(4)
		step()
		c.Recheck()
		load.Pause(12)
		load.Stop()
	}
	clientCert.Store(old.Leaf())
	wantError(t, attempts[0]())
	var roles []string
	for _, s := range c.Statuses("") {
		roles = append(roles, s.Role+" "+s.State)
	}
	wantText(t, fmt.Sprint(roles), "[client current server current trust current]")
}

func TestUpstreamTrustAppliesAtOnce(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"1.1", "2", "3"} {
		ca := pki.NewCA("backends")
		cert := backendCert(ca)
		b := newBackend(t).serve(cert)
		if version == "3" {
			b.moveToHTTP3(t)
		}
		cas, c := newVolume(t, trust(Root)), New(t)
		client := front(t, c, proxy(b.URL, block("trust", cas.dir), "versions "+version))
		for i, step := range []struct {
			files   pki.Files
			trusted bool
		}{
			{trust(Root), false}, {trust(Root, ca), true}, {pki.Files{"ca.crt": []byte("junk")}, true}, {trust(Root), false},
			{trust(ca), true}, {trust(ca).With("ca.crl", ca.CRL(1, cert)), false},
		} {
			cas.put(step.files)
			c.Recheck()
			if err := client.Try(); step.trusted && err != nil || !step.trusted && !errors.Is(err, StatusError(http.StatusBadGateway)) {
				t.Fatalf("HTTP/%s, step %d: %v", version, i, err)
			}
		}
	}
}

func TestUpstreamNameIsVerified(t *testing.T) {
	t.Parallel()
	b, cas := newBackend(t).serve(Root.Leaf(pki.Names("127.0.0.2", "right.test"))), newVolume(t, trust(Root))
	trusted := block("trust", cas.dir)
	client := front(t, New(t), proxy("/ip "+b.URL, trusted), proxy("/host "+strings.Replace(b.URL, "127.0.0.1", "localhost", 1), trusted),
		proxy("/wrong "+b.URL, trusted, "tls_server_name wrong.test"), proxy("/ "+b.URL, trusted, "tls_server_name right.test"))
	must(t, client.Try())
	for _, path := range []string{"/ip", "/host", "/wrong"} {
		_, err := client.Fetch(path)
		wantError(t, err, "status 502")
	}
}

func TestSystemRoots(t *testing.T) {
	t.Parallel()
	system, private := pki.NewCA("system"), pki.NewCA("private")
	b, cas, c := newBackend(t), newVolume(t, pki.Files{}), New(t)
	c.Env = append(c.Env, "SSL_CERT_FILE="+newVolume(t, trust(system)).dir+"/ca.crt")
	b.serve(backendCert(system))
	client := front(t, c, proxy("/ "+b.URL, block("trust", cas.dir, "system_roots"), "keepalive off"), proxy("/only "+b.URL, block("trust", newVolume(t, trust(Root)).dir)))
	must(t, client.Try())
	_, err := client.Fetch("/only")
	wantError(t, err, "status 502")

	b.serve(backendCert(private))
	wantError(t, client.Try(), "status 502")
	cas.put(trust(private))
	c.Recheck()
	must(t, client.Try())
	b.serve(backendCert(system))
	must(t, client.Try())
}

func TestIdentityRotatesAndNothingPilesUp(t *testing.T) {
	t.Parallel()
	for _, versions := range []string{"1.1", "1.1 2"} {
		t.Run(versions, func(t *testing.T) {
			t.Parallel()
			v, cert := issued(t, pki.Names("spiffe://test/proxy"))
			b, c := newBackend(t).serve(backendCert(Root), Root), New(t)
			// The CAs are not a mount here, and must outlast the rotations.
			client := front(t, c, proxy(b.URL, block("identity", v.dir), "versions "+versions, "keepalive 1h", "tls_trust_pool file "+newVolume(t, trust(Root)).dir+"/ca.crt"))
			wantIdentity(t, client, cert)
			before, finish := c.Usage(), b.inFlight(t, c)
			load := Hammer(t, client.Try)
			for range 200 {
				cert = v.rotate(pki.Names("spiffe://test/proxy"))
				c.Recheck()
				wantIdentity(t, client, cert)
			}
			load.Stop()
			finish()
			c.AwaitUsage(before)
			Eventually(t, "the old connections close", func() bool { return b.open.Load() <= 3 })
		})
	}
}

func TestOptionsBehaveAsUnderTransportHTTP(t *testing.T) {
	t.Parallel()
	cas := newVolume(t, trust(Root))
	cert := Root.Leaf(pki.Names("127.0.0.1", "*.backend.test"))
	plain, proxied := newBackend(t).serve(cert), newBackend(t)
	proxied.Listener = &proxyproto.Listener{Listener: proxied.Listener, ConnPolicy: func(proxyproto.ConnPolicyOptions) (proxyproto.Policy, error) {
		return proxyproto.REQUIRE, nil
	}}
	proxied.serve(cert)
	untrusted := newBackend(t).serve(backendCert(pki.NewCA("other")))

	for name, test := range map[string]struct{ upstream, proxy, transport, path, want string }{
		"placeholder":    {plain.URL, "", "tls_server_name {query.to}.backend.test", "/about?to=blue", "HTTP/2.0 blue.backend.test"},
		"versions":       {plain.URL, "", "versions 1.1", "/about", "HTTP/1.1"},
		"timeout":        {plain.URL, "", "response_header_timeout 50ms", "/slow", "status 504"},
		"PROXY protocol": {proxied.URL, "", "proxy_protocol v2\nnetwork_proxy none\ntls_server_name a.backend.test", "/about", "HTTP/2.0 a.backend.test"},
		"network proxy":  {plain.URL, "", "network_proxy url http://127.0.0.1:" + FreePort(), "/", "status 502"},
		"healthy":        {untrusted.URL + " " + plain.URL, "health_uri /\nhealth_interval 20ms\nlb_policy first", "", "/about", "HTTP/2.0"},
		"unhealthy":      {untrusted.URL, "health_uri /\nhealth_interval 20ms", "", "/", "status 503"},
	} {
		for transport, trusted := range map[string]string{"http": "tls_trust_pool file " + cas.dir + "/ca.crt", "mount": block("trust", cas.dir)} {
			c := New(t)
			client := front(t, c,
				fmt.Sprintf("reverse_proxy %s {\n%s\ntransport %s {\n%s\n%s\n}\n}", test.upstream, test.proxy, transport, trusted, test.transport))
			cas.put(trust(Root, pki.NewCA("rotated")))
			c.Recheck()
			if test.proxy != "" {
				Eventually(t, "a health check fails", func() bool { return strings.Contains(c.Log(), "HTTP request failed") })
			}
			Eventually(t, name+" gives "+test.want+" under "+transport, func() bool {
				body, err := client.Fetch(test.path)
				return strings.Contains(fmt.Sprint(body, err), test.want)
			})
			c.Kill()
		}
	}
}

func TestHTTP3IdentityRotatesAndLeavesNoSocket(t *testing.T) {
	t.Parallel()
	socket := pki.Must(net.ListenPacket("udp", "127.0.0.1:0"))
	server := &http3.Server{Handler: newBackend(t), TLSConfig: &tls.Config{
		Certificates: []tls.Certificate{backendCert(Root).TLS()}, ClientAuth: tls.RequireAnyClientCert,
	}}
	go func() { _ = server.Serve(socket) }() // it ends with the test
	t.Cleanup(func() { _ = errors.Join(server.Close(), socket.Close()) })
	v, cert := issued(t)
	c := New(t)
	client := front(t, c, proxy("https://"+socket.LocalAddr().String(), block("identity", v.dir), block("trust", newVolume(t, trust(Root)).dir), "versions 3"))
	wantIdentity(t, client, cert)
	before := c.Usage()
	for range 20 {
		cert = v.rotate()
		c.Recheck()
		wantIdentity(t, client, cert)
	}
	c.AwaitUsage(before)
}
