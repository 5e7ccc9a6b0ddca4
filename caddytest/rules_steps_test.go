package caddytest

import (
	"crypto/x509"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// In each row the second mount wins by one step, though a later step favours the first.
func TestStepsBetweenTheMountsOfASite(t *testing.T) {
	t.Parallel()
	const host = "www.shop.test"
	exact, wildcard, forClients := pki.Names(host), pki.Names("*.shop.test"), pki.Usage(x509.ExtKeyUsageClientAuth)
	type deliveries = []*pki.Cert
	for name, test := range map[string]struct {
		// The mounts start on their first certificates. The winner's last one must be served.
		loser, winner deliveries
		// restart drops the earlier pairs, and keeps the doubts.
		restart bool
		tls     string
		// inCache is set where Caddy's cache can make the same choice: it knows
		// nothing of a site's ciphers, and always tries the exact name first.
		inCache bool
	}{
		"1, a key that the site can use": {
			loser: deliveries{rsaLeafFor(host)}, winner: deliveries{Issuer.Leaf(wildcard, forClients)}, tls: ecdsaSuiteOnly,
		},
		"2, no fault": {
			loser: deliveries{Issuer.Leaf(exact, forClients)}, winner: deliveries{Issuer.Leaf(exact)}, inCache: true,
		},
		"2, no fault, with a doubt and a wildcard": {
			loser: deliveries{Issuer.Leaf(exact, forClients)}, winner: deliveries{Issuer.Leaf(wildcard), selfSigned(wildcard)}, restart: true,
		},
		"2, within its dates": {
			loser: deliveries{Issuer.Leaf(exact, pki.Expired)}, winner: deliveries{Issuer.Leaf(wildcard, forClients)},
		},
		"3, no doubt": {
			loser: deliveries{Issuer.Leaf(exact), selfSigned(exact)}, winner: deliveries{Issuer.Leaf(exact)}, restart: true, inCache: true,
		},
		"3, no doubt, with a wildcard": {
			loser: deliveries{Issuer.Leaf(exact), selfSigned(exact)}, winner: deliveries{Issuer.Leaf(wildcard)}, restart: true,
		},
		"4, the newest pair": {
			loser: deliveries{Issuer.Leaf(exact), leafFor("other.test")}, winner: deliveries{Issuer.Leaf(exact)}, inCache: true,
		},
		"4, the newest pair, with a wildcard": {
			loser: deliveries{Issuer.Leaf(exact), leafFor("other.test")}, winner: deliveries{Issuer.Leaf(wildcard)},
		},
		"5, the exact name": {
			loser: deliveries{Issuer.Leaf(wildcard)}, winner: deliveries{Issuer.Leaf(exact)}, inCache: true,
		},
	} {
		configs := map[string]func(c *Caddy, first, second string) string{
			"a site": func(_ *Caddy, first, second string) string { return site(host, mount(first), mount(second), test.tls) },
		}
		if test.inCache {
			configs["JSON with no handler"] = func(c *Caddy, first, second string) string {
				return cacheOnlyConfig(c, mountJSON{Path: first, Hosts: []string{host}}, mountJSON{Path: second, Hosts: []string{host}})
			}
		}
		for kind, makeConfig := range configs {
			t.Run(name+", in "+kind, func(t *testing.T) {
				t.Parallel()
				c, first, second := publicCaddy(t), published(t, test.loser[0].Secret()), published(t, test.winner[0].Secret())
				config := makeConfig(c, first, second)
				c.Start(config)
				for dir, certs := range map[string]deliveries{first: test.loser, second: test.winner} {
					for _, cert := range certs[1:] {
						awaitRemembered(c, certs[0])
						upload(c, dir, cert)
					}
				}
				if test.restart {
					c.Stop()
					c.Start(config)
				}
				want := test.winner[len(test.winner)-1]
				wantChosen(t, c, host, want)
				if got := explained(c, host, c.Port).serial(); got != serialOf(want) {
					t.Errorf("explain names serial %s, and clients get %s", got, serialOf(want))
				}
			})
		}
	}
}

func TestKeyThatTheClientSupportsComesFirst(t *testing.T) {
	t.Parallel()
	sound, faulty := rsaLeafFor(pki.Name), Issuer.Leaf(pki.Expired)
	c := publicCaddy(t).Start(site(pki.Name, mount(published(t, faulty.Secret())), mount(published(t, sound.Secret()))))
	c.WantServed(sound)
	if got := serialForECDSAClient(c, pki.Name); got != serialOf(faulty) {
		t.Errorf("a client with no RSA gets serial %s, want %s", got, serialOf(faulty))
	}
}

func TestConfigOrderComesBeforeTheDateOfIssue(t *testing.T) {
	t.Parallel()
	for name, patterns := range map[string][2]string{"two directories": {"/a", "/a"}, "two globs": {"/*", "/*"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			first, second, older := t.TempDir(), t.TempDir(), Issuer.Leaf(issuedAgo(48*time.Hour))
			older.Secret().Publish(first + "/a")
			Issuer.Leaf().Secret().Publish(second + "/a")
			c := publicCaddy(t).Start(site(pki.Name, mount(first+patterns[0]), mount(second+patterns[1])))
			wantChosen(t, c, pki.Name, older)
		})
	}
}

