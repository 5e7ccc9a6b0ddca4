package caddytest

import (
	"crypto/x509"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// trustStatus returns once the files have been read.
func (c *Caddy) trustStatus(t *testing.T) Status {
	t.Helper()
	statuses := slices.DeleteFunc(c.Recheck(), func(s Status) bool { return s.Role != "trust" })
	if len(statuses) != 1 {
		t.Fatalf("want one trust mount, got %+v", statuses)
	}
	return statuses[0]
}

func (c *Caddy) wantTrust(t *testing.T, state, reason string, lists int) {
	t.Helper()
	s := c.trustStatus(t)
	if s.State != state || s.Reason != reason {
		t.Fatalf("the mount is %s %s, want %s %s: %s", s.State, s.Reason, state, reason, s.Error)
	}
	if len(s.Served.CRLs) != lists {
		t.Fatalf("%d lists are served, want %d", len(s.Served.CRLs), lists)
	}
}

func (c *Caddy) wantTrustWarning(t *testing.T, parts ...string) {
	t.Helper()
	wantText(t, strings.Join(c.trustStatus(t).Warnings, "\n"), parts...)
}

func TestListRevokesWhoeverSignedIt(t *testing.T) {
	t.Parallel()
	root := pki.NewCA("root")
	ca := root.Intermediate("issuer")
	revoked := ca.Leaf()
	signer := root.Intermediate("issuer", func(c *pki.Cert) { c.KeyUsage = x509.KeyUsageCRLSign })
	for name, list := range map[string][]byte{
		"another string type":    ca.List(1, pki.Revoking(revoked), pki.IssuedAs("Issuer")),
		"the CA's next key":      root.Intermediate("issuer").List(1, pki.Revoking(revoked)),
		"a separate signing key": signer.List(1, pki.Revoking(revoked)),
		"an indirect list":       root.Intermediate("lists").List(1, pki.Indirect, pki.RevokingFor(revoked)),
	} {
		t.Run(name, func(t *testing.T) {
			c := verifying(t, newVolume(t, trust(root).With("ca.crl", list)).dir)
			before := c.trustStatus(t)
			c.wantTurnedAway(t, revoked)
			c.wantAdmitted(t, ca.Leaf())
			if after := c.trustStatus(t); !reflect.DeepEqual(before, after) {
				t.Errorf("handshakes changed the status from %+v to %+v", before, after)
			}
		})
	}
}

func TestListsWhoseNumbersAndDatesDisagreeAreBothEnforced(t *testing.T) {
	t.Parallel()
	first, second := Root.Leaf(), Root.Leaf()
	cas := newVolume(t, trust(Root).With("ca.crl", Root.List(50, pki.Revoking(first))))
	c := verifying(t, cas.dir)
	cas.put(trust(Root).With("ca.crl", Root.List(7, pki.Dated(0, time.Hour), pki.Revoking(second))))
	c.wantTrust(t, "stale", "older_crl", 2)
	c.wantTurnedAway(t, first, second)
}

func TestDeltaLists(t *testing.T) {
	t.Parallel()
	held, revoked := Issuer.Leaf(), Issuer.Leaf()
	base := trust(Root).With("base.crl", Issuer.List(1, pki.Revoking(held)))
	cas := newVolume(t, base)
	c := verifying(t, cas.dir, "crl *.crl")
	c.wantTurnedAway(t, held)

	cas.put(base.With("delta.crl", Issuer.List(2, pki.DeltaOf(1), pki.Releasing(held), pki.Revoking(revoked))))
	c.wantTrust(t, "current", "", 2)
	c.wantAdmitted(t, held)
	c.wantTurnedAway(t, revoked)

	cas.put(trust(Root).With("base.crl", Issuer.List(3, pki.Revoking(revoked))))
	c.wantTrust(t, "current", "", 1)
	c.wantAdmitted(t, held)
	c.wantTurnedAway(t, revoked)
}

func TestRetiredCALeavesWithItsList(t *testing.T) {
	t.Parallel()
	t.Run("a root that keeps its name", func(t *testing.T) {
		old := pki.NewCA("root")
		cas := newVolume(t, trust(old).With("ca.crl", old.List(2)))
		c := verifying(t, cas.dir)
		for range 3 {
			next := pki.NewCA("root")
			cas.put(trust(old, next).With("ca.crl", pki.Join(old.List(9), next.List(1))))
			c.wantTrust(t, "current", "", 2)
			cas.put(trust(next).With("ca.crl", next.List(2)))
			c.wantTrust(t, "current", "", 1)
			c.wantAdmitted(t, next.Leaf())
			old = next
		}
	})
	t.Run("an expired intermediate", func(t *testing.T) {
		expired := Root.Intermediate("expired", pki.Expired)
		cas := newVolume(t, trust(Root).With("ca.crl", pki.Join(Root.List(1), expired.List(1, pki.Dated(-2*time.Hour, -time.Hour)))))
		c := verifying(t, cas.dir)
		cas.put(trust(Root).With("ca.crl", Root.List(2)))
		if s := c.trustStatus(t); s.State != "current" || len(s.Warnings) > 0 {
			t.Errorf("got %+v", s)
		}
		if due := c.Metrics()[series("crl_next_update_timestamp_seconds", cas.dir, "trust")]; due < float64(time.Now().Unix()) {
			t.Errorf("the next update is due at %v, in the past", due)
		}
	})
}

func TestRevocationSurvivesAChangeOfOptions(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	revoked := Root.Leaf()
	cas := newVolume(t, trust(Root).With("ca.crl", Root.List(5, pki.Revoking(revoked))))
	config := func(options ...string) string {
		return site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir, options...)))
	}
	c := Start(t, config())
	cas.put(trust(Root).With("ca.crl", Root.List(4)))
	for _, option := range []string{"crl ca.crl", "crl *.crl", "bundle ca.crt", "require_crl", "peers " + pki.Name, ""} {
		t.Run(option, func(t *testing.T) {
			c.Load(config(option))
			c.wantTrust(t, "stale", "older_crl", 1)
			c.wantTurnedAway(t, revoked)
			c.wantAdmitted(t, Root.Leaf())
		})
	}
}

