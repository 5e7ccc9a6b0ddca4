package caddytest

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests what status, metrics and the log say when peers are refused.

func TestServingShowsACRLThatLocksPeersOut(t *testing.T) {
	t.Parallel()
	ca := pki.NewCA("partner")
	sound, lapsed := ca.List(1, pki.Dated(-3*time.Hour, time.Hour)), ca.List(2, pki.Dated(-2*time.Hour, -time.Hour))
	for name, row := range map[string]struct {
		option      string
		first, then []byte // the partner's CRL
		serving     bool
	}{
		"lapsed under require_crl":    {"require_crl", sound, lapsed, false},
		"missing under require_crl":   {"require_crl", nil, nil, false},
		"damaged, with no sound CRL":  {"", nil, pki.Damaged(ca.List(2)), false},
		"lapsed, and not required":    {"", sound, lapsed, true},
		"damaged after a sound CRL":   {"require_crl", sound, pki.Damaged(ca.List(2)), true},
		"vanished, and still in date": {"require_crl", sound, nil, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			files := func(list []byte) pki.Files { return trust(Root, ca).With("ca.crl", pki.Join(Root.List(1), list)) }
			cas := newVolume(t, files(row.first))
			c := verifying(t, cas.dir, row.option)
			wantServing := func(want bool) {
				t.Helper()
				s := c.trustStatus(t)
				if err := Request(c.Addr, TLS(pki.Name, ca.Leaf())); (err == nil) != want {
					t.Fatalf("the partner's client got %v, want admitted %t", err, want)
				}
				if s.Serving != want {
					t.Errorf("serving is %t, want %t", s.Serving, want)
				}
				wantMetric(t, c, series("serving", cas.dir, "trust"), map[bool]float64{true: 1}[want])
			}
			cas.put(files(row.then))
			wantServing(row.serving)
			c.wantAdmitted(t, Root.Leaf())

			cas.put(files(ca.List(3, pki.Dated(-time.Minute, time.Hour))))
			wantServing(true)
		})
	}
}

func TestServingEndsWhenARequiredCRLLapses(t *testing.T) {
	t.Parallel()
	dir := published(t, trust(Root).With("ca.crl", Root.List(1, pki.Dated(-time.Hour, 3*time.Second))))
	c := verifying(t, dir, "require_crl", eventsOnly)
	c.awaitTurnedAway(t, Root.Leaf())
	Eventually(t, "serving is 0", func() bool {
		serving, present := c.Metrics()[series("serving", dir, "trust")]
		return present && serving == 0
	})
}

type lastRefusal struct {
	Time            time.Time
	Reason, Subject string
}

func (c *Caddy) lastRefusal(path string) *lastRefusal {
	c.T.Helper()
	var answer struct {
		Mounts []struct {
			LastRefusal *lastRefusal `json:"last_refusal"`
		}
	}
	pki.Check(json.Unmarshal([]byte(c.get("/certmount/status?path="+url.QueryEscape(path))), &answer))
	return answer.Mounts[0].LastRefusal
}

func TestStatusHasTheLastRefusal(t *testing.T) {
	t.Parallel()
	address := pki.Names("127.0.0.1")
	for module, directive := range map[string]func(dir, upstream string) string{
		"verifier":  func(dir, _ string) string { return onlyVerifier(dir) },
		"handler":   func(dir, _ string) string { return onlyHandler(dir) },
		"transport": func(dir, upstream string) string { return proxy(upstream, block("trust", dir), "keepalive off") },
	} {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			good, revoked := Root.Leaf(address), Root.Leaf(address, named("revoked"))
			pair, _ := mounted(t, pki.Name)
			dir, b := published(t, trust(Root).With("ca.crl", Root.CRL(1, revoked))), newBackend(t).serve(good)
			c := Start(t, site(pki.Name, pair, directive(dir, b.URL)))
			connect := func(peer *pki.Cert) error {
				b.serve(peer)
				return Request(c.Addr, TLS(pki.Name, peer))
			}
			must(t, connect(good))
			if got := c.lastRefusal(dir); got != nil {
				t.Fatalf("before any refusal, last_refusal is %+v", got)
			}

			// Each peer is named after the reason for its refusal.
			for _, peer := range []*pki.Cert{revoked, pki.NewCA("strangers").Leaf(address, named("untrusted"))} {
				reason, before := peer.Subject.CommonName, time.Now().Truncate(time.Second)
				wantError(t, connect(peer))
				must(t, connect(good))
				got := c.lastRefusal(dir)
				if got == nil {
					t.Fatal("status has no last_refusal")
				}
				if got.Reason != reason {
					t.Errorf("the reason is %q, want %q", got.Reason, reason)
				}
				if got.Subject != "CN="+reason {
					t.Errorf("the subject is %q, want CN=%s", got.Subject, reason)
				}
				if got.Time.Before(before) || got.Time.After(time.Now()) {
					t.Errorf("the time is %v, want it between %v and now", got.Time, before)
				}
			}
			c.wantTrust(t, "current", "", 1)
		})
	}
}

func TestLogTellsCAsWithOneSubjectApart(t *testing.T) {
	t.Parallel()
	first, second, third := pki.NewCA("root"), pki.NewCA("root"), pki.NewCA("root")
	label := func(ca *pki.Cert) string {
		sum := sha256.Sum256(ca.Raw)
		return fmt.Sprintf("CN=root (SHA-256 %x)", sum[:4])
	}
	for name, row := range map[string]struct {
		next           pki.Files
		added, removed string
	}{
		"one replaces another": {trust(first, third), label(third), label(second)},
		"one joins":            {trust(first, second, third), label(third), ""},
		"one leaves":           {trust(first), "", label(second)},
		"another subject":      {trust(first, second, pki.NewCA("other")), "CN=other", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cas := newVolume(t, trust(first, second))
			c := verifying(t, cas.dir)
			cas.put(row.next)
			c.AwaitLog(`"msg":"rotated"`)
			line := loggedAs[struct{ Added, Removed []string }](c, `"msg":"rotated"`)[0]
			if got := strings.Join(line.Added, "; "); got != row.added {
				t.Errorf("added is %q, want %q", got, row.added)
			}
			if got := strings.Join(line.Removed, "; "); got != row.removed {
				t.Errorf("removed is %q, want %q", got, row.removed)
			}
		})
	}
}

func TestRefusalShowsACommonNameAsSuch(t *testing.T) {
	t.Parallel()
	client := Root.Leaf(pki.Names(), named("billing"))
	c := verifying(t, published(t, trust(Root)), "peers billing")
	c.wantTurnedAway(t, client)
	c.AwaitLog("refused a peer")
	wantText(t, c.Logged("refused a peer")[0], "wrong_name", "cn:billing")

	pki.Files{"peer.pem": client.ChainPEM()}.Write(c.Dir)
	wantText(t, wantExit(t, c, false, "explain", "--peer", "peer.pem"), "cn:billing")
}
