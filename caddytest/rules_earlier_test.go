package caddytest

import (
	"crypto/x509"
	"fmt"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestRenewalThatDropsAHostServesTheOthers(t *testing.T) {
	t.Parallel()
	first := leafFor("a.test", "dead.test", "unused.test")
	inEachServingWay(t, first, []string{"a.test", "dead.test"}, func(t *testing.T, m servedMount) {
		for range 2 {
			wantAccepted(t, m.Caddy, "a.test", m.deliver(leafFor("a.test")))
			wantAccepted(t, m.Caddy, "dead.test", first)
		}
		wantNotOffered(t, m.Caddy, "unused.test", first)
		wantCacheEntries(t, m.Caddy, "a.test", 1)
		wantCacheEntries(t, m.Caddy, "dead.test", 1)
		wantCacheEntries(t, m.Caddy, "unused.test", 0)

		s := wantRow(t, m.Caddy, m.dir, guardedRow("lost_name"))
		wantWaysOut(t, s)
		wantText(t, s.Error, "dead.test", first.NotAfter.Format("2006-01-02"))
		wantExit(t, m.Caddy, false, "status")
		wantProbe(t, m.Caddy, true)

		whole := m.deliver(leafFor("a.test", "dead.test"))
		wantAccepted(t, m.Caddy, "dead.test", whole)
		wantCacheEntries(t, m.Caddy, "dead.test", 1)
		wantRow(t, m.Caddy, m.dir, greenRow)
	})
}

func TestDroppedHostFailsNoProbeOnceItsPairHasExpired(t *testing.T) {
	t.Parallel()
	dir := published(t, leafFor("a.test", "dead.test").Secret())
	config := siteOf("a.test dead.test", mount(dir))
	c := publicCaddy(t).Start(config)
	brief := serveBriefly(t, c, dir, "a.test", "dead.test")
	next := upload(c, dir, leafFor("a.test"))
	wantAccepted(t, c, "a.test", next)

	c.AwaitState(dir, "current", "lost_name")
	wantNotOffered(t, c, "dead.test", brief)
	wantWorking(t, c, dir, false)
	wantProbe(t, c, true)

	c.Stop()
	wantAccepted(t, c.Start(config), "a.test", next)
	wantRow(t, c, dir, exposedRow("lost_name"))
	wantProbe(t, c, true)
}

func TestRenewalThatSwapsAHostServesOldAndNew(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	first := leafFor("a.test", "dead.test")
	first.Secret().Publish(dir)
	c := publicCaddy(t).Start(siteOf("a.test dead.test new.test", mount(dir)))
	next := upload(c, dir, leafFor("a.test", "new.test"))
	wantAccepted(t, c, "new.test", next)
	wantAccepted(t, c, "a.test", next)
	wantAccepted(t, c, "dead.test", first)
	wantRow(t, c, dir, guardedRow("lost_name"))

	c.Load(siteOf("a.test new.test", mount(dir)))
	wantNotOffered(t, c, "dead.test", first)
	wantRow(t, c, dir, greenRow)
}

func TestAllowLostNameTurnsTheEarlierPairOff(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		hosts []string
		next  *pki.Cert
	}{
		"a host is dropped":        {[]string{"a.test", "b.test"}, leafFor("a.test")},
		"the pairs share no names": {nil, leafFor("other.test")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			first := leafFor("a.test", "b.test")
			inEachServingWay(t, first, test.hosts, func(t *testing.T, m servedMount) {
				m.WantServed(m.deliver(test.next))
				wantAccepted(t, m.Caddy, "b.test", first)
				wantWaysOut(t, wantRow(t, m.Caddy, m.dir, guardedRow("lost_name")))

				m.Load(m.config("lost_name"))
				m.WantServed(test.next)
				wantNotOffered(t, m.Caddy, "b.test", first)
			})
		})
	}
}

func TestDroppedNameThatIsNoHostIsNotServed(t *testing.T) {
	t.Parallel()
	first := leafFor("a.test", "b.test")
	inEachServingWay(t, first, nil, func(t *testing.T, m servedMount) {
		m.WantServed(m.deliver(leafFor("a.test")))
		wantNotOffered(t, m.Caddy, "b.test", first)
		wantCacheEntries(t, m.Caddy, "b.test", 0)
		wantRow(t, m.Caddy, m.dir, greenRow)
	})
}

