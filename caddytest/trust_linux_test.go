package caddytest

import (
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestListThatHangsDelaysNoChangeOfCAs(t *testing.T) {
	heavy(t)
	t.Parallel()
	removed, added, revoked := pki.NewCA("removed"), pki.NewCA("added"), Root.Leaf()
	cas, lists := newVolume(t, trust(Root, removed)), newFUSEVolume(t)
	pki.Files{"ca.crl": Root.CRL(1, revoked)}.Write(lists.source)
	c := verifying(t, cas.dir, "crl "+lists.dir+"/ca.crl", eventsOnly)
	lists.hangAfter(0)

	cas.put(trust(Root, added))
	Eventually(t, "the new CA is trusted", func() bool { return Request(c.Addr, TLS(pki.Name, added.Leaf())) == nil })
	if lists.blockedCalls() == 0 {
		t.Fatal("the list is not hanging")
	}
	c.wantTurnedAway(t, removed.Leaf(), revoked)
	wantText(t, c.AwaitState(cas.dir, "stale", "unreadable").Error, "ca.crl")

	cas.put(trust(Root))
	Eventually(t, "that CA is distrusted", func() bool { return Request(c.Addr, TLS(pki.Name, added.Leaf())) != nil })
	c.wantTurnedAway(t, revoked)
	lists.revive()
	c.AwaitState(cas.dir, "current", "")
}
