package caddytest

import (
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestRestartKeepsTheReasonOfAHeldPair(t *testing.T) {
	t.Parallel()
	lower := pki.NewCA("private root").Intermediate("upper").Intermediate("lower")
	for name, test := range map[string]struct {
		good   *pki.Cert
		next   pki.Files
		reason string
	}{
		"a private CA after a public one": {Issuer.Leaf(), fromOwnCA(pki.Name).Secret(), "untrusted"},
		"a bare leaf":                     {Issuer.Leaf(), chained(Issuer.Leaf()), "lost_intermediate"},
		"only the lower intermediate":     {lower.Leaf(), chained(lower.Leaf(), lower), "lost_intermediate"},
		"another host":                    {Issuer.Leaf(), leafOf("other.test").Secret(), "lost_name"},
		"a client's certificate":          {Issuer.Leaf(), Issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)).Secret(), "wrong_usage"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := newVolume(t, test.good.Secret())
			c := publicCaddy(t).Start(app(v.dir, "persist"))
			awaitStored(c, test.good)
			awaitRemembered(c, test.good)
			v.put(test.next)
			wantState(t, decided(c, v.dir), "stale", test.reason)

			c.Kill()
			wantAccepted(t, c.Start(app(v.dir, "persist")), pki.Name, test.good)
			wantState(t, decided(c, v.dir), "stale", test.reason)

			// With no key there is only the held pair to serve.
			c.Stop()
			wantState(t, decided(c.Start(app(v.dir)), v.dir), "current", test.reason)
			wantWorking(t, c, v.dir, false)
			c.Stop()
			wantState(t, decided(c.Start(app(v.dir)), v.dir), "current", test.reason)
		})
	}
}

func TestMountThatHasWorkedFailsAlone(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		files, cas pki.Files
		reason     string
	}{
		"mismatched files":      {Issuer.Leaf().Secret().With("tls.key", Issuer.Leaf().KeyPEM()), trust(Root), "key_mismatch"},
		"an empty volume":       {pki.Files{}, trust(Root), "missing"},
		"junk":                  {junk, trust(Root), "malformed"},
		"a broken trust":        {Issuer.Leaf().Secret(), pki.Files{"ca.crt": []byte("junk")}, "untrusted"},
		"junk and no trust too": {junk, pki.Files{}, "malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			neighbour, other := issued(t, pki.Names("other.test"))
			cas := newVolume(t, trust(Root))
			config := app(v.dir, block("trust", cas.dir)) + site("other.test", mount(neighbour.dir))
			c := Start(t, config)
			awaitRemembered(c, good)
			c.Kill()
			v.put(test.files)
			cas.put(test.cas)
			wantError(t, New(t).TryStart(config), v.dir)

			c.Start(config).WantServed(other)
			if s := decided(c, v.dir); s.Reason != test.reason {
				t.Errorf("the reason is %q, want %q", s.Reason, test.reason)
			}
			wantWorking(t, c, v.dir, false)
			wantProbe(t, c, false)
			c.Load(config)
			cas.put(trust(Root))
			c.AwaitServed(v.rotate())
			c.AwaitState(v.dir, "current", "")
			if c.Stop(); managesAName(c) || c.Escapes.Load() > 0 {
				t.Error("its host was left to an ACME CA")
			}
		})
	}
}

func TestMountThatStorageDoesNotKnowFailsTheConfig(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	c := Start(t, app(v.dir))
	awaitRemembered(c, good)
	c.Kill()
	v.put(junk)
	for name, config := range map[string]string{
		"another path":  app(v.dir + "/typo"),
		"another file":  app(v.dir, "key typo.key"),
		"another host":  site("staging.test", mount(v.dir)),
		"other names":   app(v.dir, "names staging.test"),
		"another trust": site("other.test", mount(published(t, leafOf("other.test").Secret()), block("trust", v.dir+"/typo"))),
	} {
		t.Run(name, func(t *testing.T) {
			fresh := New(t)
			fresh.Data = c.Data
			wantError(t, fresh.TryStart(config), v.dir)
		})
	}
	t.Run("forgotten", func(t *testing.T) {
		// The id is spelled as the manual spells it.
		id := sha256.Sum256(fmt.Appendf(nil, `[%q,"","","","","server",%q]`, v.dir, pki.Name))
		must(t, os.Remove(fmt.Sprintf("%s/caddy/certmount/v1/chain/%x.pem", c.Data, id)))
		wantError(t, c.TryStart(app(v.dir)), "(malformed)")
	})
}

func TestRestartKeepsTheHolderOfAName(t *testing.T) {
	t.Parallel()
	for name, held := range map[string]string{"by the exact name": pki.Name, "by a wildcard": "*.shop.test"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host := strings.Replace(held, "*", "www", 1)
			base, holder := t.TempDir(), leafOf(held)
			holder.Secret().Publish(base + "/z")
			config := site("", mount(base+"/*", "exclusive_names"))
			c := publicCaddy(t).Start(config)
			claimant := upload(c, base+"/a", Issuer.Leaf(pki.Names(host), pki.Valid(-time.Minute, 365*24*time.Hour)))
			awaitValue(c, "holders", []byte(base+"/z"))
			for _, end := range []func(){c.Kill, c.Stop} {
				end()
				wantAccepted(t, c.Start(config), host, holder)
				if s := decided(c, base+"/a"); s.Reason != "name_conflict" {
					t.Fatalf("the claimant's reason is %q, want name_conflict", s.Reason)
				}
			}
			c.Stop()
			must(t, os.RemoveAll(base+"/z"))
			wantAccepted(t, c.Start(config), host, claimant)
		})
	}
}

func TestChangeOfOptionsKeepsTheLastGoodPair(t *testing.T) {
	t.Parallel()
	for _, options := range []string{"names app.test\npersist", "names app.test", "persist", "bootstrap"} {
		t.Run(options, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			c := publicCaddy(t).Start(app(v.dir))
			upload(c, v.dir, fromOwnCA(pki.Name))
			c.Load(app(v.dir, options))
			c.WantServed(good)
			wantState(t, decided(c, v.dir), "stale", "untrusted")
			if strings.Contains(options, "persist") {
				awaitStored(c, good)
			}
			wantError(t, c.TryLoad(app(v.dir, "names typo.test")), "(missing_name)")
		})
	}
}

func TestBootstrapWaitsForTrustAndUsesHosts(t *testing.T) {
	t.Parallel()
	v := newVolume(t, pki.Files{})
	c := Start(t, app(v.dir, "bootstrap", block("trust", v.dir)))
	must(t, shown(c).VerifyHostname(pki.Name))
	cert := Issuer.Leaf()
	v.put(cert.Secret().With("ca.crt", pki.Bundle(Root)))
	c.AwaitServed(cert)
	wantState(t, decided(c, v.dir), "current", "")
	for _, option := range []string{"bootstrap", "persist"} {
		wantError(t, c.TryLoad(site("", mount(v.dir, option))), "need names")
	}
}

func TestPersistStoresOnlyAPairThatWorks(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Usage(x509.ExtKeyUsageClientAuth))
	c := Start(t, app(v.dir, "persist"))
	wantState(t, decided(c, v.dir), "current", "wrong_usage")
	if c.Stop(); len(stored(c, "*")) > 0 {
		t.Fatalf("stored %q", stored(c, "*"))
	}
}
