package caddytest

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// upload delivers a tenant's certificate, and returns when Caddy has decided on it.
func upload(c *Caddy, dir string, cert *pki.Cert) *pki.Cert {
	c.T.Helper()
	cert.Secret().Publish(dir)
	c.Recheck()
	c.Await(dir, "has seen serial "+serialOf(cert), func(s Status) bool {
		return s.OnDisk != nil && s.OnDisk.Serial == serialOf(cert)
	})
	return cert
}

func fromOwnCA(names ...string) *pki.Cert {
	return pki.NewCA("a tenant's CA").Leaf(pki.Names(names...))
}

func TestUnverifiedTenantTakesNoOtherSitesHost(t *testing.T) {
	t.Parallel()
	const host = "www.shop.test"
	for name, test := range map[string]struct{ site, claim string }{
		"the host":                 {host, host},
		"a wildcard":               {host, "*.shop.test"},
		"three stars":              {host, "*.*.*"},
		"under a managed wildcard": {"*.shop.test", host},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			config := site(test.site) + site("https://", mount(dir+"/*"))
			c := publicCaddy(t).Start(config)
			awaitConnects(t, c, host)
			own := upload(c, dir+"/tenant", fromOwnCA("tenant.test", test.claim))
			wantAccepted(t, c, "tenant.test", own)
			wantConnects(t, c, host, "after the upload")
			c.Load(config)
			wantConnects(t, c, host, "after a reload")

			c.Kill()
			c.Data = t.TempDir() // so the site must obtain its certificate anew
			awaitConnects(t, c.Start(config), host)
			wantAccepted(t, c, "tenant.test", own)
		})
	}
}

func TestTenantsExactNameAgainstAnothersWildcard(t *testing.T) {
	t.Parallel()
	const host = "www.shop.test"
	exact, fleet := pki.Names(host), pki.NewCA("the fleet's CA")
	trustFleet := block("trust", published(t, trust(fleet)))
	for name, test := range map[string]struct {
		wildcardCA, newcomer *pki.Cert
		option               string
		wins                 bool
	}{
		"from its own CA":                {Issuer, fromOwnCA(host), "", false},
		"a placeholder":                  {Issuer, pki.NewCA("cert-manager.local").Leaf(exact), "", false},
		"for clients only":               {Issuer, Issuer.Leaf(exact, pki.Usage(x509.ExtKeyUsageClientAuth)), "", false},
		"expired":                        {Issuer, Issuer.Leaf(exact, pki.Expired), "", false},
		"verified":                       {Issuer, Issuer.Leaf(exact), "", true},
		"its own CA, allow untrusted":    {Issuer, fromOwnCA(host), "allow untrusted", true},
		"neither is verified":            {fleet, fleet.Leaf(exact), "", true},
		"outside the fleet's trust":      {fleet, Issuer.Leaf(exact), trustFleet, false},
		"from the CA that the fleet has": {fleet, fleet.Leaf(exact), trustFleet, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, wildcard := t.TempDir(), test.wildcardCA.Leaf(pki.Names("*.shop.test"))
			wildcard.Secret().Publish(dir + "/wildcard")
			c := publicCaddy(t).Start(site("https://", mount(dir+"/*", test.option)))
			upload(c, dir+"/newcomer", test.newcomer)
			wantAccepted(t, c, host, map[bool]*pki.Cert{true: test.newcomer, false: wildcard}[test.wins])
		})
	}
}

func TestBadUploadDisplacesNoOnDemandCertificate(t *testing.T) {
	t.Parallel()
	const host = "shop.test"
	expired := Issuer.Leaf(pki.Names(host), pki.Expired)
	for name, test := range map[string]struct {
		cert         *pki.Cert
		managedFirst bool
	}{
		"expired":                          {expired, true},
		"expired, before the first client": {expired, false},
		"from its own CA":                  {fromOwnCA(host), true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			c := publicCaddy(t).Start(site("https://", mount(dir+"/*"), "tls internal {\non_demand\n}"))
			if test.managedFirst {
				wantConnects(t, c, host, "before the upload")
			}
			upload(c, dir+"/shop", test.cert)
			wantConnects(t, c, host, "after the upload")
			wantAccepted(t, c, host, upload(c, dir+"/shop", leafOf(host)))
		})
	}
}

