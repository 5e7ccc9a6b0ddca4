package caddytest

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const forbiddenByFIPS = "FIPS 140-only mode forbids"

func startFIPSOnly(t *testing.T, config string) *Caddy {
	t.Helper()
	c := New(t)
	c.Env = append(c.Env, "GODEBUG=fips140=only")
	return c.Start(config)
}

func signedWithSHA1(c *pki.Cert) { c.SignatureAlgorithm = x509.ECDSAWithSHA1 }

func rsaKeyOf(bits int) pki.Option { return pki.Key(pki.Must(rsa.GenerateKey(rand.Reader, bits))) }

// In each row, openssl may rewrite the pair. It is then served with its
// issuers, or else status names the mode, and a command that it offers works.
func TestFIPSOnlyPairs(t *testing.T) {
	t.Parallel()
	const (
		encrypt = "pkcs8 -topk8 -provider legacy -provider default -in key -passout pass:secret -out tls.key "
		export  = "pkcs12 -export -inkey key -in chain -passout pass:secret -out tls.key "
	)
	rsaIssuer := Root.Intermediate("RSA", rsaKeyOf(2048))
	for name, row := range map[string]struct {
		cert      *pki.Cert
		openssl   string
		sideFile  bool
		forbidden bool
	}{
		"SHA-1 leaf":               {cert: Issuer.Leaf(signedWithSHA1)},
		"SHA-1 intermediate":       {cert: Issuer.Intermediate("old", signedWithSHA1).Leaf()},
		"SHA-1 and a side file":    {cert: Issuer.Leaf(signedWithSHA1), sideFile: true},
		"SHA-1 in PKCS#7":          {cert: Issuer.Leaf(signedWithSHA1), openssl: "crl2pkcs7 -nocrl -certfile chain -out tls.crt"},
		"MD5 leaf":                 {cert: rsaIssuer.Leaf(), openssl: "req -x509 -key key -subj /CN=app -addext subjectAltName=DNS:app.test -CA ca -CAkey cakey -md5 -out leaf"},
		"issuer with a short key":  {cert: Root.Intermediate("short", rsaKeyOf(1024)).Leaf()},
		"RSA 2048":                 {cert: Issuer.Leaf(rsaKeyOf(2048))},
		"RSA 1024":                 {cert: Issuer.Leaf(rsaKeyOf(1024)), forbidden: true},
		"X25519":                   {cert: Issuer.Leaf(), openssl: "genpkey -algorithm x25519 -out tls.key", forbidden: true},
		"DEK-Info, which uses MD5": {cert: Issuer.Leaf(), openssl: "ec -in key -aes256 -passout pass:secret -out tls.key", forbidden: true},
		"DES":                      {cert: Issuer.Leaf(), openssl: encrypt + "-v2 des", forbidden: true},
		"triple DES":               {cert: Issuer.Leaf(), openssl: encrypt + "-v2 des3", forbidden: true},
		"PBKDF2 with SHA-1":        {cert: Issuer.Leaf(), openssl: encrypt + "-v2 aes256 -v2prf hmacWithSHA1", forbidden: true},
		"legacy PKCS#12":           {cert: Issuer.Leaf(), openssl: export + "-legacy", forbidden: true},
		"PKCS#12 with a SHA-1 MAC": {cert: Issuer.Leaf(), openssl: export + "-macalg sha1", forbidden: true},
	} {
		t.Run(name, func(t *testing.T) {
			v := newVolume(t, Issuer.Leaf().Secret().With("password", nil))
			c := startFIPSOnly(t, app(v.dir, "password_file password"))
			work, cert := t.TempDir(), row.cert
			file := func(name string) []byte { return pki.Must(os.ReadFile(filepath.Join(work, name))) }
			cert.Secret().Write(work)
			pki.Files{"chain": cert.ChainPEM(), "key": cert.KeyPEM(), "ca": pki.Bundle(cert.Parent), "cakey": cert.Parent.KeyPEM()}.Write(work)
			if row.openssl != "" {
				openssl(t, work, row.openssl)
			}
			files := pki.Files{"tls.crt": file("tls.crt"), "tls.key": file("tls.key"), "password": []byte("secret")}
			if strings.HasSuffix(row.openssl, "-out leaf") {
				files["tls.crt"] = pki.Join(file("leaf"), file("ca"))
			}
			if row.sideFile {
				files["tls.crt"], files["chain.pem"] = pki.Bundle(cert), file("ca")
			}
			v.put(files)
			status := c.Recheck()[0]

			if row.forbidden {
				wantText(t, status.Error, forbiddenByFIPS)
				_, command, offered := strings.Cut(status.Error, "`openssl ")
				if !offered {
					return
				}
				command, _, _ = strings.Cut(command, "`")
				pki.Files{"OLD": files["tls.key"]}.Write(work)
				openssl(t, work, command+" -passin pass:secret")
				v.put(files.With("tls.key", file("NEW")))
				status = c.Recheck()[0]
			}
			state, err := Handshake(c.Addr, Unverified(pki.Name))
			must(t, err)
			if got := state.PeerCertificates; string(got[0].RawSubjectPublicKeyInfo) != string(cert.RawSubjectPublicKeyInfo) {
				t.Errorf("the pair is not served: %s", status.Error)
			} else if len(got) != len(cert.Chain()) {
				t.Errorf("got a chain of %d, want %d", len(got), len(cert.Chain()))
			}
		})
	}
}

