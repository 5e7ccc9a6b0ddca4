package caddytest

import (
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// callForTrust is call with the role trust.
func (w acceptWay) callForTrust(t *testing.T, c *Caddy, path string, wantCode int) string {
	t.Helper()
	if w == acceptByRoute {
		code, answer := c.Call(http.MethodPost, "/certmount/accept?role=trust&path="+url.QueryEscape(path), "")
		if code != wantCode {
			t.Fatalf("accept answers %d, want %d: %s", code, wantCode, answer)
		}
		return answer
	}
	out, ok := c.Run("certmount", "accept", "--role", "trust", "--path", path)
	if want := wantCode == http.StatusOK; ok != want {
		t.Fatalf("success of accept is %v, want %v:\n%s", ok, want, out)
	}
	if strings.Contains(out, "unknown flag") {
		t.Fatalf("accept does not know --role: %s", out)
	}
	return out
}

// wantTrustAccepted checks that the answer shows the trust mount as current.
func (w acceptWay) wantTrustAccepted(t *testing.T, c *Caddy, path string) {
	t.Helper()
	text := w.callForTrust(t, c, path, http.StatusOK)
	if w == acceptByCommand {
		wantText(t, text, path, "trust", "current")
		return
	}
	if !slices.ContainsFunc(ParseStatuses(text), func(s Status) bool { return s.Role == "trust" && s.State == "current" }) {
		t.Errorf("the answer does not show the trust mount as current: %s", text)
	}
}

func TestAcceptForgetsCRLsThatAreNoLongerOnDisk(t *testing.T) {
	t.Parallel()
	released, revoked := Root.Leaf(), Root.Leaf()
	const day = 24 * time.Hour
	for name, row := range map[string]struct {
		first, meant []byte
		reason       string
		refused      []*pki.Cert
	}{
		"a CRL is removed": {Root.List(5, pki.Revoking(released)), nil, "missing", nil},
		"a CRL goes back":  {Root.List(5, pki.Revoking(released)), Root.List(4, pki.Revoking(revoked)), "older_crl", []*pki.Cert{revoked}},
		"a CRL was dated ahead by a wrong clock": {
			Root.List(5, pki.Revoking(released), pki.Dated(60*day, 61*day)), Root.List(6, pki.Revoking(revoked)), "older_crl", []*pki.Cert{revoked},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
				c, meant := New(t), trust(Root)
				if row.meant != nil {
					meant = meant.With("ca.crl", row.meant)
				}
				cas, restart := restartable(t, c, trust(Root).With("ca.crl", row.first))
				awaitValue(c, "crls", row.first)
				cas.put(meant)
				wantText(t, c.AwaitState(cas.dir, "stale", row.reason).Error, "accept --role trust")
				c.wantTurnedAway(t, released)

				way.wantTrustAccepted(t, c, cas.dir)
				c.wantAdmitted(t, released)
				c.wantTurnedAway(t, row.refused...)

				c.Kill() // storage was updated before accept answered
				restart(meant)
				c.wantAdmitted(t, released)
				c.wantTurnedAway(t, row.refused...)
				c.wantTrust(t, "current", "", len(row.refused))
			})
		})
	}
}

func TestAcceptOfTrustActsOnce(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	cas := newVolume(t, trust(Root).With("ca.crl", Root.List(5)))
	c := verifying(t, cas.dir, "poll_only", eventsOnly)
	// Only accept itself reads this delivery.
	cas.put(trust(Root).With("ca.crl", Root.List(4, pki.Revoking(revoked))))
	acceptByRoute.wantTrustAccepted(t, c, cas.dir)
	c.wantTurnedAway(t, revoked)
	acceptByRoute.callForTrust(t, c, cas.dir, http.StatusConflict)

	cas.put(trust(Root).With("ca.crl", Root.List(3)))
	c.wantTrust(t, "stale", "older_crl", 1)
	c.wantTurnedAway(t, revoked)
}

func TestAcceptMovesToTheBundleThatARestartWouldTrust(t *testing.T) {
	t.Parallel()
	inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
		old, next := pki.NewCA("old"), pki.NewCA("next")
		files := pki.Files{"ca-bundle.crt": pki.Bundle(old)}
		s := clientSide(t, files, onlyVerifier)
		s.uses = streamUses
		s.Start(s.config(eventsOnly))
		ofOld := s.openAll(t, 0, old.Leaf())
		s.cas.put(files.With("ca.crt", pki.Bundle(next)))
		s.wantTrust(t, "stale", "ambiguous", 0)

		way.wantTrustAccepted(t, s.Caddy, s.cas.dir)
		s.wantAdmitted(t, next.Leaf())
		s.wantTurnedAway(t, old.Leaf())
		ofOld.wantEnded(t, "distrusted")

		s.cas.put(files.With("ca.crt", pki.Bundle(next, Root)))
		s.awaitAdmitted(t, Root.Leaf())
	})
}

func TestAcceptForgetsTheCAsOfAnEmptiedFileOfAGlob(t *testing.T) {
	t.Parallel()
	partner := pki.NewCA("partner")
	files := pki.Files{"ours.pem": pki.Bundle(Root), "partner.pem": pki.Bundle(partner)}
	cas := newVolume(t, files)
	c := verifying(t, cas.dir, "bundle *.pem")
	cas.put(files.With("partner.pem", nil))
	c.wantTrust(t, "stale", "empty", 0)
	c.wantAdmitted(t, partner.Leaf())

	acceptByRoute.callForTrust(t, c, cas.dir, http.StatusOK)
	c.wantTurnedAway(t, partner.Leaf())
	c.Recheck()
	c.wantTurnedAway(t, partner.Leaf())
	c.wantAdmitted(t, Root.Leaf())
}

