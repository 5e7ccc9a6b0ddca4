package caddytest

import (
	"crypto/x509"
	"os"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestRenewalKeepsTheWildcardOfANeighbouringSite(t *testing.T) {
	t.Parallel()
	const own, neighbour = "a.shop.test", "b.shop.test"
	v, good := issued(t, pki.Names("*.shop.test"))
	c := publicCaddy(t).Start(site(own, mount(v.dir)) + site(neighbour))
	wantAccepted(t, c, neighbour, good)
	next := v.rotate(pki.Names(own))
	s := decided(c, v.dir)
	wantAccepted(t, c, neighbour, good)
	wantState(t, s, "stale", "lost_name")
	wantText(t, s.Error, neighbour)

	c.Load(site(own, mount(v.dir)))
	awaitAccepted(t, c, own, next)
}

func TestHostOutlivesItsTenantsDirectory(t *testing.T) {
	t.Parallel()
	dir, host := t.TempDir(), tenantName(0)
	cert := tenant(dir, 0)
	tenant(dir, 1)
	tenant(dir, 2)
	c := publicCaddy(t).Start(site(host, mount(dir+"/*", eventsOnly, "remove_after 50ms")))
	must(t, os.RemoveAll(dir+"/"+host))
	c.Recheck()
	outwaitRemoval(t, c, dir+"/"+tenantName(1))
	c.WantServed(cert)
	wantState(t, decided(c, dir+"/"+host), "stale", "missing")
	wantExit(t, c, false, "status")

	successor := leafOf(host)
	successor.Secret().Publish(dir + "/successor")
	awaitAccepted(t, c, host, successor)
	Eventually(t, "the directory that went is dropped", func() bool { return len(c.Statuses(dir+"/"+host)) == 0 })
	wantExit(t, c, true, "status")
}

func TestPairMayDropAHostThatAnotherCovers(t *testing.T) {
	t.Parallel()
	first, _ := issued(t, pki.Names("a.test", "b.test"))
	second, b := issued(t, pki.Names("b.test"))
	c := publicCaddy(t).Start(site("a.test:{$PORT}, b.test", mount(first.dir), mount(second.dir)))
	a := first.rotate(pki.Names("a.test"))
	wantState(t, decided(c, first.dir), "current", "")
	c.WantServed(a, b)
	wantWorking(t, c, first.dir, true)
}

func TestMountThatWorksBeatsAnEarlierOne(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]*pki.Cert{
		"for clients only":        Issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)),
		"an expired intermediate": Root.Intermediate("expired issuer", pki.Expired).Leaf(),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t, pki.Names("*.test", pki.Name))
			c := publicCaddy(t).Start(site(pki.Name, mount(published(t, first.Secret())), mount(v.dir)))
			wantAccepted(t, c, pki.Name, good)
		})
	}
}

func TestPairForUnrelatedNamesLeavesTheOldOnesServed(t *testing.T) {
	t.Parallel()
	const oldName, newName = "old.test", "new.test"
	// replace returns a Caddy that has served a certificate, and then got one for newName.
	replace := func(t *testing.T, pattern string, brief bool, options ...string) (c *Caddy, base string, old *pki.Cert) {
		t.Parallel()
		base, old = t.TempDir(), leafOf(oldName)
		old.Secret().Publish(base + "/a")
		c = publicCaddy(t).Start(site("https://", mount(base+pattern, options...)))
		if brief {
			old = serveBriefly(t, c, base+"/a", oldName)
		}
		c.WantServed(upload(c, base+"/a", leafOf(newName)))
		return c, base, old
	}
	for name, pattern := range map[string]string{"a glob": "/*", "a directory": "/a"} {
		t.Run(name, func(t *testing.T) {
			c, base, old := replace(t, pattern, false)
			c.WantServed(old)
			wantText(t, wantRow(t, c, base+"/a", guardedRow("lost_name")).Error, oldName)

			c.Load(site("https://", mount(base+pattern, "settle 1s")))
			c.WantServed(old)
			c.WantServed(upload(c, base+"/a", leafOf(newName)), old)
		})
	}
	t.Run("until another mount offers them", func(t *testing.T) {
		c, base, _ := replace(t, "/*", false, "exclusive_names")
		c.WantServed(upload(c, base+"/b", leafOf(oldName)))
	})
	t.Run("until it expires", func(t *testing.T) {
		c, _, old := replace(t, "/*", true)
		Eventually(t, "the old name has no certificate", func() bool { return refused(c, oldName) })
		if time.Now().Before(old.NotAfter) {
			t.Error("the old pair was dropped while it was valid")
		}
	})
	t.Run("unless allow lost_name", func(t *testing.T) {
		c, _, _ := replace(t, "/*", false, "allow lost_name")
		Eventually(t, "the old name has no certificate", func() bool { return refused(c, oldName) })
	})
}

