package caddytest

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// hostsLeftToACME returns the hosts that Caddy has said it will get certificates for.
func hostsLeftToACME(c *Caddy) (hosts []string) {
	for text := range strings.Lines(c.Log()) {
		if strings.Contains(text, "enabling automatic TLS certificate management") {
			var entry struct{ Domains []string }
			pki.Check(json.Unmarshal([]byte(text), &entry))
			hosts = append(hosts, entry.Domains...)
		}
	}
	return hosts
}

func TestWhichHostsGoToAnACMECA(t *testing.T) {
	t.Parallel()
	// Each config gets a directory whose subdirectory a holds the row's certificate.
	oneSite := func(pattern string, options ...string) func(string) string {
		return func(base string) string { return siteOf("a.test b.test", mount(base+pattern, options...)) }
	}
	twoSites := func(pattern string) func(string) string {
		return func(base string) string { return site("a.test", mount(base+pattern)) + site("b.test") }
	}
	onlyB := []string{"b.test"}
	for name, test := range map[string]struct {
		config func(base string) string
		cert   *pki.Cert
		want   []string
	}{
		"a mount covers one of its hosts":           {oneSite("/a"), leafFor("a.test"), nil},
		"a mount covers none of its hosts":          {oneSite("/a"), leafFor("other.test"), nil},
		"an address that hosts leaves out":          {oneSite("/a", "hosts a.test"), leafFor("a.test"), onlyB},
		"a host that a glob does not cover":         {oneSite("/*"), leafFor("a.test"), onlyB},
		"an unverified tenant, on its own site":     {oneSite("/*"), fromOwnCA("a.test", "b.test"), nil},
		"another site's host, not covered":          {twoSites("/a"), leafFor("a.test"), onlyB},
		"another site's host, covered":              {twoSites("/a"), leafFor("a.test", "b.test"), nil},
		"another site's host, an expired pair":      {twoSites("/a"), Issuer.Leaf(pki.Names("a.test", "b.test"), pki.Expired), nil},
		"another site's host, a verified tenant":    {twoSites("/*"), leafFor("a.test", "b.test"), nil},
		"another site's host, an unverified tenant": {twoSites("/*"), fromOwnCA("a.test", "b.test"), onlyB},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var asked atomic.Bool
			acme := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				asked.Store(true)
				w.WriteHeader(http.StatusForbidden)
			}))
			t.Cleanup(acme.Close)
			base, c := t.TempDir(), withSystemRoots(t, Root)
			test.cert.Secret().Publish(base + "/a")
			c.Globals = "acme_ca " + acme.URL
			c.Start(test.config(base))

			if got := hostsLeftToACME(c); !slices.Equal(got, test.want) {
				t.Fatalf("Caddy manages %q, want %q", got, test.want)
			}
			if len(test.want) > 0 {
				Eventually(t, "the ACME CA is asked", asked.Load)
			} else if c.Stop(); asked.Load() {
				t.Error("the ACME CA was asked")
			}
			if n := c.Escapes.Load(); n > 0 {
				t.Errorf("Caddy tried %d times to reach another CA", n)
			}
		})
	}
}

func TestHostMovesFromAMountToASiteOfItsOwn(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		option  string
		restart bool
	}{
		"at a reload":                {"", false},
		"at a restart":               {"", true},
		"at a restart, with persist": {"persist", true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, first := issued(t, pki.Names("a.test", "b.test"))
			// With names, the stored values keep their keys when the site's hosts change.
			directive := mount(v.dir, "names a.test", test.option)
			c := publicCaddy(t).Start(siteOf("a.test b.test", directive))
			awaitRemembered(c, first)
			if test.option == "persist" {
				awaitStored(c, first)
			}
			next := upload(c, v.dir, leafFor("a.test"))

			if config := site("a.test", directive) + site("b.test", "tls internal"); test.restart {
				c.Stop()
				c.Start(config)
			} else {
				c.Load(config)
			}
			awaitManaged(t, c, "b.test")
			c.WantServed(next)
			wantRow(t, c, v.dir, greenRow)
			wantProbe(t, c, true)
		})
	}
}

func TestEmptyMountKeepsNoHostThatItOnceCovered(t *testing.T) {
	t.Parallel()
	v, first := issued(t, pki.Names("a.test", "b.test"))
	config := site("a.test", mount(v.dir)) + site("b.test", "tls internal")
	c := publicCaddy(t).Start(config)
	awaitRemembered(c, first)
	c.Kill()
	v.put(pki.Files{})

	awaitManaged(t, c.Start(config), "b.test")
	if hosts := hostsLeftToACME(c); slices.Contains(hosts, "a.test") {
		t.Errorf("Caddy manages %q, among them the mount's own host", hosts)
	}
	c.WantServed(upload(c, v.dir, leafFor("a.test")))
	wantRow(t, c, v.dir, greenRow)
	wantProbe(t, c, true)
}

func TestTenantAgainstAManagedCertificate(t *testing.T) {
	t.Parallel()
	const host = "www.shop.test"
	// start returns a Caddy on which a tenant's wildcard has displaced the managed certificate.
	start := func(t *testing.T) (c *Caddy, dir string, wildcard *pki.Cert) {
		base := t.TempDir()
		c = publicCaddy(t).Start(site(host, mount(base+"/*")))
		awaitManaged(t, c, host)
		wildcard = upload(c, base+"/a", leafFor("*.shop.test", "other.test"))
		wantAccepted(t, c, host, wildcard)
		return c, base + "/a", wildcard
	}
	t.Run("a pair that is kept for a lost name gives way", func(t *testing.T) {
		t.Parallel()
		c, dir, _ := start(t)
		upload(c, dir, leafFor("other.test"))
		awaitManaged(t, c, host)
		wantRow(t, c, dir, greenRow)
	})
	t.Run("a pair that is kept for a doubt does not", func(t *testing.T) {
		t.Parallel()
		c, dir, wildcard := start(t)
		upload(c, dir, fromOwnCA("*.shop.test", "other.test"))
		wantAccepted(t, c, host, wildcard)
		wantRow(t, c, dir, guardedRow("untrusted"))
	})
}

func TestListedMountKeepsItsLostNameFromAManagedCertificate(t *testing.T) {
	t.Parallel()
	v, first := issued(t, pki.Names("a.shop.test", "b.shop.test"))
	c := publicCaddy(t).Start(siteOf("a.shop.test b.shop.test", mount(v.dir)) + site("*.shop.test"))
	awaitManaged(t, c, "c.shop.test")
	upload(c, v.dir, leafFor("a.shop.test"))
	wantAccepted(t, c, "b.shop.test", first)
	wantRow(t, c, v.dir, guardedRow("lost_name"))
}
