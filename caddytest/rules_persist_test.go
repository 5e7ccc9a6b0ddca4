package caddytest

import (
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestPersistedPairAfterARestart(t *testing.T) {
	t.Parallel()
	const hosts = "a.test b.test"
	both := pki.Names("a.test", "b.test")
	renewal, narrower := Issuer.Leaf(both), leafFor("a.test")
	for name, test := range map[string]struct {
		files pki.Files
		// forA and forB are what the hosts get. Nil stands for the persisted pair.
		forA, forB *pki.Cert
		row        statusRow
	}{
		"unusable files":        {junk, nil, nil, guardedRow("malformed")},
		"files with a fault":    {Issuer.Leaf(both, pki.Expired).Secret(), nil, nil, guardedRow("expired")},
		"files with a doubt":    {fromOwnCA("a.test", "b.test").Secret(), nil, nil, guardedRow("untrusted")},
		"files for fewer hosts": {narrower.Secret(), narrower, nil, guardedRow("lost_name")},
		"an ordinary renewal":   {renewal.Secret(), renewal, renewal, greenRow},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, persisted := issued(t, both)
			config := siteOf(hosts, mount(v.dir, "persist"))
			c := publicCaddy(t).Start(config)
			awaitStored(c, persisted)
			awaitRemembered(c, persisted)
			c.Kill()
			v.put(test.files)

			// The second start shows that the first has not stored a worse pair.
			for range 2 {
				c.Start(config)
				for host, want := range map[string]*pki.Cert{"a.test": test.forA, "b.test": test.forB} {
					if want == nil {
						want = persisted
					}
					wantAccepted(t, c, host, want)
				}
				wantRow(t, c, v.dir, test.row)
				wantProbe(t, c, true)
				c.Stop()
			}
		})
	}
}

func TestPersistKeepsThePairThatCoversMoreHosts(t *testing.T) {
	t.Parallel()
	v, wider := issued(t, pki.Names("a.test", "b.test"))
	config := siteOf("a.test b.test", mount(v.dir, "persist"))
	c := publicCaddy(t).Start(config)
	awaitStored(c, wider)
	awaitRemembered(c, upload(c, v.dir, leafFor("a.test")))
	c.Stop()

	v.put(junk)
	wantAccepted(t, c.Start(config), "b.test", wider)
}

func TestPersistReplacesAnExpiredPairByANarrowerOne(t *testing.T) {
	t.Parallel()
	dir := published(t, leafFor("a.test", "b.test").Secret())
	c := publicCaddy(t).Start(siteOf("a.test b.test", mount(dir, "persist")))
	brief := serveBriefly(t, c, dir, "a.test", "b.test")
	awaitStored(c, brief)
	Eventually(t, "the stored pair has expired", func() bool { return time.Now().After(brief.NotAfter) })
	awaitStored(c, upload(c, dir, leafFor("a.test")))
}

func TestPersistStoresAPairThatDropsNoHost(t *testing.T) {
	t.Parallel()
	v, first := issued(t, pki.Names(pki.Name, "unused.test"))
	c := publicCaddy(t).Start(app(v.dir, "persist"))
	awaitStored(c, first)
	awaitStored(c, upload(c, v.dir, Issuer.Leaf()))
}