func TestNewCertbotLineageTakesOver(t *testing.T) {
	t.Parallel()
	for name, makeConfig := range map[string]func(c *Caddy, pattern string) string{
		"a site":               func(_ *Caddy, pattern string) string { return app(pattern) },
		"JSON with no handler": func(c *Caddy, pattern string) string { return cacheOnlyConfig(c, mountJSON{Path: pattern}) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			live, c := t.TempDir(), publicCaddy(t)
			Issuer.Leaf(issuedAgo(48 * time.Hour)).Secret().Publish(live + "/app.test")
			config := makeConfig(c, live+"/*")
			c.Start(config)
			next := upload(c, live+"/app.test-0001", Issuer.Leaf(issuedAgo(time.Hour)))
			c.WantServed(next)
			wantExit(t, c, true, "status")

			// What counts is the date of issue, and not the order of arrival or of the paths.
			upload(c, live+"/app.test-0002", Issuer.Leaf(issuedAgo(24*time.Hour)))
			c.WantServed(next)

			c.Stop()
			c.Start(config).WantServed(next)
		})
	}
}

func TestWhereTheFirstTenantKeepsAName(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		issuer *pki.Cert
		option string
	}{
		"unverified pairs": {pki.NewCA("private root"), ""},
		"exclusive_names":  {Issuer, "exclusive_names"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base, holder := t.TempDir(), test.issuer.Leaf(issuedAgo(48*time.Hour))
			holder.Secret().Publish(base + "/z")
			config := site("", mount(base+"/*", test.option))
			c := publicCaddy(t).Start(config)
			upload(c, base+"/a", test.issuer.Leaf())
			wantAccepted(t, c, pki.Name, holder)

			awaitValue(c, "holders", []byte(base+"/z"))
			c.Kill()
			wantAccepted(t, c.Start(config), pki.Name, holder)
		})
	}
}

func TestUnverifiedTenantGivesWayToAVerifiedEarlierPair(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		option   string
		givesWay bool
	}{
		"by default":               {"", true},
		"not with allow untrusted": {"allow untrusted", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base, want := t.TempDir(), leafFor("old.test")
			want.Secret().Publish(base + "/a")
			c := publicCaddy(t).Start(site("", mount(base+"/*", test.option)))
			upload(c, base+"/a", leafFor("new.test"))
			if unverified := upload(c, base+"/b", fromOwnCA("old.test")); !test.givesWay {
				want = unverified
			}
			wantAccepted(t, c, "old.test", want)
		})
	}
}
