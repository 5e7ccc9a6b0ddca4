package caddytest

import (
	"crypto/tls"
	"fmt"
	"os"
	"slices"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// mounted returns a tls_mount directive and the certificate that it serves.
func mounted(t *testing.T, names ...string) (string, *pki.Cert) {
	v, cert := issued(t, pki.Names(names...))
	return mount(v.dir), cert
}

// globbed is mounted for a glob of one tenant.
func globbed(t *testing.T, names ...string) (string, *pki.Cert) {
	dir, cert := t.TempDir(), Issuer.Leaf(pki.Names(names...))
	cert.Secret().Publish(dir + "/tenant")
	return mount(dir + "/*"), cert
}

func TestGlobSiteBesideACatchAll(t *testing.T) {
	t.Parallel()
	glob, shop := globbed(t, "shop.tenants.test")
	fixed, fallback := mounted(t, "default.test")
	c := New(t)
	c.Globals = "auto_https off"
	c.Start(site("*.tenants.test", glob) + site("", fixed))
	wantChosen(t, c, "shop.tenants.test", shop)
	wantChosen(t, c, "unknown.test", fallback)
}

func TestPublicSubdomainOfAGuardedWildcard(t *testing.T) {
	t.Parallel()
	auth := clientAuth("trust_pool file " + newVolume(t, trust(Root)).dir + "/ca.crt")
	wildcard, _ := mounted(t, "*.app.test")
	fixed, _ := mounted(t, "www.app.test")
	glob, _ := globbed(t, "www.app.test")
	for name, config := range map[string]string{
		"mount first":       site("*.app.test", wildcard, auth) + site("www.app.test", fixed),
		"client_auth first": site("*.app.test", auth, wildcard) + site("www.app.test", fixed),
		"public glob":       site("*.app.test", wildcard, auth) + site("www.app.test", glob),
	} {
		t.Run(name, func(t *testing.T) {
			c := Start(t, config)
			if err := Request(c.Addr, TLS("www.app.test", nil)); err != nil {
				t.Errorf("the public subdomain refuses a client with no certificate: %v", err)
			}
			if Request(c.Addr, TLS("staff.app.test", nil)) == nil {
				t.Error("the wildcard admits a client with no certificate")
			}
			if err := Request(c.Addr, TLS("staff.app.test", Issuer.Leaf())); err != nil {
				t.Errorf("the wildcard refuses a good client: %v", err)
			}
		})
	}
}

func TestSubdomainWithNoTLSOptionsIsAsPublicAsWithStock(t *testing.T) {
	t.Parallel()
	auth := "client_auth {\ntrust_pool file " + newVolume(t, trust(Root)).dir + "/ca.crt\n}"
	v, _ := issued(t, pki.Names("*.app.test"))
	public := func(t *testing.T, directives ...string) bool {
		c := Start(t, site("*.app.test", directives...)+site("www.app.test"))
		return Request(c.Addr, TLS("www.app.test", nil)) == nil
	}
	want := public(t, fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key {\n%[2]s\n}", v.dir, auth)) // it depends on Caddy's release
	for name, directives := range map[string][]string{
		"mount first":       {mount(v.dir), "tls {\n" + auth + "\n}"},
		"client_auth first": {"tls {\n" + auth + "\n}", mount(v.dir)},
	} {
		t.Run(name, func(t *testing.T) {
			if got := public(t, directives...); got != want {
				t.Errorf("public is %v, and with stock %v", got, want)
			}
		})
	}
}

func TestNeighboursWithEqualTLSOptions(t *testing.T) {
	t.Parallel()
	const modern = "tls {\nprotocols tls1.3\n}"
	// Caddy orders sites by the length of their hosts.
	for name, hosts := range map[string]struct{ fixed, glob string }{
		"fixed site first": {"longer.test", "b.test"},
		"glob site first":  {"a.test", "longer.test"},
	} {
		t.Run(name, func(t *testing.T) {
			fixed, own := mounted(t, "other.test")
			glob, neighbour := globbed(t, hosts.glob, hosts.fixed)
			c := Start(t, site(hosts.fixed, modern, fixed)+site(hosts.glob, modern, glob))
			for host, cert := range map[string]*pki.Cert{hosts.fixed: own, hosts.glob: neighbour} {
				wantChosen(t, c, host, cert)
				old := Unverified(host)
				old.MaxVersion = tls.VersionTLS12
				if _, err := Handshake(c.Addr, old); err == nil {
					t.Errorf("%s speaks TLS 1.2", host)
				}
			}
		})
	}
}

func TestSecretsLogInEitherOrder(t *testing.T) {
	t.Parallel()
	for name, format := range map[string]string{"mount first": "%[1]s\n%[2]s", "tls first": "%[2]s\n%[1]s"} {
		t.Run(name, func(t *testing.T) {
			fixed, cert := mounted(t, pki.Name)
			log := t.TempDir() + "/secrets"
			// Caddy drops a policy that has no other option than the log.
			options := fmt.Sprintf("tls {\nprotocols tls1.3\ninsecure_secrets_log %s\n}", log)
			c := Start(t, site(pki.Name, fmt.Sprintf(format, fixed, options)))
			if c.WantServed(cert); !hasContent(log) {
				t.Error("no secrets were logged")
			}
		})
	}
}

func hasContent(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Size() > 0
}

func TestChoiceAmongTheMountsOfOneSite(t *testing.T) {
	t.Parallel()
	leaf := func(name string, options ...pki.Option) *pki.Cert {
		return Issuer.Leaf(append(options, pki.Names(name))...)
	}
	for name, test := range map[string]struct {
		mounts []*pki.Cert
		want   int
	}{
		"the wildcard that covers it":    {[]*pki.Cert{leaf("*.b.test"), leaf("*.a.test")}, 1},
		"the first of two wildcards":     {[]*pki.Cert{leaf("*.a.test"), leaf("*.a.test")}, 0},
		"an exact name over a wildcard":  {[]*pki.Cert{leaf("*.a.test"), leaf("x.a.test")}, 1},
		"a wildcard over an expired one": {[]*pki.Cert{leaf("x.a.test", pki.Expired), leaf("*.a.test")}, 1},
		"the only one, whatever it has":  {[]*pki.Cert{leaf("other.test")}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			var directives []string
			for _, cert := range test.mounts {
				directives = append(directives, mount(newVolume(t, cert.Secret()).dir))
			}
			c := New(t)
			c.Globals = "auto_https off"
			wantChosen(t, c.Start(site("*.a.test", directives...)), "x.a.test", test.mounts[test.want])
		})
	}
}

func TestUploadReplacesAnOnDemandCertificate(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	c := Start(t, site("https://", mount(dir+"/*"), "tls internal {\non_demand\n}"))
	if _, err := Handshake(c.Addr, Unverified(tenantName(0))); err != nil {
		t.Fatalf("there is no certificate on demand: %v", err)
	}
	uploaded := tenant(dir, 0)
	c.Recheck()
	c.AwaitState(dir+"/"+tenantName(0), "current", "")
	wantChosen(t, c, tenantName(0), uploaded)
}

func TestFixedMountIsTheDefaultBesideAGlob(t *testing.T) {
	t.Parallel()
	glob, shop := globbed(t, "shop.test")
	fixed, fallback := mounted(t, "default.test")
	for name, test := range map[string]struct {
		globals string
		want    *pki.Cert
	}{
		"alone":              {"", fallback},
		"after fallback_sni": {"fallback_sni shop.test", shop},
	} {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			c.Globals = test.globals
			c.Start(site("", fixed, glob))
			wantChosen(t, c, "shop.test", shop)
			wantChosen(t, c, "unknown.test", test.want)
		})
	}
}