func TestFirstTenantToServeANameKeepsIt(t *testing.T) {
	t.Parallel()
	const host = "shop.test"
	for name, dirs := range map[string]struct{ holder, later string }{
		"the holder sorts first": {"/a", "/b"},
		"the holder sorts last":  {"/b", "/a"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, hosts := t.TempDir(), host
			glob := mount(dir+"/*", "remove_after 50ms")
			c := publicCaddy(t).Start(site("https://", glob))
			holder := upload(c, dir+dirs.holder, leafOf(host))
			later := upload(c, dir+dirs.later, leafOf(host))
			for i := range 8 { // often enough to catch a choice that is made at random
				hosts = fmt.Sprintf("h%d.test:{$PORT}, %s", i, hosts)
				c.Load(site(hosts, glob))
				wantAccepted(t, c, host, holder)
			}
			wantAccepted(t, c, host, upload(c, dir+dirs.holder, leafOf(host)))

			Hammer(t, func() error {
				_, err := Handshake(c.Addr, TLS(host, nil))
				return err
			})
			must(t, os.RemoveAll(dir+dirs.holder))
			awaitAccepted(t, c, host, later)
		})
	}
}

func TestRenamedTenantIsNoConflict(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	cert := tenant(dir, 0)
	c := publicCaddy(t).Start(site("https://", mount(dir+"/*", "exclusive_names")))
	Hammer(t, c.Handshakes(tenantName(0)))
	must(t, os.Rename(dir+"/"+tenantName(0), dir+"/renamed"))
	wantState(t, decided(c, dir+"/renamed"), "current", "")
	c.WantServed(cert)
}

func TestWhichHolderBlocksAClaimant(t *testing.T) {
	t.Parallel()
	const host = "shop.test"
	for name, test := range map[string]struct {
		holder, claimant *pki.Cert
		blocks           bool
	}{
		"both are verified":             {leafOf(host), leafOf(host), true},
		"neither is verified":           {fromOwnCA(host), fromOwnCA(host), true},
		"only the holder is verified":   {leafOf(host), fromOwnCA(host), true},
		"only the claimant is verified": {fromOwnCA(host), leafOf(host), false},
		"the holder does not work":      {Issuer.Leaf(pki.Names(host), pki.Usage(x509.ExtKeyUsageClientAuth)), leafOf(host), false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			test.holder.Secret().Publish(dir + "/holder")
			c := publicCaddy(t).Start(site("https://", mount(dir+"/*", "exclusive_names")))
			test.claimant.Secret().Publish(dir + "/claimant")
			if s := decided(c, dir+"/claimant"); test.blocks {
				wantState(t, s, "failed", "name_conflict")
				wantAccepted(t, c, host, test.holder)
			} else {
				wantState(t, s, "current", "")
				wantAccepted(t, c, host, test.claimant)
			}
		})
	}
}

func TestUnverifiedTenantCausesNoRequest(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		systemRoots []*pki.Cert
		option      string
		wantAsked   bool
	}{
		"unverified":               {nil, "", false},
		"outside the glob's trust": {[]*pki.Cert{Root}, block("trust", published(t, trust(pki.NewCA("the fleet's CA")))), false},
		"verified by the system":   {[]*pki.Cert{Root}, "", true},
		"verified by trust":        {nil, block("trust", published(t, trust(Root))), true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tenants, asked := responder(t)
			control, _ := responder(t)
			v, _ := issued(t)
			dir := t.TempDir()
			Issuer.Leaf(pki.Names("early.test"), tenants("/good")).Secret().Publish(dir + "/early")
			c := withSystemRoots(t, test.systemRoots...).Start(app(v.dir) + site("https://", mount(dir+"/*", test.option)))
			c.WantServed(upload(c, dir+"/late", Issuer.Leaf(pki.Names("late.test"), tenants("/good"))))
			if test.wantAsked {
				Eventually(t, "the responder is asked about both tenants", func() bool { return asked.Load() >= 2 })
				return
			}
			for range 3 { // each staple is a request that began after the tenants' would have
				cert := v.rotate(control("/good"))
				Eventually(t, "the site's staple comes", func() bool { return stapled(c, cert) })
			}
			if n := asked.Load(); n > 0 {
				t.Errorf("the tenants' responder got %d requests", n)
			}
		})
	}
}

func TestGlobThatLosesItsVolumeKeepsItsMounts(t *testing.T) {
	t.Parallel()
	base, other := t.TempDir()+"/tenants", t.TempDir()
	cert := tenant(base, 0)
	tenant(other, 1)
	tenant(other, 2)
	c := publicCaddy(t).Start(site("https://", mount(base+"/*", "remove_after 50ms"), mount(other+"/*", "remove_after 50ms")))
	must(t, os.Rename(base, base+".lost"))
	must(t, os.Mkdir(base, 0o755))
	c.Recheck()
	outwaitRemoval(t, c, other+"/"+tenantName(1))
	c.WantServed(cert)
	wantExit(t, c, false, "status")

	cert = tenant(base, 0)
	c.Recheck()
	c.AwaitServed(cert)
	c.AwaitState(base+"/"+tenantName(0), "current", "")
	wantExit(t, c, true, "status")
}

