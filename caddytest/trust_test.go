package caddytest

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func trust(cas ...*pki.Cert) pki.Files { return pki.Files{"ca.crt": pki.Bundle(cas...)} }

// guarded starts a site with the verifier and the handler.
func guarded(t *testing.T, files pki.Files) (*Caddy, volume) {
	v, _ := issued(t)
	cas := newVolume(t, files)
	return Start(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir, eventsOnly)), block("tls_mount_verify", cas.dir, eventsOnly))), cas
}

// A visitor has an open HTTP/2 connection, and also makes fresh ones.
type visitor struct {
	c    *Caddy
	cert *pki.Cert
	open *Client
}

func visit(t *testing.T, c *Caddy, cert *pki.Cert) visitor {
	t.Helper()
	v := visitor{c, cert, NewClient(c.Addr, TLS(pki.Name, cert), true)}
	must(t, v.open.Try())
	return v
}

func (v visitor) try() error {
	return errors.Join(v.open.Try(), Request(v.c.Addr, TLS(pki.Name, v.cert)))
}

func (v visitor) wantRefused(t *testing.T) {
	t.Helper()
	if v.open.Try() == nil {
		t.Fatal("the open connection is still served")
	}
	if err := Request(v.c.Addr, TLS(pki.Name, v.cert)); err == nil || errors.As(err, new(StatusError)) {
		t.Fatalf("a fresh handshake got %v", err)
	}
}

func TestVerifierAgreesWithStockCaddy(t *testing.T) {
	t.Parallel()
	ca := pki.NewCA("clients")
	intermediate := ca.Intermediate("intermediate")
	constrained := ca.Intermediate("constrained", func(c *pki.Cert) { c.PermittedDNSDomains = []string{"ok.test"} })
	orphan := intermediate.Leaf()
	orphan.Parent = nil
	clients := map[string]struct {
		cert *pki.Cert
		ok   bool
	}{
		"none": {}, "good": {ca.Leaf(), true},
		"unknown CA":              {pki.NewCA("clients").Leaf(), false},
		"expired":                 {ca.Leaf(pki.Expired), false},
		"not yet valid":           {ca.Leaf(pki.Valid(time.Hour, 2*time.Hour)), false},
		"server-only usage":       {ca.Leaf(pki.Usage(x509.ExtKeyUsageServerAuth)), false},
		"through an intermediate": {intermediate.Leaf(), true},
		"missing intermediate":    {orphan, false},
		"within constraints":      {constrained.Leaf(pki.Names("a.ok.test")), true},
		"outside constraints":     {constrained.Leaf(pki.Names("a.test")), false},
		"URI only":                {ca.Leaf(pki.Names("spiffe://test/client")), true},
	}
	v, _ := issued(t, pki.Names("ours.test", "stock.test"))
	cas := newVolume(t, trust(ca))
	for ours, stock := range map[string]string{"require": "require_and_verify", "request": "verify_if_given"} {
		c := Start(t, site("ours.test", mount(v.dir), clientAuth("mode "+ours, block("verifier mount", cas.dir)))+
			site("stock.test", mount(v.dir), clientAuth("mode "+stock, "trust_pool file "+cas.dir+"/ca.crt")))
		for name, client := range clients {
			want := client.ok || client.cert == nil && ours == "request"
			got, reference := Request(c.Addr, TLS("ours.test", client.cert)), Request(c.Addr, TLS("stock.test", client.cert))
			if (got == nil) != want || (reference == nil) != want {
				t.Errorf("%s, %s: got %v, and stock %v", ours, name, got, reference)
			}
		}
	}
}

func TestVerifyingModesFollowTheMount(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	removed, added := pki.NewCA("removed"), pki.NewCA("added")
	for mode, optional := range map[string]bool{"require_and_verify": false, "verify_if_given": true} {
		t.Run(mode, func(t *testing.T) {
			cas := newVolume(t, trust(removed))
			config := func(pool string) string {
				return site(pki.Name, mount(v.dir), clientAuth("mode "+mode, pool, block("verifier mount", cas.dir)))
			}
			c := Start(t, config(""))
			c.wantAdmitted(t, removed.Leaf())
			cas.put(trust(added))
			c.Recheck()
			c.wantAdmitted(t, added.Leaf())
			c.wantTurnedAway(t, removed.Leaf())
			if err := Request(c.Addr, TLS(pki.Name, nil)); (err == nil) != optional {
				t.Errorf("a client with no certificate got %v", err)
			}
			wantError(t, c.TryLoad(config("trust_pool file "+cas.dir+"/ca.crt")), "trust_pool", "remove it")
		})
	}
}

