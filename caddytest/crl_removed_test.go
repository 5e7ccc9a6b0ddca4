package caddytest

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests what a CRL still does once it is no longer on disk.

// listWithNoKeyID is a CRL as old tools write it, which names its signer only by subject.
func listWithNoKeyID(ca *pki.Cert) []byte {
	issuer := *ca.Certificate
	issuer.SubjectKeyId = nil
	// CreateCRL is deprecated, but its successor always writes a key ID.
	return pki.PEM("X509 CRL", pki.Must(issuer.CreateCRL(rand.Reader, ca.Key, nil, time.Now().Add(-time.Hour), time.Now().Add(24*time.Hour))))
}

// restartable starts a site that verifies its clients. restart delivers files while Caddy is stopped.
func restartable(t *testing.T, c *Caddy, files pki.Files, options ...string) (cas volume, restart func(pki.Files)) {
	t.Helper()
	pair, _ := mounted(t, pki.Name)
	cas = newVolume(t, files)
	config := site(pki.Name, pair, onlyVerifier(cas.dir, options...))
	c.Start(config)
	return cas, func(files pki.Files) {
		t.Helper()
		c.Stop()
		cas.put(files)
		c.Start(config)
	}
}

func TestRemovedCRLThatFitsNoSignerLocksNoOneOut(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		list   []byte
		client *pki.Cert
	}{
		"of a CA with the root's name":         {listWithNoKeyID(pki.NewCA(Root.Subject.CommonName)), Root.Leaf()},
		"of a CA with the intermediate's name": {listWithNoKeyID(pki.NewCA(Issuer.Subject.CommonName)), Issuer.Leaf()},
		"damaged":                              {pki.Damaged(Root.List(1)), Root.Leaf()},
		"of an unrelated CA":                   {pki.NewCA("unrelated").List(1), Root.Leaf()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cas := newVolume(t, trust(Root))
			c := verifying(t, cas.dir)
			c.wantAdmitted(t, row.client)
			cas.put(trust(Root).With("ca.crl", row.list))
			c.Recheck()
			cas.put(trust(Root))
			c.Recheck()
			c.wantAdmitted(t, row.client)
			c.wantTrust(t, "current", "", 0)
		})
	}
}

func TestCRLOfATrialPKIRefusesNoClientOfTheRealOne(t *testing.T) {
	t.Parallel()
	newPKI := func(withIntermediate bool) (root, issuer *pki.Cert) {
		root = pki.NewCA("company root")
		if withIntermediate {
			return root, root.Intermediate("company issuer")
		}
		return root, root
	}
	for name, row := range map[string]struct{ withIntermediate, signerSeen bool }{
		"signed by the root":                        {false, false},
		"signed by an intermediate that was seen":   {true, true},
		"signed by an intermediate that never came": {true, false},
	} {
		for when, whileStopped := range map[string]bool{"while Caddy runs": false, "while Caddy is stopped": true} {
			t.Run(name+"/"+when, func(t *testing.T) {
				t.Parallel()
				trialRoot, trialIssuer := newPKI(row.withIntermediate)
				realRoot, realIssuer := newPKI(row.withIntermediate)
				list, c := trialIssuer.List(9, pki.Revoking(trialIssuer.Leaf(serialNumber(2)))), New(t)
				cas, restart := restartable(t, c, trust(trialRoot).With("ca.crl", list))
				if row.signerSeen {
					c.wantAdmitted(t, trialIssuer.Leaf(serialNumber(3)))
					c.Recheck()
				}
				awaitValue(c, "crls", list)

				if whileStopped {
					restart(trust(realRoot))
				} else {
					cas.put(trust(realRoot))
					c.Recheck()
				}
				c.wantAdmitted(t, realIssuer.Leaf(serialNumber(2)))
				c.wantTrust(t, "current", "", 0)
			})
		}
	}
}

// No client has presented the CRL's signer by the time that the CRL goes.
func TestRemovedCRLStillRefusesAPeerWhosePathProvesIt(t *testing.T) {
	t.Parallel()
	for when, whileStopped := range map[string]bool{"while Caddy runs": false, "while Caddy is stopped": true} {
		t.Run(when, func(t *testing.T) {
			t.Parallel()
			revoked := Issuer.Leaf()
			list, c := Issuer.List(1, pki.Revoking(revoked)), New(t)
			cas, restart := restartable(t, c, trust(Root).With("ca.crl", list))
			awaitValue(c, "crls", list)
			if whileStopped {
				restart(trust(Root))
			} else {
				cas.put(trust(Root))
			}
			c.wantTrust(t, "current", "", 0)
			c.wantTurnedAway(t, revoked)
			c.wantAdmitted(t, Issuer.Leaf())
			// The clients have now shown that the signer is under the current CAs.
			c.wantTrust(t, "stale", "missing", 1)
		})
	}
}

// Until a client presents the signer, Caddy cannot tell which of the CRLs are damaged.
func TestDamagedCRLsThatCameAndWentLiftNoRevocation(t *testing.T) {
	t.Parallel()
	revoked := Issuer.Leaf()
	cas := newVolume(t, trust(Root).With("ca.crl", Issuer.List(1, pki.Revoking(revoked))))
	c := verifying(t, cas.dir)
	for _, number := range []int64{2, 3} {
		cas.put(trust(Root).With("ca.crl", pki.Damaged(Issuer.List(number, pki.Revoking(revoked)))))
		c.Recheck()
	}
	cas.put(trust(Root))
	c.Recheck()
	c.wantTurnedAway(t, revoked)
	c.wantAdmitted(t, Issuer.Leaf())
}

func TestCRLsWithNoKnownSignerDoNotPileUp(t *testing.T) {
	t.Parallel()
	const rounds, perRound = 6, 100
	revoked := Root.Leaf()
	cas := newVolume(t, trust(Root).With("ca.crl", Root.List(1, pki.Revoking(revoked))))
	c := verifying(t, cas.dir)
	for round := range rounds {
		var lists []byte
		for i := range perRound {
			lists = append(lists, pki.NewCA(fmt.Sprint("stranger ", round, "-", i)).List(1)...)
		}
		cas.put(trust(Root).With("ca.crl", lists))
		c.Recheck()
	}
	last := Issuer.List(1)
	cas.put(trust(Root).With("ca.crl", last))
	awaitValue(c, "crls", last)

	c.wantTurnedAway(t, revoked)
	value := pki.Must(os.ReadFile(stored(c, "crls")[0]))
	if kept := bytes.Count(value, []byte("BEGIN X509 CRL")); kept > rounds*perRound/2 {
		t.Errorf("storage has %d CRLs, of %d that came and went", kept, rounds*perRound)
	}
}
