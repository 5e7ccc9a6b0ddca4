package caddytest

import (
	"crypto/x509"
	"fmt"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// wantResponsive goes through all that one tenant must not stop for the others.
func wantResponsive(t *testing.T, c *Caddy, config, dir string) {
	t.Helper()
	c.AwaitServed(tenant(dir, 0))
	if s := c.Statuses(dir + "/" + tenantName(0)); len(s) != 1 || s[0].State != "current" {
		t.Errorf("the healthy tenant's status is %+v", s)
	}
	if out, ok := c.Run("certmount", "status", "--probe"); !ok {
		t.Errorf("the probe fails: %.500s", out)
	}
	c.Load(config)
	c.AwaitServed(tenant(dir, 0), tenant(dir, 1_000_000))
}

// Work that is quadratic in the names would take longer than any wait here.
func TestTenantWithManyNames(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	deliver := func(domain string) *pki.Cert {
		names := make([]string, 30_000)
		for i := range names {
			names[i] = fmt.Sprintf("%d.%s.test", i, domain)
		}
		cert := Issuer.Leaf(pki.Names(names...))
		cert.Secret().Publish(dir + "/huge")
		return cert
	}
	deliver("a")
	config := site("", mount(dir+"/*", "exclusive_names"))
	c := Start(t, config)
	next := deliver("b")
	c.Await(dir+"/huge", "has the new names", func(s Status) bool { return s.Served.Serial == next.SerialNumber.Text(16) })
	wantResponsive(t, c, config, dir)
}

// It is not parallel, since key derivation would starve the other tests.
func TestSlowKeystoresDelayNoOtherTenant(t *testing.T) {
	const slow, password = 8, "secret"
	dir := t.TempDir()
	deliver := func(i int) *pki.Cert {
		cert := Issuer.Leaf(pki.Names(tenantName(i)))
		cert.Secret().With("password", []byte(password)).Publish(dir + "/" + tenantName(i))
		return cert
	}
	for i := range slow + 1 {
		deliver(i)
	}
	c := Start(t, site("", mount(dir+"/*", eventsOnly, "password_file password")))

	iterations := 1_600_000 // for each of the MAC, the certificates and the key: near the limit
	if race {
		iterations /= 8 // the detector makes up for the rest
	}
	cert := Issuer.Leaf(pki.Names("slow.test"))
	store := pki.Must(pkcs12.Modern2023.WithIterations(iterations).Encode(cert.Key, cert.Certificate, []*x509.Certificate{Issuer.Certificate}, password))
	for i := range slow {
		pki.Files{"keystore.p12": store, "password": []byte(password)}.Publish(dir + "/" + tenantName(i+1))
	}
	c.AwaitServed(deliver(0))
	if c.Serves(cert) {
		t.Error("the healthy tenant was served only after a keystore had been opened")
	}
	Eventually(t, "a keystore is opened", func() bool { return c.Serves(cert) })
}
