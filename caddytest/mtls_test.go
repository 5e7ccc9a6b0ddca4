package caddytest

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// verifying starts a site whose clients are verified at the handshake.
func verifying(t *testing.T, dir string, options ...string) *Caddy {
	t.Helper()
	v, _ := issued(t)
	return Start(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", dir, options...))))
}

func (c *Caddy) wantAdmitted(t *testing.T, clients ...*pki.Cert) {
	t.Helper()
	for _, client := range clients {
		if err := Request(c.Addr, TLS(pki.Name, client)); err != nil {
			t.Fatalf("serial %x of %s is refused: %v", client.SerialNumber, client.Issuer, err)
		}
	}
}

func (c *Caddy) wantTurnedAway(t *testing.T, clients ...*pki.Cert) {
	t.Helper()
	for _, client := range clients {
		if err := Request(c.Addr, TLS(pki.Name, client)); !isAlert(err) {
			t.Fatalf("serial %x of %s got %v, want a refused handshake", client.SerialNumber, client.Issuer, err)
		}
	}
}

// isAlert tells a refusal from an answer. With TLS 1.3 the client may see the
// connection close before it reads the alert.
func isAlert(err error) bool { return err != nil && !errors.As(err, new(StatusError)) }

func (c *Caddy) wantRefusals(t *testing.T, dir, reason string, want float64) {
	t.Helper()
	if got := c.Metrics()[series("peer_refusals_total", dir, "trust", reason)]; got != want {
		t.Errorf("%v refusals are counted as %s, want %v", got, reason, want)
	}
}

func TestPeersAdmitOnlyTheNamed(t *testing.T) {
	t.Parallel()
	ca, id := pki.NewCA("clients"), pki.Names("spiffe://prod/ns/web/sa/a")
	revoked, serverOnly := ca.Leaf(id), ca.Leaf(id, pki.Usage(x509.ExtKeyUsageServerAuth))
	cas := newVolume(t, trust(ca).With("ca.crl", ca.CRL(1, revoked)))
	const peers = "peers *.ops.test 10.0.0.1 ann@corp.test spiffe://prod/ns/web/*"
	c := verifying(t, cas.dir, peers)
	c.wantAdmitted(t, ca.Leaf(id), ca.Leaf(pki.Names("other.test", "a.ops.test")), ca.Leaf(pki.Names("10.0.0.1")),
		ca.Leaf(func(c *pki.Cert) { c.EmailAddresses = []string{"ann@corp.test"} }))
	for reason, clients := range map[string][]*pki.Cert{
		"wrong_name": {
			ca.Leaf(pki.Names("a.b.ops.test")), ca.Leaf(pki.Names("spiffe://prod/ns/webhooks/sa/a")),
			ca.Leaf(func(c *pki.Cert) { c.Subject.CommonName = "a.ops.test" }),
		},
		"untrusted": {pki.NewCA("clients").Leaf(id)}, "expired": {ca.Leaf(id, pki.Expired)}, "revoked": {revoked}, "wrong_usage": {serverOnly},
	} {
		t.Run(reason, func(t *testing.T) {
			c.wantTurnedAway(t, clients...)
			c.wantRefusals(t, cas.dir, reason, float64(len(clients)))
		})
	}
	t.Run("allow wrong_usage", func(t *testing.T) {
		c := verifying(t, cas.dir, peers, "allow wrong_usage")
		c.wantAdmitted(t, serverOnly)
		c.wantTurnedAway(t, ca.Leaf(pki.Usage(x509.ExtKeyUsageServerAuth)))
	})
}

func TestEachRouteHasItsOwnPeers(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	cas := newVolume(t, trust(Root))
	c := Start(t, site(pki.Name, mount(v.dir), "respond ok", clientAuth(block("verifier mount", cas.dir)),
		"@admin path /admin", block("tls_mount_verify @admin", cas.dir, "peers admin.test"),
		"@api path /api", block("tls_mount_verify @api", cas.dir, "peers api.test")))
	client := NewClient(c.Addr, TLS(pki.Name, Issuer.Leaf(pki.Names("api.test"))), true)
	_, err := client.Fetch("/api")
	must(t, err)
	_, err = client.Fetch("/admin")
	wantError(t, err, "status 403")
}

func TestPeerOptionsThatCannotWorkFailTheConfig(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	cas, c := newVolume(t, trust(Root)), Start(t, "")
	verifier := func(options ...string) string { return clientAuth(block("verifier mount", cas.dir, options...)) }
	for want, directive := range map[string]string{
		"can match no certificate": verifier("peers spiffe://prod/*/web"),
		"wrong argument count":     verifier("peers"),
		"NO_SUCH_PEER":             verifier("peers {env.NO_SUCH_PEER}"),
		"needs peers":              verifier("allow wrong_usage"),
		"cannot be allowed":        verifier("peers a.test", "allow expired"),
		"close_streams":            verifier("close_streams"),
		"only to clients":          proxy("127.0.0.1:1", block("trust", cas.dir, "peers a.test", "allow wrong_usage")),
	} {
		t.Run(want, func(t *testing.T) { wantError(t, c.TryLoad(site(pki.Name, mount(v.dir), directive)), want) })
	}
}

func TestUpstreamPeersReplaceOnlyTheHostName(t *testing.T) {
	t.Parallel()
	ca, id := pki.NewCA("mesh"), pki.Names("spiffe://prod/api")
	revoked := ca.Leaf(id)
	b, cas, c := newBackend(t).serve(ca.Leaf(id)), newVolume(t, trust(ca).With("ca.crl", ca.CRL(1, revoked))), New(t)
	client := front(t, c, proxy("/ "+b.URL, block("trust", cas.dir, "peers spiffe://prod/api"), "keepalive off"), proxy("/host "+b.URL, block("trust", cas.dir)))
	must(t, client.Try())
	for reason, cert := range map[string]*pki.Cert{
		"wrong_name": ca.Leaf(pki.Names("127.0.0.1", "spiffe://prod/db")), "untrusted": pki.NewCA("mesh").Leaf(id), "revoked": revoked,
		"expired": ca.Leaf(id, pki.Expired), "wrong_usage": ca.Leaf(id, pki.Usage(x509.ExtKeyUsageClientAuth)),
	} {
		t.Run(reason, func(t *testing.T) {
			b.serve(cert)
			wantError(t, client.Try(), "status 502")
			c.wantRefusals(t, cas.dir, reason, 1)
		})
	}
	t.Run("without peers", func(t *testing.T) {
		b.serve(ca.Leaf(id))
		_, err := client.Fetch("/host")
		wantError(t, err, "status 502")
		c.wantRefusals(t, cas.dir, "wrong_name", 2)
	})
}

// holding is a client that picks among its certificates as a browser does: the
// first that the server's CA names allow, or the very first if it names none.
func holding(certs ...*pki.Cert) *tls.Config {
	config := &tls.Config{ServerName: pki.Name, RootCAs: roots}
	for _, cert := range certs {
		config.Certificates = append(config.Certificates, cert.TLS())
	}
	return config
}

// namedCAs returns the names in the server's certificate request.
func namedCAs(t *testing.T, c *Caddy) (names [][]byte) {
	t.Helper()
	config, asked := TLS(pki.Name, nil), false
	config.GetClientCertificate = func(request *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		names, asked = request.AcceptableCAs, true
		return new(tls.Certificate), nil
	}
	if _, err := Handshake(c.Addr, config); !asked {
		t.Fatalf("no certificate was asked for: %v", err)
	}
	return names
}

func TestClientWithSeveralCertificatesGetsThroughARollOver(t *testing.T) {
	t.Parallel()
	old, next, unrelated := pki.NewCA("old"), pki.NewCA("next"), pki.NewCA("unrelated")
	v, _ := issued(t)
	cas := newVolume(t, trust(old))
	config := site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir)))
	c := Start(t, config)
	before, after := holding(unrelated.Leaf(), old.Leaf()), holding(unrelated.Leaf(), next.Leaf(), old.Leaf())

	var client atomic.Pointer[tls.Config]
	client.Store(before)
	attempt := func() error { return Request(c.Addr, client.Load()) }
	load := Hammer(t, attempt, attempt)
	for _, step := range []func(){
		func() { client.Store(after) }, func() { cas.put(trust(old, next)) }, func() { cas.put(trust(next)) },
	} {
		load.Pause(8)
		step()
		c.Recheck()
	}
	load.Pause(8)
	load.Stop()
	wantError(t, Request(c.Addr, before))
}