func TestReloadsLoseNoHandshake(t *testing.T) {
	heavy(t)
	t.Parallel()
	dir := t.TempDir()
	Issuer.Leaf().Secret().Publish(dir + "/a")
	for name, other := range map[string]string{
		"the address is respelled": site("https://"+pki.Name, mount(dir+"/a")),
		"the mount becomes a glob": app(dir + "/*"),
	} {
		t.Run(name, func(t *testing.T) {
			configs := []string{other, app(dir + "/a")}
			c := Start(t, configs[1])
			load := Hammer(t, despiteReloads(c.Handshakes(pki.Name)), despiteReloads(c.Handshakes(pki.Name)))
			for i := range 40 {
				c.Load(configs[i%2])
				load.Pause(2)
			}
		})
	}
}

// CertMagic stops looking at default_sni and fallback_sni when its cache is
// nine tenths full, and evicts when it is full. A Caddyfile cannot enlarge it.
//
// It is not parallel, since under the race detector it needs both cores.
func TestTenantsDoNotFillTheCache(t *testing.T) {
	heavy(t)
	dir, key := t.TempDir(), pki.Key(Issuer.Leaf().Key)
	var certs []*pki.Cert
	growTo := func(size int) {
		for i := len(certs); i < size; i++ {
			certs = append(certs, Root.Leaf(pki.Names(tenantName(i)), key))
			certs[i].Secret().Write(dir + "/" + tenantName(i))
		}
	}
	growTo(9500)
	c, tenants := New(t), site("", mount(dir+"/*", eventsOnly))
	c.Globals = fmt.Sprintf("default_sni %s\nfallback_sni %s", tenantName(1), tenantName(2))
	c.Start(tenants)
	t.Run("default_sni", func(t *testing.T) { wantChosen(t, c, "", certs[1]) })
	t.Run("fallback_sni", func(t *testing.T) { wantChosen(t, c, "unknown.test", certs[2]) })

	growTo(10_050)
	c.AwaitServed(certs[9500:]...)
	managed := []string{"m1.test", "m2.test", "m3.test"}
	for _, name := range managed {
		tenants += site(name, "tls internal")
	}
	c.Load(tenants)
	Eventually(t, "all managed certificates are in the cache together", func() bool {
		return !slices.ContainsFunc(managed, func(name string) bool { return c.Cached(name) == 0 })
	})
	wantChosen(t, c, "unknown.test", certs[2])
}

func TestSiteWithAnHTTPAddressStaysPublicBesideAGuardedCatchAll(t *testing.T) {
	t.Parallel()
	own, _ := mounted(t, pki.Name)
	other, _ := mounted(t, "other.test")
	c := New(t)
	c.Globals = "http_port " + FreePort()
	c.Start(site("http://app.test, https://app.test", own) + site("", other, clientAuth(block("verifier mount", newVolume(t, trust(Root)).dir))))
	if err := Request(c.Addr, TLS(pki.Name, nil)); err != nil {
		t.Errorf("the public site refuses a client with no certificate: %v", err)
	}
	if Request(c.Addr, TLS("other.test", nil)) == nil {
		t.Error("the guarded site admits a client with no certificate")
	}
}