func TestWarningOfADroppedName(t *testing.T) {
	t.Parallel()
	dropName := func(t *testing.T, options ...string) (c *Caddy, dir string, served *pki.Cert) {
		dir = published(t, leafFor(pki.Name, "unused.test").Secret())
		c = publicCaddy(t).Start(app(dir, options...))
		return c, dir, upload(c, dir, Issuer.Leaf())
	}
	for name, end := range warningEndings {
		t.Run("ends with "+name, func(t *testing.T) {
			t.Parallel()
			c, dir, served := dropName(t)
			wantText(t, strings.Join(wantRow(t, c, dir, greenRow).Warnings, "\n"), "unused.test")
			end(t, c, dir, served)
			wantNoWarnings(t, wantRow(t, c, dir, greenRow))
		})
	}
	t.Run("is not given with allow lost_name", func(t *testing.T) {
		t.Parallel()
		c, dir, _ := dropName(t, "allow lost_name")
		wantNoWarnings(t, wantRow(t, c, dir, greenRow))
	})
}

func TestEarlierPairServesAHostOfAnySite(t *testing.T) {
	t.Parallel()
	const own, dropped = "a.shop.test", "b.shop.test"
	for name, sites := range map[string]func(base string) string{
		"another site's host":     func(base string) string { return site(own, mount(base+"/a")) + site(dropped) },
		"a wildcard of its site":  func(base string) string { return site("*.shop.test", mount(base+"/*")) },
		"one of its hosts option": func(base string) string { return site("", mount(base+"/a", "hosts "+own+" "+dropped)) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base, first, c := t.TempDir(), leafFor(own, dropped), publicCaddy(t)
			first.Secret().Publish(base + "/a")
			c.Globals += "auto_https disable_certs"
			c.Start(sites(base))
			wantAccepted(t, c, own, upload(c, base+"/a", leafFor(own)))
			wantAccepted(t, c, dropped, first)
			wantText(t, wantRow(t, c, base+"/a", guardedRow("lost_name")).Error, dropped)
		})
	}
}

func TestSiteWithNoMountGetsAnEarlierWildcardBeforeAPairWithAFault(t *testing.T) {
	t.Parallel()
	const own, host = "own.test", "a.shop.test"
	first, c := leafFor(own, "*.shop.test"), publicCaddy(t)
	dir := published(t, first.Secret())
	untrusted := published(t, leafFor(own, host).Secret().With("ca.crt", pki.Bundle(pki.NewCA("other"))))
	c.Globals += "auto_https disable_certs"
	c.Start(site(own, mount(dir), mount(untrusted, "trust "+untrusted)) + site("*.shop.test"))
	wantAccepted(t, c, host, first)
	upload(c, dir, leafFor(own))
	wantAccepted(t, c, host, first)
}

func TestEarlierKeyTypeIsUsedOnlyWhereTheSiteNeedsIt(t *testing.T) {
	t.Parallel()
	v, first := issued(t)
	c := publicCaddy(t).Start(app(v.dir))
	next := upload(c, v.dir, rsaLeafFor(pki.Name))
	c.WantServed(next)
	if got := serialForECDSAClient(c, pki.Name); got != "none" {
		t.Errorf("the site can use the RSA key, and a client is offered serial %s", got)
	}
	wantCacheEntries(t, c, pki.Name, 1)
	wantRow(t, c, v.dir, greenRow)

	c.Load(site(pki.Name, mount(v.dir), ecdsaSuiteOnly))
	c.WantServed(first)
	wantWaysOut(t, wantRow(t, c, v.dir, guardedRow("wrong_key_type")))
	wantProbe(t, c, true)

	c.Load(site(pki.Name, mount(v.dir, "allow wrong_key_type"), ecdsaSuiteOnly))
	wantNotOffered(t, c, pki.Name, first)
}

func TestEarlierPairIsNotOfferedForANameOfTheNewest(t *testing.T) {
	t.Parallel()
	first := leafFor("a.test", "b.test")
	inEachServingWay(t, first, []string{"a.test", "b.test"}, func(t *testing.T, m servedMount) {
		m.WantServed(m.deliver(rsaLeafFor("a.test")))
		if got := serialForECDSAClient(m.Caddy, "b.test"); got != serialOf(first) {
			t.Errorf("a client of the lost name gets serial %s, want %s", got, serialOf(first))
		}
		if got := serialForECDSAClient(m.Caddy, "a.test"); got != "none" {
			t.Errorf("a client that cannot use the newest key is offered serial %s", got)
		}
	})
}