func TestUnrelatedCertificateLocksNoAnonymousClientOut(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, site(pki.Name, mount(v.dir), clientAuth("mode request", block("verifier mount", newVolume(t, trust(Root)).dir))))
	must(t, Request(c.Addr, holding(pki.NewCA("unrelated").Leaf())))
}

func TestPinnedClientFindsItsCertificate(t *testing.T) {
	t.Parallel()
	pinned := pki.NewCA("not trusted").Leaf(func(c *pki.Cert) { c.Subject.CommonName = "pinned" })
	must(t, Request(verifying(t, newVolume(t, trust(pinned)).dir).Addr, holding(pinned)))
}

func TestTooManyCANamesAreLeftOut(t *testing.T) {
	t.Parallel()
	many := []*pki.Cert{Root}
	for i := range 70 {
		many = append(many, pki.NewCA(fmt.Sprintf("%01000d", i)))
	}
	c := verifying(t, newVolume(t, trust(many...)).dir)
	c.wantAdmitted(t, Root.Leaf())
	c.AwaitLog("names no CAs", "too long")
}

func TestCANamesChangeNothingElse(t *testing.T) {
	t.Parallel()
	v, cert := issued(t, pki.Names(pki.Name, "public.test"))
	cas := newVolume(t, trust(Root))
	c := Start(t, site(pki.Name, mount(v.dir), "tls {\nprotocols tls1.3\nclient_auth {\n"+block("verifier mount", cas.dir)+"\n}\n}")+site("public.test", mount(v.dir)))
	must(t, Request(c.Addr, TLS("public.test", nil)))
	wantError(t, Request(c.Addr, TLS(pki.Name, nil)))

	config := TLS(pki.Name, Root.Leaf())
	config.NextProtos = []string{"h2"}
	if state, err := Handshake(c.Addr, config); err != nil || state.NegotiatedProtocol != "h2" || !state.PeerCertificates[0].Equal(cert.Certificate) {
		t.Errorf("got the protocol %q, or another certificate: %v", state.NegotiatedProtocol, err)
	}
	config.MaxVersion = tls.VersionTLS12
	wantError(t, Request(c.Addr, config), "protocol version")
}