func TestFIPSOnlyTrust(t *testing.T) {
	t.Parallel()
	var (
		ca      = pki.NewCA("clients", signedWithSHA1)
		old     = ca.Intermediate("old", signedWithSHA1)
		short   = pki.NewCA("short", rsaKeyOf(1024))
		revoked = ca.Leaf()
		crl     = ca.List(1, pki.Revoking(revoked))
		sha1CRL = ca.List(2, func(list *x509.RevocationList, _ *x509.Certificate) { list.SignatureAlgorithm = x509.ECDSAWithSHA1 })
	)
	for name, row := range map[string]struct {
		bundle, crls      []byte
		admitted, refused *pki.Cert
		forbidden         bool
	}{
		"SHA-1 client":               {bundle: pki.Bundle(ca), crls: crl, refused: ca.Leaf(signedWithSHA1)},
		"SHA-1 in a client's chain":  {bundle: pki.Bundle(ca), crls: crl, refused: old.Leaf()},
		"SHA-1 in the bundle":        {bundle: pki.Bundle(ca, old), crls: pki.Join(crl, old.List(1)), admitted: old.Leaf()},
		"CRL of a CA with short key": {bundle: pki.Bundle(ca, short), crls: pki.Join(crl, short.List(1)), refused: short.Leaf()},
		"SHA-1 CRL":                  {bundle: pki.Bundle(ca), crls: sha1CRL, forbidden: true},
	} {
		t.Run(name, func(t *testing.T) {
			v, _ := issued(t)
			cas := newVolume(t, pki.Files{"ca.crt": pki.Bundle(ca), "ca.crl": crl})
			c := startFIPSOnly(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir))))
			cas.put(pki.Files{"ca.crt": row.bundle, "ca.crl": row.crls})
			c.Recheck()
			c.wantAdmitted(t, ca.Leaf())
			c.wantTurnedAway(t, revoked)
			if row.admitted != nil {
				c.wantAdmitted(t, row.admitted)
			}
			if row.refused != nil {
				c.wantTurnedAway(t, row.refused)
			}
			if status := c.Statuses(cas.dir)[0]; row.forbidden {
				wantText(t, status.Error, forbiddenByFIPS)
			} else if status.Error != "" {
				t.Errorf("sound files have a fault: %s", status.Error)
			}
		})
	}
}
