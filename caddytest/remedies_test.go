package caddytest

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// The remedies that are commands are run by the tests of certfile.
func TestRemedyWorksOnTheFilesThatCausedIt(t *testing.T) {
	t.Parallel()
	cert, rsa, other := Issuer.Leaf(), Issuer.Leaf(rsaKeyOf(2048)), leafOf("other.test")
	good, synology, crowd := cert.Secret(), make(pki.Files), flatPair(cert)
	for prefix, c := range map[string]*pki.Cert{"ECC-": cert, "RSA-": rsa} {
		maps.Copy(synology, pki.Files{prefix + "cert.pem": pki.Bundle(c), prefix + "fullchain.pem": c.ChainPEM(), prefix + "privkey.pem": c.KeyPEM()})
	}
	for i := range 40 {
		maps.Copy(crowd, flatPair(leafOf(fmt.Sprint("t", i, ".test"))))
	}
	twoPairs := pki.Files{"a.crt": cert.ChainPEM(), "a.key": cert.KeyPEM(), "b.pem": pki.Join(other.ChainPEM(), other.KeyPEM())}
	locked := pki.Files{"site.p12": keystore(cert, "secret"), "right": []byte("secret\n"), "spaced": []byte("secret \n"), "blank": nil}
	otherRoot := pki.NewCA("other root")
	for name, test := range map[string]struct {
		files           pki.Files
		options, remedy string
		// The remedy is files to write, a path within the directory, or options in place of the others.
		write       pki.Files
		path, fixed string
	}{
		"Synology, by a glob":      {files: synology, remedy: "a glob of files", path: "/*-fullchain.pem"},
		"Synology, by leaves":      {files: synology, remedy: "a glob of files", path: "/*-cert.pem"},
		"Synology, by a wide glob": {files: synology, remedy: "a glob of files", path: "/*.pem"},
		"Synology, by options":     {files: synology, remedy: "certificate and key options", fixed: "certificate ECC-cert.pem\nkey ECC-privkey.pem"},
		"two pairs, by a glob":     {files: twoPairs, remedy: "a glob of files", path: "/*.crt"},
		"a crowd, by a glob":       {files: crowd, remedy: "a glob of files", path: "/*.crt"},
		"a crowd, by options":      {files: crowd, remedy: "certificate and key options", fixed: "certificate app.test.crt\nkey app.test.key"},
		"two pairs in a file": {
			files: pki.Files{"site.pem": pki.Join(cert.ChainPEM(), cert.KeyPEM(), twoPairs["b.pem"])}, options: "certificate site.pem\nkey site.pem",
			remedy: "keep one pair", write: pki.Files{"site.pem": pki.Join(cert.ChainPEM(), cert.KeyPEM())},
		},
		"too many certificates": {
			files: good.With("tls.crt", pki.Join(cert.ChainPEM(), manyCAs(40))), remedy: "keep only the leaf and its issuers", write: good,
		},
		"swapped files":       {files: pki.Files{"tls.crt": cert.KeyPEM(), "tls.key": cert.ChainPEM()}, remedy: "which file goes under which name", write: good},
		"another's key":       {files: good.With("tls.key", other.KeyPEM()), remedy: "its key together", write: good},
		"a cut chain":         {files: good.With("tls.crt", cert.ChainPEM()[:700]), remedy: "a whole copy", write: good},
		"an empty key":        {files: good.With("tls.key", nil), remedy: "put the content back", write: good},
		"no key":              {files: pki.Files{"tls.crt": cert.ChainPEM()}, remedy: "wait for the issuer", write: good},
		"UTF-16":              {files: good.With("tls.crt", append(bytes.Join(bytes.Split(cert.ChainPEM(), nil), []byte{0}), 0)), remedy: "as UTF-8", write: good},
		"no password":         {files: locked, remedy: "set password_file", fixed: "password_file right"},
		"an empty password":   {files: locked, options: "password_file blank", remedy: "which is empty", write: pki.Files{"blank": locked["right"]}},
		"a spaced password":   {files: locked, options: "password_file spaced", remedy: "spaces at either end", write: pki.Files{"spaced": locked["right"]}},
		"a missing name":      {files: good, options: "names other.test", remedy: "change the names option", fixed: "names app.test"},
		"an expired leaf":     {files: Issuer.Leaf(pki.Expired).Secret(), remedy: "renew it", write: good},
		"a client's leaf":     {files: Issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)).Secret(), remedy: "usage server auth", write: good},
		"a lost host":         {files: good, options: "hosts other.test", remedy: "allow lost_name", fixed: "hosts other.test\nallow lost_name"},
		"untrusted, by allow": {files: good.With("ca.crt", pki.Bundle(otherRoot)), options: "trust DIR", remedy: "allow untrusted", fixed: "trust DIR\nallow untrusted"},
		"untrusted, by its root": {
			files: good.With("ca.crt", pki.Bundle(otherRoot)), options: "trust DIR", remedy: "add its root", write: trust(otherRoot, Root),
		},
		"no bundle": {
			files: good.With("roots", pki.Bundle(Root)), options: "trust DIR", remedy: "the bundle option", fixed: "trust DIR {\nbundle roots\n}",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, c := t.TempDir(), Start(t, "")
			config := func(path, options string) string {
				return site("", mount(dir+path, strings.ReplaceAll(options, "DIR", dir)))
			}
			test.files.Write(dir)
			if err := c.TryLoad(config("", test.options)); err != nil {
				wantText(t, err.Error(), test.remedy)
			} else {
				wantText(t, decided(c, dir).Error, test.remedy)
			}
			test.write.Write(dir)
			c.Load(config(test.path, cmp.Or(test.fixed, test.options)))
			if !slices.ContainsFunc([]*pki.Cert{cert, rsa}, c.Serves) {
				t.Error("no client connects")
			}
			wantExit(t, c, true, "reload")
		})
	}
}

func manyCAs(n int) (bundle []byte) {
	for i := range n {
		bundle = append(bundle, pki.Bundle(pki.NewCA(fmt.Sprint("CA ", i)))...)
	}
	return bundle
}