func TestSiteWithUncoveredHosts(t *testing.T) {
	t.Parallel()
	const hosts = "a.test:{$PORT}, b.test"
	for name, test := range map[string]struct {
		covered, pattern, globals, reason string
	}{
		"no host is covered":             {"other.test", "/tenant", "", "lost_name"},
		"one host is covered":            {"a.test", "/tenant", "", "lost_name"},
		"a glob's host is managed":       {"a.test", "/*", "", ""},
		"a glob's host gets none at all": {"a.test", "/*", "auto_https disable_certs", "lost_name"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, c := t.TempDir(), publicCaddy(t)
			leafOf(test.covered).Secret().Publish(dir + "/tenant")
			c.Globals += test.globals
			c.Start(site(hosts, mount(dir+test.pattern)))
			if test.pattern == "/*" && test.reason == "" {
				awaitConnects(t, c, "b.test")
			}
			if test.reason != "" {
				c.Await("", "has the reason "+test.reason, func(s Status) bool { return s.Path == dir+test.pattern && s.Reason == test.reason })
			}
			wantExit(t, c, test.reason == "", "status")

			c.WantServed(upload(c, dir+"/tenant", Issuer.Leaf(pki.Names("a.test", "b.test"))))
			wantWorking(t, c, dir+"/tenant", true)
		})
	}
}

func TestNamesAreNormalised(t *testing.T) {
	t.Parallel()
	const punycode = "xn--bcher-kva.test"
	for name, test := range map[string]struct{ host, option, inCert, client string }{
		"Unicode":                  {"bücher.test", "names bücher.test", punycode, punycode},
		"Unicode in upper case":    {"https://", "hosts BÜCHER.test", punycode, punycode},
		"a Unicode wildcard":       {"*.bücher.test", "names *.bücher.test", "*." + punycode, "www." + punycode},
		"case in the config":       {"App.Test", "names APP.test", "app.test", "app.test"},
		"case in the certificate":  {"app.test", "names app.test", "APP.Test", "app.test"},
		"case from the client":     {"app.test", "", "app.test", "aPP.tEST"},
		"a trailing dot in names":  {"app.test", "names app.test.", "app.test", "app.test"},
		"a trailing dot in hosts":  {"https://", "hosts app.test.", "app.test", "app.test"},
		"an IPv4 address":          {"127.0.0.1", "names 127.0.0.1", "127.0.0.1", "127.0.0.1"},
		"an IPv6 address in full":  {"https://", "hosts 0:0:0:0:0:0:0:1", "::1", "::1"},
		"an IPv4 address, as IPv6": {"https://", "hosts ::ffff:127.0.0.1", "127.0.0.1", "127.0.0.1"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, cert := issued(t, pki.Names(test.inCert))
			c := publicCaddy(t).Start(site(test.host, mount(v.dir, test.option)))
			wantAccepted(t, c, test.client, cert)
			if s := decided(c, v.dir); s.Reason != "" || len(s.Warnings) > 0 {
				t.Errorf("the reason is %q, and the warnings are %q", s.Reason, s.Warnings)
			}

			v.rotate(pki.Names("other.test"))
			if s := decided(c, v.dir); s.State != "stale" {
				t.Errorf("a pair without the name makes the mount %s, want stale", s.State)
			}
			wantAccepted(t, c, test.client, cert)
		})
	}
}

func TestGlobOnAnotherPortHidesNoUncoveredHost(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names("a.test"))
	c := publicCaddy(t).Start(site("a.test:{$PORT}, b.test", mount(v.dir)) + "https://:" + FreePort() + " {\n" + mount(t.TempDir()+"/*") + "\n}")
	wantText(t, wantRow(t, c, v.dir, exposedRow("lost_name")).Error, "does not cover b.test")
}

func TestPairForItsOwnHostReplacesABrokenWildcard(t *testing.T) {
	t.Parallel()
	const own, neighbour = "a.shop.test", "b.shop.test"
	v, _ := issued(t, pki.Names("*.shop.test"), pki.Usage(x509.ExtKeyUsageClientAuth))
	c := publicCaddy(t).Start(site(own, mount(v.dir)) + site(neighbour))
	next := v.rotate(pki.Names(own))
	wantState(t, decided(c, v.dir), "current", "lost_name")
	wantAccepted(t, c, own, next)
}

func TestBrokenPairTakesNoManagedHost(t *testing.T) {
	t.Parallel()
	const host = "www.shop.test"
	broken := func(name string) *pki.Cert {
		return Issuer.Leaf(pki.Names(pki.Name, name), pki.Usage(x509.ExtKeyUsageClientAuth))
	}
	t.Run("by its exact name, at a start", func(t *testing.T) {
		t.Parallel()
		awaitConnects(t, publicCaddy(t).Start(app(published(t, broken(host).Secret()))+site("*.shop.test")), host)
	})
	t.Run("by a wildcard, while the config runs", func(t *testing.T) {
		t.Parallel()
		dir := published(t, broken("other.test").Secret())
		config := app(dir) + site(host, "tls internal")
		c := publicCaddy(t).Start(config)
		awaitConnects(t, c, host)
		upload(c, dir, broken("*.shop.test"))
		wantConnects(t, c, host, "after the delivery")

		// As in stock Caddy, a reload leaves the host to the newest pair. Status must show that.
		c.Load(config)
		wantOutput(t, c, false, []string{"status"}, "wrong_usage")
		renewed := upload(c, dir, Issuer.Leaf(pki.Names(pki.Name, "*.shop.test")))
		wantAccepted(t, c, host, renewed)
	})
}

func TestSitesCurvesRuleOutNoCertificate(t *testing.T) {
	t.Parallel()
	broken, _ := issued(t, pki.Expired, rsaKeyOf(2048))
	v, good := issued(t)
	c := publicCaddy(t).Start(site(pki.Name, mount(broken.dir), mount(v.dir), "tls {\nprotocols tls1.2 tls1.2\ncurves x25519\n}"))
	wantAccepted(t, c, pki.Name, good)
}
