package caddytest

import (
	"os"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// inEachExclusiveGlob runs a subtest with a site and one with plain JSON. In both, a
// glob of base has exclusive_names and starts with the tenants.
func inEachExclusiveGlob(t *testing.T, tenants map[string]*pki.Cert, test func(t *testing.T, c *Caddy, base string)) {
	for name, config := range map[string]func(c *Caddy, base string) string{
		"a site": func(_ *Caddy, base string) string {
			return site("", mount(base+"/*", "exclusive_names", "remove_after 50ms"))
		},
		"JSON with no handler": func(c *Caddy, base string) string {
			return c.Config(`{"certificates":{"load_mounts":[{"path":"` + base + `/*","exclusive_names":true,"remove_after":"50ms"}]}}`)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, base := publicCaddy(t), t.TempDir()
			for dir, cert := range tenants {
				cert.Secret().Publish(base + dir)
			}
			test(t, c.Start(config(c, base)), base)
		})
	}
}

func TestConflictWithholdsOnlyTheContestedName(t *testing.T) {
	t.Parallel()
	holder := leafFor("shop.test")
	inEachExclusiveGlob(t, map[string]*pki.Cert{"/z": holder}, func(t *testing.T, c *Caddy, base string) {
		claimant := upload(c, base+"/a", leafFor("own.test", "shop.test"))
		wantAccepted(t, c, "own.test", claimant)
		wantChosen(t, c, "shop.test", holder)
		wantCacheEntries(t, c, "shop.test", 1)
		s := decided(c, base+"/a")
		wantState(t, s, "stale", "name_conflict")
		wantText(t, s.Error, "shop.test")
		wantRow(t, c, base+"/z", greenRow)
		wantProbe(t, c, true)

		must(t, os.RemoveAll(base+"/z"))
		awaitAccepted(t, c, "shop.test", claimant)
		wantRow(t, c, base+"/a", greenRow)
	})
}

func TestTenantWithOnlyContestedNamesFails(t *testing.T) {
	t.Parallel()
	holder := leafFor("shop.test")
	inEachExclusiveGlob(t, map[string]*pki.Cert{"/z": holder}, func(t *testing.T, c *Caddy, base string) {
		upload(c, base+"/a", rsaLeafFor("shop.test"))
		wantChosen(t, c, "shop.test", holder)
		wantCacheEntries(t, c, "shop.test", 1)
		wantRow(t, c, base+"/a", statusRow{"failed", "name_conflict", false})
	})
}

func TestTwoTenantsSwapTheirDomains(t *testing.T) {
	t.Parallel()
	x, y := leafFor("x.test"), leafFor("y.test")
	inEachExclusiveGlob(t, map[string]*pki.Cert{"/a": x, "/b": y}, func(t *testing.T, c *Caddy, base string) {
		newY := upload(c, base+"/a", leafFor("y.test"))
		c.WantServed(x, y)

		newX := upload(c, base+"/b", leafFor("x.test"))
		c.WantServed(newX, newY)
		wantRow(t, c, base+"/a", greenRow)
		wantRow(t, c, base+"/b", greenRow)
	})
}

func TestEarlierPairHoldsNoNameAgainstAnotherTenant(t *testing.T) {
	t.Parallel()
	first := leafFor("old.test")
	inEachExclusiveGlob(t, map[string]*pki.Cert{"/a": first}, func(t *testing.T, c *Caddy, base string) {
		c.WantServed(upload(c, base+"/a", leafFor("new.test")), first)
		c.WantServed(upload(c, base+"/b", leafFor("old.test")))
		wantRow(t, c, base+"/a", greenRow)
		wantRow(t, c, base+"/b", greenRow)
	})
}