func TestMetricsOfDatesAndRefusals(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	expired, _ := issued(t, pki.Expired, pki.Names("expired.test"))
	list := Issuer.List(1, pki.Dated(-time.Hour, time.Hour))
	cas := newVolume(t, trust(Root).With("ca.crl", pki.Join(Root.List(1), list)))
	config := site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir))) + site("expired.test", mount(expired.dir))
	c := Start(t, config)
	c.wantTurnedAway(t, Root.Leaf(pki.Expired))
	c.Load(config)
	metrics := c.Metrics()
	for name, want := range map[string]int64{
		series("serving", v.dir, "server"):                            1,
		series("serving", expired.dir, "server"):                      0,
		series("serving", cas.dir, "trust"):                           1,
		series("not_before_timestamp_seconds", v.dir, "server"):       cert.NotBefore.Unix(),
		series("crl_next_update_timestamp_seconds", cas.dir, "trust"): pki.Must(x509.ParseRevocationList(derOf(list))).NextUpdate.Unix(),
		series("peer_refusals_total", cas.dir, "trust", "expired"):    1,
		series("peer_refusals_total", cas.dir, "trust", "revoked"):    0,
	} {
		if got, ok := metrics[name]; !ok || got != float64(want) {
			t.Errorf("%s is %v (present: %t), want %d", name, got, ok, want)
		}
	}
}

func TestPeerOptionsInJSON(t *testing.T) {
	t.Parallel()
	cas, c := newVolume(t, trust(Root).With("ca.crl", Root.CRL(1))), New(t)
	options := []string{"peers a.test", "allow wrong_usage", "require_crl", "close_streams"}
	adapted, _ := c.Run("adapt", "--config", c.ConfigFile(site(pki.Name, block("tls_mount_verify", cas.dir, options...))))
	wantText(t, adapted, `"peers":["a.test"]`, `"allow":["wrong_usage"]`, `"require_crl":true`, `"close_streams":true`)

	v, _ := issued(t)
	wantError(t, c.TryStart(c.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q,"trust":{"path":%q,"peers":["a.test"]}}]}}`, v.dir, cas.dir))), "apply only to peers")
}

func TestTwoVerifiersMustBothAccept(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	a, b := pki.NewCA("a"), pki.NewCA("b")
	c := Start(t, site(pki.Name, mount(v.dir), clientAuth(
		block("verifier mount", newVolume(t, trust(Root, a)).dir), block("verifier mount", newVolume(t, trust(Root, b)).dir))))
	c.wantAdmitted(t, Root.Leaf())
	c.wantTurnedAway(t, a.Leaf(), b.Leaf())
}