// outwaitRemoval removes a tenant and waits until it is dropped. By then
// remove_after has passed for any directory that went earlier.
func outwaitRemoval(t *testing.T, c *Caddy, dir string) {
	t.Helper()
	must(t, os.RemoveAll(dir))
	Eventually(t, dir+" is dropped", func() bool { return len(c.Statuses(dir)) == 0 })
	c.Recheck()
}

func TestExactNameThatCameBeforeAWildcardOutlastsARestart(t *testing.T) {
	t.Parallel()
	const host = "www.shop.test"
	dir, exact := t.TempDir(), leafOf(host)
	exact.Secret().Publish(dir + "/b")
	config := site("https://", mount(dir+"/*", "exclusive_names"))
	c := publicCaddy(t).Start(config)
	wildcard := upload(c, dir+"/a", leafOf("*.shop.test"))
	Eventually(t, "the holder is stored", func() bool {
		return len(pki.Must(filepath.Glob(c.Data+"/caddy/certmount/v1/holders/*.pem"))) > 0
	})
	c.Kill()
	wantAccepted(t, c.Start(config), host, exact)
	wantAccepted(t, c, "other.shop.test", wildcard)
}

func TestTenantMayNameAReservedHost(t *testing.T) {
	t.Parallel()
	v, good := issued(t, pki.Names(pki.Name, "shop.test"))
	dir, own := t.TempDir(), fromOwnCA("shop.test")
	own.Secret().Publish(dir + "/tenant")
	config := app(v.dir) + site("https://", mount(dir+"/*"))
	c := publicCaddy(t).Start(config)
	awaitStoredChain(c, good)
	c.Kill()
	v.put(junk)
	wantAccepted(t, c.Start(config), "shop.test", own)
}

func TestTenantGivesWayOnlyToAKeyThatItsSiteCanUse(t *testing.T) {
	t.Parallel()
	dir, tenants, private := t.TempDir(), t.TempDir(), pki.NewCA("private")
	Issuer.Leaf(pki.Names("own.test", "shop.test")).Secret().Publish(dir)
	cert := private.Leaf(pki.Names("shop.test"), pki.Key(pki.Must(rsa.GenerateKey(rand.Reader, 2048))))
	cert.Secret().Publish(tenants + "/shop")
	onlyRSA := "tls {\nprotocols tls1.2 tls1.2\nciphers TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256\n}"
	c := publicCaddy(t).Start(site("own.test", mount(dir)) + site("", mount(tenants+"/*"), onlyRSA))
	if got, want := serialShown(c.Addr, "shop.test"), cert.SerialNumber.Text(16); got != want {
		t.Errorf("a client gets serial %s, want the tenant's %s", got, want)
	}
}

func TestTenantWithAKeyThatItsSiteCannotUseGivesWayToAWildcard(t *testing.T) {
	t.Parallel()
	wildcard, tenants := rsaLeafFor("*.shop.test"), t.TempDir()
	onlyRSA := "tls {\nprotocols tls1.2 tls1.2\nciphers TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256\n}"
	c := publicCaddy(t).Start(site("own.shop.test", mount(published(t, wildcard.Secret()))) + site("", mount(tenants+"/*"), onlyRSA))
	upload(c, tenants+"/a", leafFor("a.shop.test"))
	if got, want := serialShown(c.Addr, "a.shop.test"), serialOf(wildcard); got != want {
		t.Errorf("a client gets serial %s, want the wildcard's %s", got, want)
	}
}

func TestTenantGivesWayToNoPairThatDoesNotWork(t *testing.T) {
	t.Parallel()
	dir, tenants := t.TempDir(), t.TempDir()
	Issuer.Leaf(pki.Names("own.test", "shop.test")).Secret().With("ca.crt", pki.Bundle(pki.NewCA("other"))).Publish(dir)
	cert := pki.NewCA("private").Leaf(pki.Names("shop.test"))
	cert.Secret().Publish(tenants + "/shop")
	c := publicCaddy(t).Start(site("own.test", mount(dir, "trust "+dir)) + site("", mount(tenants+"/*")))
	if got, want := serialShown(c.Addr, "shop.test"), cert.SerialNumber.Text(16); got != want {
		t.Errorf("a client gets serial %s, want the tenant's %s", got, want)
	}
}