func TestRequireCRLRefusesWhatNoListCovers(t *testing.T) {
	t.Parallel()
	client, rootList := Issuer.Leaf(), Root.List(1)
	lists := func(issuers []byte) pki.Files { return trust(Root).With("ca.crl", pki.Join(rootList, issuers)) }
	cas := newVolume(t, lists(nil))
	c := verifying(t, cas.dir, "require_crl")
	c.wantTurnedAway(t, client)
	c.wantRefusals(t, cas.dir, "no_crl", 1)

	cas.put(lists(Issuer.List(1, pki.Dated(-2*time.Hour, -time.Hour))))
	c.wantTrust(t, "stale", "expired", 2)
	c.wantTurnedAway(t, client)
	if output, ok := c.Run("certmount", "check", "--role", "trust", "--require-crl", cas.dir); ok {
		t.Errorf("check passes an overdue list:\n%s", output)
	}

	cas.put(lists(Issuer.List(2)))
	c.wantTrust(t, "current", "", 2)
	c.wantAdmitted(t, client)
}

func TestDirectoryOfCAs(t *testing.T) {
	t.Parallel()
	a, b, added, dir := pki.NewCA("a"), pki.NewCA("b"), pki.NewCA("added"), t.TempDir()
	revoked := a.Leaf()
	pki.Files{"a.pem": pki.Bundle(a), "b.pem": pki.Bundle(b), "a.crl.pem": a.CRL(1, revoked), "README": []byte("CAs")}.Write(dir)
	c := verifying(t, dir, "bundle *.pem", "crl *.crl.pem", eventsOnly)
	c.wantTrust(t, "current", "", 1)
	c.wantAdmitted(t, a.Leaf(), b.Leaf())

	pki.Files{"a.pem": pki.Bundle(a)[:200], "a.crl.pem": nil, "c.pem": pki.Bundle(added)}.Write(dir)
	must(t, os.Remove(filepath.Join(dir, "b.pem")))
	c.Await(dir, "has followed", func(s Status) bool {
		return s.State == "stale" && Request(c.Addr, TLS(pki.Name, b.Leaf())) != nil && Request(c.Addr, TLS(pki.Name, added.Leaf())) == nil
	})
	c.wantAdmitted(t, a.Leaf())
	c.wantTurnedAway(t, revoked)

	must(t, os.Remove(filepath.Join(dir, "a.pem")))
	must(t, os.Remove(filepath.Join(dir, "a.crl.pem")))
	c.wantTrust(t, "stale", "missing", 0)
	c.wantAdmitted(t, added.Leaf())
	c.wantTurnedAway(t, a.Leaf())
}

func TestUnusableCAHoldsNoBundleBack(t *testing.T) {
	t.Parallel()
	removed, odd := pki.NewCA("removed"), pki.NewCA("negative", func(c *pki.Cert) { c.SerialNumber.SetInt64(0x7b7b7b) })
	negative := strings.Replace(string(odd.Raw), "\x02\x03\x7b\x7b\x7b", "\x02\x03\xfb\x7b\x7b", 1)
	cas := newVolume(t, trust(Root, removed))
	c := verifying(t, cas.dir)
	cas.put(pki.Files{"ca.crt": pki.Join(pki.Bundle(Root), pki.PEM("CERTIFICATE", []byte(negative)))})
	c.wantTrustWarning(t, "negative")
	c.wantAdmitted(t, Root.Leaf())
	c.wantTurnedAway(t, removed.Leaf())
}
