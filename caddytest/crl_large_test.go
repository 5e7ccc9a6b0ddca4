package caddytest

import (
	"crypto/sha256"
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests CRLs that are large enough to be stored under a key of their own.

var largeEnough = pki.Padded(8000)

// awaitLargeCRL waits until a crls value refers to a CRL.
func awaitLargeCRL(c *Caddy, text []byte) {
	c.T.Helper()
	awaitValue(c, "crls", fmt.Appendf(nil, "large %x ", sha256.Sum256(derOf(text))))
}

func TestReloadReadsAndWritesNoLargeCRL(t *testing.T) {
	t.Parallel()
	revoked, c := Root.Leaf(), New(t)
	storage := scriptStorage(t, c)
	large := Root.List(1, largeEnough, pki.Revoking(revoked))
	pair, _ := mounted(t, pki.Name)
	config := site(pki.Name, pair, onlyVerifier(published(t, trust(Root).With("ca.crl", large))))
	awaitLargeCRL(c.Start(config), large)

	for range 3 {
		storage.set("", behaves)
		c.Load(config)
		storage.await("load/certmount/v1/crls/")
		for _, prefix := range []string{"load/certmount/v1/large-crls/", "store/certmount/v1/large-crls/", "store/certmount/v1/crls/"} {
			if calls := storage.counts(prefix); len(calls) > 0 {
				t.Errorf("a reload made the calls %v", calls)
			}
		}
	}
	c.wantTurnedAway(t, revoked)
}

func TestLargeCRLOutlivesOtherOptionsAndARestart(t *testing.T) {
	t.Parallel()
	revoked, later := Root.Leaf(), Issuer.List(1, largeEnough)
	vanished := Root.List(1, largeEnough, pki.Revoking(revoked))
	pair, _ := mounted(t, pki.Name)
	cas := newVolume(t, trust(Root).With("ca.crl", vanished))
	c := Start(t, site(pki.Name, pair, onlyVerifier(cas.dir)))
	awaitLargeCRL(c, vanished)
	cas.put(trust(Root).With("ca.crl", later))
	awaitLargeCRL(c, later)

	// The option gives the mount another key in storage.
	config := site(pki.Name, pair, onlyVerifier(cas.dir, "crl ca.crl"))
	c.Load(config)
	Eventually(t, "the new mount has stored its CRLs", func() bool { return len(stored(c, "crls")) == 2 })
	c.Stop()
	c.Start(config).wantTurnedAway(t, revoked)
	c.wantAdmitted(t, Root.Leaf())
}

func TestReleasedLargeCRLComesIntoForceAndMoves(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	large := Root.List(5, largeEnough, pki.Revoking(revoked))
	pair, _ := mounted(t, pki.Name)
	dir := published(t, trust(Root).With("ca.crl", Root.List(4)))
	c := upgradedCaddy(t, releasedCRLs(`["`+dir+`","",""]`, `list "ca.crl" "bundled" false`, large, Root))
	config := site(pki.Name, pair, onlyVerifier(dir))
	c.Start(config).wantTurnedAway(t, revoked)
	awaitLargeCRL(c, large)
	c.Stop()
	c.Start(config).wantTurnedAway(t, revoked)
	c.wantAdmitted(t, Root.Leaf())
}
