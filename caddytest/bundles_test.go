package caddytest

import (
	"os"
	"path/filepath"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestLastFileOfABundleGlob(t *testing.T) {
	t.Parallel()
	remove := func(dir string) { pki.Check(os.Remove(filepath.Join(dir, "a.pem"))) }
	unmount := func(dir string) { pki.Check(os.Rename(dir, dir+".gone")) }
	for name, row := range map[string]struct {
		bundle  string
		kubelet bool
		change  func(dir string)
		trusted bool
	}{
		"removed":                    {bundle: "*.pem", change: remove},
		"removed by kubelet":         {bundle: "*.pem", kubelet: true, change: pki.Files{}.Publish},
		"emptied":                    {bundle: "*.pem", change: pki.Files{"a.pem": nil}.Write, trusted: true},
		"its directory vanishes":     {bundle: "*.pem", change: unmount, trusted: true},
		"its volume is lost":         {bundle: "*.pem", change: func(dir string) { unmount(dir); pki.Files{}.Write(dir) }, trusted: true},
		"kubelet's volume is lost":   {bundle: "*.pem", kubelet: true, change: func(dir string) { unmount(dir); pki.Files{}.Write(dir) }, trusted: true},
		"a single bundle is removed": {bundle: "a.pem", change: remove, trusted: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, files := filepath.Join(t.TempDir(), "partners"), pki.Files{"a.pem": pki.Bundle(Root)}
			deliver := map[bool]func(string){false: files.Write, true: files.Publish}[row.kubelet]
			deliver(dir)
			c := verifying(t, dir, "bundle "+row.bundle)
			row.change(dir)
			if s := c.trustStatus(t); s.State == "current" {
				t.Error("the mount has no fault")
			}
			if row.trusted {
				c.wantAdmitted(t, Root.Leaf())
			} else {
				c.wantTurnedAway(t, Root.Leaf())
			}
			deliver(dir)
			c.wantTrust(t, "current", "", 0)
			c.wantAdmitted(t, Root.Leaf())
		})
	}
}

func TestSPIFFEBundleVouchesOnlyForItsDomain(t *testing.T) {
	t.Parallel()
	prod, partner := pki.NewCA("prod"), pki.NewCA("partner")
	id := func(ca *pki.Cert, domain string) *pki.Cert {
		return ca.Leaf(pki.Names("127.0.0.1", "spiffe://"+domain+"/api"))
	}
	files := pki.Files{"prod.test.spiffe-trust-bundle.pem": pki.Bundle(prod), "partner.test.spiffe-trust-bundle.x509.pem": pki.Bundle(partner)}
	for role, newSide := range bothSides {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			s := newSide(t, files)
			s.uses = s.uses[:1] // a WebSocket always has a new connection
			s.Start(s.config("bundle *.pem"))
			for name, cert := range map[string]*pki.Cert{
				"another domain": id(partner, "prod.test"), "a subdomain": id(prod, "a.prod.test"), "no SPIFFE ID": backendCert(prod),
				"two IDs": partner.Leaf(pki.Names("127.0.0.1", "spiffe://partner.test/api", "spiffe://prod.test/api")),
			} {
				t.Run(name, func(t *testing.T) {
					_, err := s.tryOpenAll(0, cert)
					wantError(t, err)
				})
			}
			ending, staying := s.openAll(t, 0, id(partner, "partner.test")), s.openAll(t, 1, id(prod, "prod.test"))
			s.cas.put(files.With("partner.test.spiffe-trust-bundle.x509.pem", nil))
			ending.wantEnded(t, "emptied")
			staying.wantAlive(t, "another domain")
		})
	}
}

func TestFIPSModeRefusesWhatStockDoes(t *testing.T) {
	t.Parallel()
	weak := pki.NewCA("weak", rsaKeyOf(1024))
	v, _ := issued(t, pki.Names("ours.test", "stock.test"))
	cas, c := newVolume(t, trust(Root, weak)), New(t)
	c.Env = append(c.Env, "GODEBUG=fips140=on")
	c.Start(site("ours.test", mount(v.dir), onlyVerifier(cas.dir)) + site("stock.test", mount(v.dir), clientAuth("trust_pool file "+cas.dir+"/ca.crt")))
	for name, row := range map[string]struct {
		cert *pki.Cert
		ok   bool
	}{
		"P-256": {Issuer.Leaf(), true}, "RSA-2048": {Root.Leaf(rsaKeyOf(2048)), true}, "an RSA-1024 root": {weak.Leaf(), false},
		"an RSA-1024 intermediate": {Root.Intermediate("weak", rsaKeyOf(1024)).Leaf(), false}, "an RSA-1024 leaf": {Root.Leaf(rsaKeyOf(1024)), false},
	} {
		t.Run(name, func(t *testing.T) {
			for _, host := range []string{"ours.test", "stock.test"} {
				if err := Request(c.Addr, TLS(host, row.cert)); (err == nil) != row.ok {
					t.Errorf("%s: got %v, want admitted %t", host, err, row.ok)
				}
			}
		})
	}
}

func TestOtherVerifiersGetTheVerifiedChains(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	banned := pki.NewCA("banned")
	ours, other := block("verifier mount", newVolume(t, trust(Root, banned)).dir), "verifier not_under banned"
	for name, verifiers := range map[string][]string{"later": {ours, other}, "earlier": {other, ours}} {
		t.Run(name, func(t *testing.T) {
			c := Start(t, site(pki.Name, mount(v.dir), clientAuth(verifiers...)))
			c.wantAdmitted(t, Issuer.Leaf())
			c.wantTurnedAway(t, banned.Intermediate("issuer").Leaf())
		})
	}
}
