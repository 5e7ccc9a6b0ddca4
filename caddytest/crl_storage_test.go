package caddytest

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests stored CRLs with storage that is down or refuses them.

func withUnreliableStorage(t *testing.T) *Caddy {
	c := New(t)
	c.Globals += "storage unreliable"
	return c
}

func (c *Caddy) setStorageHabit(habit string) {
	c.T.Helper()
	if code, answer := c.Call(http.MethodPost, "/test/storage?habit="+habit, ""); code != http.StatusOK {
		c.T.Fatalf("setting the habit of storage: %d %s", code, answer)
	}
}

func warnsOfStorage(s Status) bool {
	return slices.ContainsFunc(s.Warnings, func(warning string) bool { return strings.Contains(warning, "storage") })
}

func TestStoredCRLComesIntoForceOnceStorageIsBack(t *testing.T) {
	t.Parallel()
	for _, outage := range []string{"outage-as-missing", "fails"} {
		for _, occasion := range []string{"a config reload", "a change of the files", "nothing"} {
			t.Run(outage+"/after "+occasion, func(t *testing.T) {
				if occasion == "nothing" {
					heavy(t)
				}
				t.Parallel()
				revoked := Root.Leaf()
				latest, older := Root.List(5, pki.Revoking(revoked)), Root.List(4)
				s := clientSide(t, trust(Root).With("ca.crl", latest), onlyVerifier)
				s.uses = streamUses
				s.Globals += "\nstorage unreliable"
				awaitValue(s.Start(s.config()), "crls", latest)
				s.Stop()

				s.cas.put(trust(Root).With("ca.crl", older))
				s.Env = append(s.Env, "STORAGE_HABIT="+outage)
				s.Start(s.config())
				admittedMeanwhile := s.openAll(t, 0, revoked)

				s.setStorageHabit("works")
				switch occasion {
				case "a config reload":
					s.Load(s.config())
				case "a change of the files":
					s.cas.put(trust(Root, pki.NewCA("added")).With("ca.crl", older))
				}
				s.awaitTurnedAway(t, revoked)
				admittedMeanwhile.wantEnded(t, "revoked by the stored CRL")
				s.wantAdmitted(t, Root.Leaf())
				s.wantTrust(t, "stale", "older_crl", 1)
				s.Await(s.cas.dir, "has no warning about storage", func(s Status) bool { return !warnsOfStorage(s) })
			})
		}
	}
}

func TestCRLThatCannotBeStoredIsAWarning(t *testing.T) {
	t.Parallel()
	for _, habit := range []string{"stores-no-large", "fails", "lock-never-waits"} {
		t.Run(habit, func(t *testing.T) {
			t.Parallel()
			revoked, small, c := Root.Leaf(), Root.List(1), withUnreliableStorage(t)
			cas, _ := restartable(t, c, trust(Root).With("ca.crl", small))
			awaitValue(c, "crls", small)

			c.setStorageHabit(habit)
			cas.put(trust(Root).With("ca.crl", Root.List(2, pki.Revoking(revoked), pki.Padded(100))))
			c.Await(cas.dir, "warns of storage", warnsOfStorage)
			c.wantTurnedAway(t, revoked)
			c.wantAdmitted(t, Root.Leaf())
			c.wantTrust(t, "current", "", 1)

			c.setStorageHabit("works")
			next := Root.List(3, pki.Revoking(revoked), pki.Padded(100))
			cas.put(trust(Root).With("ca.crl", next))
			awaitValue(c, "crls", next)
			c.Await(cas.dir, "has no warning about storage", func(s Status) bool { return !warnsOfStorage(s) })
		})
	}
}

func TestCRLThatCannotBeLoadedIsAWarning(t *testing.T) {
	t.Parallel()
	for _, habit := range []string{"loads-no-large", "fails"} {
		t.Run(habit, func(t *testing.T) {
			t.Parallel()
			large, c := Root.List(1, pki.Padded(100)), withUnreliableStorage(t)
			cas, restart := restartable(t, c, trust(Root).With("ca.crl", large))
			awaitValue(c, "crls", large)

			c.Env = append(c.Env, "STORAGE_HABIT="+habit)
			restart(trust(Root))
			c.wantAdmitted(t, Root.Leaf())
			c.Await(cas.dir, "warns of storage", warnsOfStorage)
		})
	}
}