// A new mount would not start with these files, so they are unusable.
func TestAcceptFailsWhileOneOfSeveralPathsIsGone(t *testing.T) {
	t.Parallel()
	partner, base := pki.NewCA("partner"), t.TempDir()
	dirs := [2]string{filepath.Join(base, "ours"), filepath.Join(base, "partner")}
	trust(Root).Write(dirs[0])
	trust(partner).Write(dirs[1])
	c := verifyingSeveral(t, dirs, "")
	must(t, os.Rename(dirs[1], dirs[1]+".gone"))

	wantText(t, acceptByRoute.callForTrust(t, c, dirs[0], http.StatusConflict), dirs[1], "missing")
	c.wantAdmitted(t, Root.Leaf(), partner.Leaf())
}

func TestAcceptOfTrustChangesNothingWhenItFails(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	list := Root.List(5, pki.Revoking(revoked))
	for name, files := range map[string]pki.Files{
		"nothing to forget":  trust(Root).With("ca.crl", list),
		"an ordinary update": trust(Root).With("ca.crl", Root.List(6, pki.Revoking(revoked))),
		"a damaged bundle":   {"ca.crt": []byte("junk")},
		"no bundle":          {},
		"a CRL is cut short": trust(Root).With("ca.crl", list[:90]),
		"a CRL is damaged":   trust(Root).With("ca.crl", pki.Damaged(Root.List(6))),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := New(t)
			cas, restart := restartable(t, c, trust(Root).With("ca.crl", list))
			awaitValue(c, "crls", list)
			cas.put(files)
			c.Recheck()
			acceptByRoute.callForTrust(t, c, cas.dir, http.StatusConflict)
			acceptByCommand.callForTrust(t, c, cas.dir, http.StatusConflict)
			c.wantAdmitted(t, Root.Leaf())
			c.wantTurnedAway(t, revoked)

			restart(trust(Root))
			c.wantTurnedAway(t, revoked)
		})
	}
}

func TestAcceptOfTrustNeedsThePathOfATrustMount(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	v, _ := issued(t)
	cas := newVolume(t, trust(Root).With("ca.crl", Root.CRL(1, revoked)))
	c := Start(t, site(pki.Name, mount(v.dir), onlyVerifier(cas.dir)))
	cas.put(trust(Root))
	for name, row := range map[string]struct {
		path string
		code int
	}{
		"no path":                 {"", http.StatusBadRequest},
		"the path of a pair":      {v.dir, http.StatusNotFound},
		"a path that is no mount": {cas.dir + "-typo", http.StatusNotFound},
	} {
		for _, way := range []acceptWay{acceptByCommand, acceptByRoute} {
			t.Run(name+", by "+string(way), func(t *testing.T) {
				way.callForTrust(t, c, row.path, row.code)
				c.wantTurnedAway(t, revoked)
			})
		}
	}
	t.Run("a misspelt role", func(t *testing.T) {
		if code, answer := c.Call(http.MethodPost, "/certmount/accept?role=trusts&path="+url.QueryEscape(cas.dir), ""); code != http.StatusBadRequest {
			t.Errorf("the answer is %d, want 400: %s", code, answer)
		}
		c.wantTurnedAway(t, revoked)
	})
}

// One Secret holds the pair and the trust, and both are held back.
func TestAcceptTouchesOnlyItsRole(t *testing.T) {
	t.Parallel()
	for name, ofTrust := range map[string]bool{"the pair": false, "the trust": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			good, expired, revoked := Issuer.Leaf(), Issuer.Leaf(pki.Expired), Root.Leaf()
			v := newVolume(t, good.Secret().With("ca.crt", pki.Bundle(Root)).With("ca.crl", Root.CRL(1, revoked)))
			c := Start(t, site(pki.Name, mount(v.dir), clientAuth("mode request", block("verifier mount", v.dir))))
			v.put(expired.Secret().With("ca.crt", pki.Bundle(Root)))
			c.Recheck()

			served := good
			if ofTrust {
				acceptByRoute.wantTrustAccepted(t, c, v.dir)
			} else {
				acceptByRoute.call(t, c, v.dir, http.StatusOK)
				served = expired
			}
			wantChosen(t, c, pki.Name, served)
			client := TLS(pki.Name, revoked)
			client.InsecureSkipVerify = true
			if err := Request(c.Addr, client); (err == nil) != ofTrust {
				t.Errorf("the revoked client got %v, want admitted %t", err, ofTrust)
			}
		})
	}
}

func TestAcceptOfTrustTakesEffectInMemoryWhileStorageIsDown(t *testing.T) {
	t.Parallel()
	inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
		released, c := Root.Leaf(), withUnreliableStorage(t)
		pair, _ := mounted(t, pki.Name)
		forgotten, meant := Root.List(5, pki.Revoking(released)), Root.List(4)
		cas := newVolume(t, trust(Root).With("ca.crl", forgotten))
		config := site(pki.Name, pair, onlyVerifier(cas.dir))
		awaitValue(c.Start(config), "crls", forgotten)
		c.setStorageHabit("fails")
		cas.put(trust(Root).With("ca.crl", meant))

		wantText(t, way.callForTrust(t, c, cas.dir, http.StatusInternalServerError), "storage")
		c.wantAdmitted(t, released)

		// What storage still has must not come back into force.
		c.setStorageHabit("works")
		c.Load(config)
		awaitValue(c, "crls", meant)
		c.wantAdmitted(t, released)
		c.wantTrust(t, "current", "", 1)
	})
}
