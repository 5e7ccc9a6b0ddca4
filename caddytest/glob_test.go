package caddytest

import (
	"fmt"
	"os"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func tenantName(i int) string { return fmt.Sprintf("t%d.test", i) }

// tenant makes or rotates a volume of its own.
func tenant(base string, i int) *pki.Cert {
	cert := Issuer.Leaf(pki.Names(tenantName(i)))
	cert.Secret().Publish(base + "/" + tenantName(i))
	return cert
}

func refused(c *Caddy, name string) bool {
	_, err := Handshake(c.Addr, Unverified(name))
	return err != nil && strings.Contains(err.Error(), "internal error")
}

func TestThousandTenants(t *testing.T) {
	heavy(t)
	t.Parallel()
	dir, certs := t.TempDir(), make(map[int]*pki.Cert)
	for i := range 1000 {
		if i%20 == 19 {
			junk.Publish(dir + "/" + tenantName(i))
		} else {
			certs[i] = tenant(dir, i)
		}
	}
	c := Start(t, site("", mount(dir+"/*", eventsOnly, "remove_after 50ms")))
	c.Recheck()
	before, turn := c.Usage(), 0
	load := Hammer(t, c.Handshakes(tenantName(0)), func() error {
		turn++
		return c.Handshakes(tenantName(turn * 2 % 1000))()
	})

	for i := range certs {
		certs[i] = tenant(dir, i)
	}
	for i := 1000; i < 1030; i++ {
		c.AwaitServed(tenant(dir, i))
		c.AwaitServed(tenant(dir, i))
		must(t, os.RemoveAll(dir+"/"+tenantName(i)))
	}
	load.Stop()
	for _, cert := range certs {
		c.AwaitServed(cert)
	}
	if !refused(c, "unknown.test") || !refused(c, "") || !refused(c, tenantName(19)) || len(c.Logged("nothing to serve", "malformed")) != 50 {
		t.Fatal("a name with no certificate got one, or not each broken tenant was logged once")
	}

	Eventually(t, "the removed tenants are gone", func() bool { return len(c.Statuses("")) == 1000 })
	c.AwaitUsage(before)
	for series := range c.Metrics() {
		if strings.Contains(series, tenantName(1029)) {
			t.Fatal(series)
		}
	}
	if c.Cached(tenantName(1029)) != 0 || !refused(c, tenantName(1029)) {
		t.Fatal("a removed tenant is still cached")
	}
	c.AwaitServed(tenant(dir, 19))
}

func TestTenantsInOneProjectedVolume(t *testing.T) {
	t.Parallel()
	v := newVolume(t, pki.Files{})
	c := Start(t, site("", mount(v.dir+"/*", eventsOnly, "remove_after 50ms")))
	c.AwaitLog(`"warn"`, "no directory matches")
	project := func(tenants ...int) {
		t.Helper()
		files := pki.Files{}
		var certs []*pki.Cert
		for _, i := range tenants {
			cert := Issuer.Leaf(pki.Names(tenantName(i)))
			files[tenantName(i)+"/tls.crt"], files[tenantName(i)+"/tls.key"] = cert.ChainPEM(), cert.KeyPEM()
			certs = append(certs, cert)
		}
		v.put(files)
		c.AwaitServed(certs...)
		Eventually(t, "the mounts are the tenants", func() bool { return len(c.Statuses("")) == len(tenants) })
	}
	project(0, 1)
	Hammer(t, c.Handshakes(tenantName(0)))
	project(0, 1, 2)
	project(0, 2)
	project(0, 1)
}

func TestCertbotLineages(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	renew := func(i int) *pki.Cert {
		cert := Issuer.Leaf(pki.Names(tenantName(i)))
		certbot(dir+"/live/"+tenantName(i), cert, func() {})
		return cert
	}
	first := renew(0)
	pki.Files{"README": nil}.Write(dir + "/live")
	c := Start(t, site("", mount(dir+"/live/*", eventsOnly)))
	c.WantServed(first)
	c.AwaitServed(renew(1), renew(0))
	c.AwaitServed(renew(1))
}

func TestNoTenantTakesAnothersName(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	tenant(dir, 0)
	owner := tenant(dir, 1)
	c := Start(t, site("", mount(dir+"/*", "exclusive_names")))
	// The thief's pair is served for its first name, which nobody contests.
	thief := Issuer.Leaf(pki.Names(tenantName(0), tenantName(1)))
	thief.Secret().Publish(dir + "/" + tenantName(0))
	wantText(t, c.AwaitState(dir+"/"+tenantName(0), "stale", "name_conflict").Error, dir+"/"+tenantName(1))
	c.WantServed(thief, owner)
	c.AwaitServed(tenant(dir, 1))
	owner = tenant(dir, 1)
	c.Load(site("", mount(dir+"/*", "exclusive_names", "settle 1s")))
	c.WantServed(thief, owner)
}

func TestNameThatArrivesAfterTheConfig(t *testing.T) {
	t.Parallel()
	const late = "late.example.com"
	for host, globals := range map[string]string{"": "", late: "auto_https disable_certs"} {
		dir, c := t.TempDir(), New(t)
		c.Globals = globals
		c.Start(site(host, mount(dir+"/*")))
		cert := Issuer.Leaf(pki.Names(late))
		cert.Secret().Publish(dir + "/late")
		if c.AwaitServed(cert); managesAName(c) {
			t.Errorf("with the host %q, Caddy manages the name", host)
		}
	}
}