func TestResumedSessionIsRefusedOnceItsCAIsRemoved(t *testing.T) {
	t.Parallel()
	ca := pki.NewCA("goes")
	v, _ := issued(t)
	cas := newVolume(t, trust(ca))
	c := Start(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir))))
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		config := TLS(pki.Name, ca.Leaf())
		config.MaxVersion, config.ClientSessionCache = version, tls.NewLRUClientSessionCache(1)
		cas.put(trust(ca))
		c.Recheck()
		must(t, errors.Join(Request(c.Addr, config), Request(c.Addr, config)))
		cas.put(trust(Root))
		c.Recheck()
		wantError(t, Request(c.Addr, config))
	}
}

func TestBadBundleChangesNoTrust(t *testing.T) {
	t.Parallel()
	ca, next := pki.NewCA("clients"), pki.NewCA("next")
	c, cas := guarded(t, trust(ca))
	load := Hammer(t, visit(t, c, ca.Leaf()).try)
	two := pki.Bundle(next, ca)
	for reason, files := range map[string]pki.Files{
		"malformed": {"ca.crt": two[:len(two)-200]}, "empty": {"ca.crt": nil}, "missing": next.Leaf().Secret(),
		"too_large": {"ca.crt": make([]byte, 8<<20+1)}, "expired": trust(pki.NewCA("old", pki.Expired)),
	} {
		cas.put(files)
		c.AwaitState(cas.dir, "stale", reason)
		load.Pause(2)
		wantError(t, Request(c.Addr, TLS(pki.Name, next.Leaf())))
		if c.Metrics()[series("rejections_total", cas.dir, "trust", reason)] == 0 {
			t.Fatal(c.Metrics())
		}
	}
	// As trust-manager writes it: any order, and no final newline.
	cas.put(pki.Files{"ca.crt": two[:len(two)-1]})
	c.AwaitState(cas.dir, "current", "")
	must(t, Request(c.Addr, TLS(pki.Name, next.Leaf())))
}

func TestUnusableTrustFailsTheConfig(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir))
	for _, directive := range []string{
		clientAuth(block("verifier mount", v.dir)), block("tls_mount_verify", v.dir), proxy("127.0.0.1:1", block("trust", v.dir)),
	} {
		wantError(t, c.TryLoad(site(pki.Name, mount(v.dir), directive)), v.dir+": holds none of ca.crt")
	}
}

func TestBadListUnrevokesNoOneAndHoldsNoCA(t *testing.T) {
	t.Parallel()
	ca := pki.NewCA("clients")
	revoked := ca.Leaf()
	good := ca.CRL(5, revoked)
	for reason, list := range map[string][]byte{"malformed": good[:len(good)-60], "missing": nil, "older_crl": ca.CRL(4), "empty": {}} {
		doomed := pki.NewCA("goes")
		c, cas := guarded(t, trust(ca, doomed).With("ca.crl", good))
		ofDoomed := visit(t, c, doomed.Leaf())
		files := trust(ca)
		if list != nil {
			files["ca.crl"] = list
		}
		cas.put(files)
		wantText(t, c.AwaitState(cas.dir, "stale", reason).Error, "ca.crl")
		ofDoomed.wantRefused(t)
		wantError(t, Request(c.Addr, TLS(pki.Name, revoked)))
		must(t, Request(c.Addr, TLS(pki.Name, ca.Leaf())))
		c.Kill()
	}
}

func TestHandlerNeedsACertificateWhereItsMatcherSays(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	cas, plain := newVolume(t, trust(Root)), FreePort()
	c := Start(t, site(pki.Name, mount(v.dir), "respond ok", clientAuth("mode request"), block("tls_mount_verify /admin/*", cas.dir))+
		fmt.Sprintf("http://:%s {\nrespond ok\n%s\n}", plain, block("tls_mount_verify", cas.dir)))
	for cert, admitted := range map[*pki.Cert]bool{nil: false, pki.NewCA("other").Leaf(): false, Issuer.Leaf(): true} {
		client := NewClient(c.Addr, TLS(pki.Name, cert), true)
		must(t, client.Try())
		if _, err := client.Fetch("/admin/x"); admitted && err != nil || !admitted && !errors.Is(err, StatusError(http.StatusForbidden)) {
			t.Errorf("want admitted %t, got %v", admitted, err)
		}
	}
	wantError(t, (&Client{URL: "http://127.0.0.1:" + plain}).Try(), "status 403")
}
