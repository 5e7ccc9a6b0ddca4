package caddytest

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// stockSites names its files from Caddy's working directory.
const stockSites = `app.test:{$PORT} {
	tls app.crt app.key
	reverse_proxy %s {
		transport http {
			tls_client_auth identity.crt identity.key
			tls_trust_pool file backends.pem more/backends.pem
		}
	}
}
*.shop.test:{$PORT} {
	tls wild.crt wild.key
	tls {
		client_auth {
			trust_pool file staff.pem more/partners.pem
		}
	}
}
`

func TestMovingIsOneWordForEachUse(t *testing.T) {
	t.Parallel()
	c, b := New(t), newBackend(t)
	var (
		app, wild, identity *pki.Cert
		clients             map[string]*pki.Cert
		backendCAs          []*pki.Cert
	)
	renewAll := func() {
		staff, partners, identities := pki.NewCA("staff"), pki.NewCA("partners"), pki.NewCA("identities")
		app, wild, identity = Issuer.Leaf(), leafOf("*.shop.test"), identities.Leaf()
		backendCAs = []*pki.Cert{pki.NewCA("backends"), pki.NewCA("more backends")}
		clients = map[string]*pki.Cert{
			"staff": staff.Leaf(), "partner": partners.Intermediate("team").Leaf(), "expired": staff.Leaf(pki.Expired),
			"stranger": Issuer.Leaf(), "anonymous": nil, "former staff": clients["staff"], "former partner": clients["partner"],
		}
		pki.Files{
			"app.crt": app.ChainPEM(), "app.key": app.KeyPEM(), "wild.crt": wild.ChainPEM(), "wild.key": wild.KeyPEM(),
			"identity.crt": identity.ChainPEM(), "identity.key": identity.KeyPEM(), "staff.pem": pki.Bundle(staff), "more/partners.pem": pki.Bundle(partners),
			"backends.pem": pki.Bundle(backendCAs[0]), "more/backends.pem": pki.Bundle(backendCAs[1]),
		}.Write(c.Dir)
	}
	observe := func() map[string]bool {
		seen := map[string]bool{"pair": c.Serves(app), "wildcard": serialShown(c.Addr, "a.shop.test") == serialOf(wild)}
		for name, client := range clients {
			seen[name] = Request(c.Addr, TLS("a.shop.test", client)) == nil
		}
		for _, ca := range append(backendCAs, Root) {
			b.serve(backendCert(ca), identity.Parent)
			client := NewClient(c.Addr, TLS(pki.Name, nil), false)
			body, _ := client.Fetch("/?close") // a failure has no serial
			client.CloseIdleConnections()
			seen[ca.Subject.CommonName] = body == identity.SerialNumber.String()
		}
		maps.DeleteFunc(seen, func(_ string, works bool) bool { return !works })
		return seen
	}
	want := map[string]bool{"pair": true, "wildcard": true, "staff": true, "partner": true, "backends": true, "more backends": true}

	renewAll()
	stock := fmt.Sprintf(stockSites, b.serve(backendCert(Root)).URL)
	moved := strings.NewReplacer("tls app", "tls_mount app", "tls wild", "tls_mount wild", "transport http", "transport mount", "\ttrust_pool file", "\tverifier mount").Replace(stock)
	if err := c.TryStart(stock); err != nil && strings.Contains(err.Error(), "conflicting client auth") {
		t.Skip("this release of Caddy cannot merge a site's two tls directives")
	} else if must(t, err); !maps.Equal(observe(), want) {
		t.Fatalf("before the move, got %v, want %v", observe(), want)
	}
	if c.Load(moved); !maps.Equal(observe(), want) {
		t.Fatalf("after the move, got %v, want %v", observe(), want)
	}
	renewAll()
	Eventually(t, "every file has rotated", func() bool { return maps.Equal(observe(), want) })
}

func TestTrustMountTakesSeveralPaths(t *testing.T) {
	t.Parallel()
	for name, directive := range map[string]string{
		"verifier":               clientAuth("verifier mount %s %s"),
		"verifier's block":       clientAuth("verifier mount {\npem_file %s\npem_file %s\n}"),
		"handler":                clientAuth("mode request") + "\ntls_mount_verify %s %s",
		"handler with a matcher": clientAuth("mode request") + "\ntls_mount_verify * %s %s",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			first, second, next := pki.NewCA("first"), pki.NewCA("second"), pki.NewCA("next")
			revoked := next.Leaf()
			a, b := newVolume(t, trust(first)), newVolume(t, trust(second))
			pair, _ := mounted(t, pki.Name)
			c := New(t)
			wantError(t, c.TryStart(site(pki.Name, pair, fmt.Sprintf(directive, a.dir, b.dir+"/none.pem"))), b.dir+"/none.pem")
			c.Start(site(pki.Name, pair, fmt.Sprintf(directive, a.dir+"/ca.crt", b.dir)))
			c.wantAdmitted(t, first.Leaf(), second.Leaf())

			b.put(pki.Files{"ca.crt": []byte("junk")})
			wantText(t, c.AwaitState(a.dir+"/ca.crt", "stale", "malformed").Error, b.dir)
			c.wantAdmitted(t, first.Leaf(), second.Leaf())

			b.put(trust(next).With("ca.crl", next.CRL(1, revoked)))
			refuses := func(client *pki.Cert) bool { return Request(c.Addr, TLS(pki.Name, client)) != nil }
			Eventually(t, "the second path has rotated", func() bool { return !refuses(next.Leaf()) && refuses(second.Leaf()) && refuses(revoked) })
			c.wantAdmitted(t, first.Leaf())
		})
	}
}

func TestIdentityTakesACertificateAndAKey(t *testing.T) {
	t.Parallel()
	c, b := New(t), newBackend(t).serve(backendCert(Root), Root)
	deliver := func() *pki.Cert {
		cert := Issuer.Leaf()
		pki.Files{"certs/a.pem": cert.ChainPEM(), "private/a.pem": cert.KeyPEM()}.Write(c.Dir)
		return cert
	}
	first := deliver()
	client := front(t, c, proxy(b.URL, "identity certs/a.pem private/a.pem", "trust "+published(t, trust(Issuer))+" "+published(t, trust(Root))))
	wantIdentity(t, client, first)
	next := deliver()
	c.Recheck()
	wantIdentity(t, client, next)
}

func TestMistakesOfAMoveSayWhatToWrite(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ directive, want string }{
		"client_auth": {mount("/etc/tls", "client_auth {\nmode require\n}"), "tls { client_auth ... }"},
		"protocols":   {mount("/etc/tls", "protocols tls1.3"), "tls { protocols ... }"},
		"on_demand":   {mount("/etc/tls", "on_demand"), "tls { on_demand ... }"},
	} {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			out, _ := c.Run("adapt", "--config", c.ConfigFile(site(pki.Name, test.directive)))
			wantText(t, out, test.want, "test.caddyfile:")
		})
	}
}
