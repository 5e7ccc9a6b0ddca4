package caddytest

import (
	"bytes"
	"math/big"
	"os"
	"path/filepath"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func serialNumber(n int64) pki.Option { return func(c *pki.Cert) { c.SerialNumber = big.NewInt(n) } }

// certify gives a CA's name and key another certificate.
func certify(issuer, ca *pki.Cert) *pki.Cert {
	return issuer.Intermediate(ca.Subject.CommonName, pki.Key(ca.Key))
}

// sentAlone is a client that sends no intermediate.
func sentAlone(cert *pki.Cert) *pki.Cert {
	return &pki.Cert{Certificate: cert.Certificate, Key: cert.Key}
}

func TestWhomTheListsRefuse(t *testing.T) {
	t.Parallel()
	type certs = []*pki.Cert
	root := pki.NewCA("root")
	revoked, good := root.Leaf(), root.Leaf()
	list := root.List(1, pki.Revoking(revoked))

	mid := root.Intermediate("mid")
	issuing, twin := mid.Intermediate("issuing"), certify(root, mid)
	ofMid := mid.Leaf(serialNumber(0x7b7b7b))
	flipped := pki.PEM("X509 CRL", bytes.Replace(derOf(mid.List(2, pki.Revoking(ofMid))), []byte("\x02\x03\x7b\x7b\x7b"), []byte("\x02\x03\x7b\x7b\x7a"), 1))

	newRoot := pki.NewCA("new root")
	crossed := certify(newRoot, root)
	viaCross := func(cert *pki.Cert) *pki.Cert {
		return &pki.Cert{Certificate: cert.Certificate, Key: cert.Key, Parent: crossed}
	}
	easy, namesake := pki.NewCA("Easy-RSA CA"), pki.NewCA("Easy-RSA CA")
	second := easy.Leaf(serialNumber(2))

	for name, row := range map[string]struct {
		history           []pki.Files
		option            string
		admitted, refused certs
		reason            string // of the fault, if there is one
	}{
		"crl.pem":           {history: []pki.Files{trust(root).With("crl.pem", list).With("index.txt", []byte("R"))}, admitted: certs{good}, refused: certs{revoked}},
		"any name with crl": {history: []pki.Files{trust(root).With("root.crl", derOf(list))}, admitted: certs{good}, refused: certs{revoked}},
		"inside the bundle": {history: []pki.Files{{"ca.crt": pki.Join(pki.Bundle(root), list)}}, admitted: certs{good}, refused: certs{revoked}},
		"a cross-signed root leaves with its list": {
			history:  []pki.Files{trust(root, newRoot).With("ca.crl", list), trust(newRoot)},
			admitted: certs{viaCross(good)}, refused: certs{viaCross(revoked), good},
		},
		"a flipped bit and no sound list": {
			history:  []pki.Files{trust(root).With("ca.crl", flipped)},
			admitted: certs{good}, refused: certs{ofMid, mid.Leaf()}, reason: "malformed",
		},
		"a flipped bit after a sound list": {
			history:  []pki.Files{trust(root).With("ca.crl", mid.List(1, pki.Revoking(ofMid))), trust(root).With("ca.crl", flipped)},
			admitted: certs{mid.Leaf()}, refused: certs{ofMid}, reason: "malformed",
		},
		"namesake roots with a list each": {
			history:  []pki.Files{trust(easy, namesake).With("ca.crl", pki.Join(easy.List(1, pki.Revoking(second)), namesake.List(1)))},
			admitted: certs{namesake.Leaf(serialNumber(2))}, refused: certs{second},
		},
		"the first certificate of a CA is superseded": {
			history: []pki.Files{trust(root, mid, twin, issuing).With("ca.crl", root.CRL(1, mid))}, admitted: certs{sentAlone(issuing.Leaf())},
		},
		"the second certificate of a CA is superseded": {
			history: []pki.Files{trust(root, mid, twin, issuing).With("ca.crl", root.CRL(1, twin))}, admitted: certs{sentAlone(issuing.Leaf())},
		},
		"both certificates of a CA are revoked": {
			history: []pki.Files{trust(root, mid, twin, issuing).With("ca.crl", root.CRL(1, mid, twin))}, refused: certs{sentAlone(issuing.Leaf())},
		},
		"a presented CA between two bundled ones is revoked": {
			history: []pki.Files{trust(root, issuing).With("ca.crl", root.CRL(1, mid))}, admitted: certs{good}, refused: certs{issuing.Leaf()},
		},
		"require_crl and a bundled CA with no list": {
			history: []pki.Files{trust(root, easy).With("ca.crl", list)}, option: "require_crl",
			admitted: certs{good}, refused: certs{second}, reason: "missing",
		},
		"require_crl and a presented CA with no list": {
			history: []pki.Files{trust(root).With("ca.crl", list)}, option: "require_crl",
			admitted: certs{good}, refused: certs{ofMid}, reason: "missing",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cas := newVolume(t, row.history[0])
			c := verifying(t, cas.dir, row.option)
			for _, files := range row.history[1:] {
				cas.put(files)
				c.Recheck()
			}
			c.wantTurnedAway(t, row.refused...)
			c.wantAdmitted(t, row.admitted...)
			if s := c.trustStatus(t); s.Reason != row.reason {
				t.Errorf("the mount is %s %s, want the reason %q: %s", s.State, s.Reason, row.reason, s.Error)
			}
		})
	}
}

func TestDanglingListIsAFault(t *testing.T) {
	t.Parallel()
	for name, starts := range map[string]bool{"ca.crl": false, "crl.pem": true, "other.crl": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, _ := issued(t)
			dir, c := t.TempDir(), New(t)
			trust(Root).Write(dir)
			must(t, os.Symlink("nowhere", filepath.Join(dir, name)))
			err := c.TryStart(site(pki.Name, mount(v.dir), onlyVerifier(dir)))
			if !starts {
				wantError(t, err, name)
				return
			}
			must(t, err)
			wantText(t, c.trustStatus(t).Error, name)
		})
	}
}

func TestRevocationOutlivesARestart(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	for reason, files := range map[string]pki.Files{
		"older_crl": trust(Root).With("ca.crl", Root.List(4)), "missing": trust(Root), "malformed": trust(Root).With("ca.crl", []byte("junk")),
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, _ := issued(t)
			cas := newVolume(t, trust(Root).With("ca.crl", Root.List(5, pki.Revoking(revoked))))
			config := site(pki.Name, mount(v.dir), onlyVerifier(cas.dir))
			c := Start(t, config)
			Eventually(t, "the list is stored", func() bool {
				return len(pki.Must(filepath.Glob(filepath.Join(c.Data, "caddy/certmount/v1/crls/*.pem")))) > 0
			})
			c.Stop()
			cas.put(files)
			c.Start(config)
			c.wantTurnedAway(t, revoked)
			c.wantAdmitted(t, Root.Leaf())
			c.wantTrust(t, "stale", reason, 1)
		})
	}
}