func TestMostRecentEarlierPairIsUsed(t *testing.T) {
	t.Parallel()
	hosts := []string{"a.test", "b.test", "c.test"}
	first := leafFor(hosts...)
	inEachServingWay(t, first, hosts, func(t *testing.T, m servedMount) {
		second, third := m.deliver(leafFor("a.test", "b.test")), m.deliver(leafFor("a.test"))
		wantChosen(t, m.Caddy, "a.test", third)
		wantChosen(t, m.Caddy, "b.test", second)
		wantChosen(t, m.Caddy, "c.test", first)
	})
}

// An earlier pair stands in when the newest expires, so that shows which pairs were kept.
func TestWhatIsLeftWhenTheNewestPairExpires(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		between    *pki.Cert // delivered before the brief pair, if not nil
		briefNames []string
		kept       bool
	}{
		"an ordinary renewal keeps nothing":   {nil, []string{pki.Name, "b.test"}, false},
		"a renewal that drops a name":         {nil, []string{pki.Name}, true},
		"a renewal that brings the name back": {leafFor(pki.Name), []string{pki.Name, "b.test"}, false},
		"a renewal that ends a doubt":         {fromOwnCA(pki.Name, "b.test"), []string{pki.Name, "b.test"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, first := issued(t, pki.Names(pki.Name, "b.test"))
			c := publicCaddy(t).Start(app(v.dir))
			if test.between != nil {
				upload(c, v.dir, test.between)
			}
			brief := serveBriefly(t, c, v.dir, test.briefNames...)
			c.Await(v.dir, "has expired", func(s Status) bool { return s.Reason == "expired" })
			if test.kept {
				c.WantServed(first)
				wantRow(t, c, v.dir, guardedRow("expired"))
			} else {
				wantChosen(t, c, pki.Name, brief)
				wantRow(t, c, v.dir, exposedRow("expired"))
			}
		})
	}
}

func TestPairWithAFaultOrADoubtIsNotKept(t *testing.T) {
	t.Parallel()
	faulty := Issuer.Leaf(pki.Names("a.test", "b.test"), pki.Usage(x509.ExtKeyUsageClientAuth))
	doubted := fromOwnCA("a.test", "b.test")
	for name, test := range map[string]struct{ first, unsound *pki.Cert }{
		"a fault": {faulty, faulty},
		"a doubt": {leafFor("a.test"), doubted},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := published(t, test.first.Secret())
			c := publicCaddy(t).Start(siteOf("a.test b.test", mount(dir)))
			wantChosen(t, c, "b.test", upload(c, dir, test.unsound))
			c.WantServed(upload(c, dir, leafFor("a.test")))
			wantNotOffered(t, c, "b.test", test.unsound)
			wantRow(t, c, dir, exposedRow("lost_name"))
		})
	}
}

func TestMountKeepsItsFourMostRecentEarlierPairs(t *testing.T) {
	t.Parallel()
	first := leafFor(tenantName(0))
	inEachServingWay(t, first, nil, func(t *testing.T, m servedMount) {
		certs := []*pki.Cert{first}
		for i := 1; i <= 11; i++ {
			certs = append(certs, m.deliver(leafFor(tenantName(i))))
		}
		dropped, kept := certs[:7], certs[7:]
		m.WantServed(kept...)
		for _, cert := range dropped {
			wantNotOffered(t, m.Caddy, cert.DNSNames[0], cert)
			wantCacheEntries(t, m.Caddy, cert.DNSNames[0], 0)
		}
		wantRow(t, m.Caddy, m.dir, guardedRow("lost_name"))
	})
}

func TestWrongDeliveriesDoNotPushOutThePairForAHost(t *testing.T) {
	t.Parallel()
	first := Issuer.Leaf()
	inEachServingWay(t, first, []string{pki.Name}, func(t *testing.T, m servedMount) {
		for i := range 7 {
			m.deliver(leafFor(fmt.Sprintf("wrong%d.test", i)))
			m.WantServed(first)
		}
		wantRow(t, m.Caddy, m.dir, guardedRow("lost_name"))
		wantProbe(t, m.Caddy, true)
	})
}
