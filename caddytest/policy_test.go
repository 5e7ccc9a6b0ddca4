package caddytest

import (
	"errors"
	"net/http"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func clientAuth(options ...string) string {
	return "tls {\nclient_auth {\n" + strings.Join(options, "\n") + "\n}\n}"
}

// Caddy merges and reorders connection policies, and the first that matches
// decides. No way of writing a site may cost it its client_auth.
func TestMountNeverWeakensClientAuth(t *testing.T) {
	t.Parallel()
	names := pki.Names("app.test", "*.app.test", "open.test", "open2.test")
	v, _ := issued(t, names)
	second, _ := issued(t, names)
	tenants := t.TempDir()
	Issuer.Leaf(names).Secret().Publish(tenants + "/a")
	auth := clientAuth("trust_pool file " + newVolume(t, trust(Root)).dir + "/ca.crt")
	pinned, glob, client := mount(v.dir), mount(tenants+"/*"), Issuer.Leaf()

	c := Start(t, app(v.dir))
	for keys, hosts := range map[string][]string{
		"app.test":                     {"app.test"},
		"*.app.test":                   {"x.app.test"},
		"*.app.test:{$PORT}, app.test": {"app.test", "x.app.test"},
		"":                             {"app.test"},
	} {
		for _, directives := range [][]string{
			{pinned, auth}, {auth, pinned}, {glob, auth}, {auth, glob},
			{pinned, auth, mount(second.dir)}, {pinned, mount(second.dir), auth}, {pinned, glob, auth}, {glob, auth, pinned},
		} {
			for _, c.Globals = range []string{"", "default_sni app.test", "fallback_sni app.test"} {
				config := site("open.test", pinned) + site(keys, directives...) + site("open2.test", pinned)
				c.Load(config)
				for _, host := range hosts {
					if Request(c.Addr, TLS(host, client)) != nil || Request(c.Addr, TLS(host, nil)) == nil {
						t.Errorf("%s refuses a good client, or admits one with no certificate:\n%s", host, c.complete(config))
					}
				}
				must(t, Request(c.Addr, TLS("open.test", nil)))
			}
		}
	}
}

func TestGuardedSiteCannotBeReachedThroughAnOpenOne(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names(pki.Name, "open.test"))
	tenants := t.TempDir()
	tenant(tenants, 0)
	auth := clientAuth(block("verifier mount", newVolume(t, trust(Root)).dir))
	c := Start(t, site(pki.Name, mount(v.dir), auth)+site("open.test", mount(v.dir))+site("", mount(tenants+"/*")))
	for _, front := range []string{"open.test", tenantName(0)} {
		client := NewClient(c.Addr, TLS(front, nil), true)
		must(t, client.Try())
		client.URL = "https://" + pki.Name
		if err := client.Try(); !errors.Is(err, StatusError(http.StatusMisdirectedRequest)) {
			t.Errorf("through %s: %v", front, err)
		}
	}
}

func TestSitesShareAGlobAndItIsAlwaysHTTPS(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	certs := []*pki.Cert{tenant(dir, 0), tenant(dir, 1)}
	c := Start(t, site("", mount(dir+"/*")))
	c.WantServed(certs...)
	c.Load(site(certs[0].DNSNames[0], mount(dir+"/*")) + site(certs[1].DNSNames[0], mount(dir+"/*")))
	c.WantServed(certs...)
	if config := c.get("/config/"); strings.Count(config, dir) != 1 {
		t.Fatal(config)
	}
}

func TestSitesPickTheirOwnPairsFromOneDirectory(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	issue := func(name string) *pki.Cert {
		cert := Issuer.Leaf(pki.Names(name))
		pki.Files{name + ".crt": cert.ChainPEM(), name + ".key": cert.KeyPEM()}.Write(dir)
		return cert
	}
	a := issue("a.test")
	c := Start(t, site("a.test", mount(dir)))
	b, both := issue("b.test"), site("a.test", mount(dir))+site("b.test", mount(dir))
	c.Load(both)
	c.WantServed(a, b)
	b = issue("b.test")
	c.AwaitServed(a, b)
	if statuses := c.Recheck(); len(statuses) != 2 || len(statuses[0].Warnings)+len(statuses[1].Warnings) > 0 {
		t.Errorf("got %+v", statuses)
	}
	c.Kill()
	c.Start(both).WantServed(a, b)
}
