package caddytest

import (
	"fmt"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// opensslForms returns chains and keys as openssl writes them, and blocks that neither needs.
func opensslForms(t *testing.T, host string) (chains, keys, extras pki.Files) {
	cert, other, work := leafOf(host), leafOf("other.test"), t.TempDir()
	pki.Files{
		"leaf": pki.Bundle(cert), "ca": pki.Bundle(Issuer), "key": cert.KeyPEM(), "root.key": Root.KeyPEM(), "other.key": other.KeyPEM(),
	}.Write(work)
	run := func(command string) []byte {
		openssl(t, work, command+" -out out")
		return []byte(read(work + "/out"))
	}
	pki.Files{"store": run("pkcs12 -export -in leaf -inkey key -certfile ca -passout pass:")}.Write(work)
	bags := run("pkcs12 -in store -nodes -passin pass:")
	chains = pki.Files{
		"x509 -text": pki.Join(run("x509 -in leaf -text"), run("x509 -in ca -text")), "pkcs12 -nodes": bags,
		"x509 -subject -fingerprint": pki.Join(run("x509 -in leaf -subject -fingerprint"), run("x509 -in ca -pubkey")),
	}
	keys = pki.Files{"ec": run("ec -in key"), "pkey -text": run("pkey -in key -text"), "pkcs12 -nodes": bags}
	extras = pki.Files{
		"EC parameters":          run("ecparam -name prime256v1"),
		"DH parameters":          run("genpkey -genparam -algorithm DH -pkeyopt group:ffdhe2048"),
		"X9.42 parameters":       run("genpkey -genparam -algorithm DHX -pkeyopt dh_rfc5114:2"),
		"a request":              run("req -new -key key -subj /CN=x -text"),
		"a public key":           run("pkey -in key -pubout"),
		"a trusted certificate":  run("x509 -in ca -addtrust serverAuth"),
		"PKCS#7":                 run("crl2pkcs7 -nocrl -certfile ca"),
		"an encrypted key":       run("pkcs8 -topk8 -in other.key -passout pass:secret"),
		"an older encrypted key": run("ec -in other.key -aes128 -passout pass:secret"),
		"an Ed448 key":           run("genpkey -algorithm ed448"),
		"a negative serial":      run("req -x509 -key root.key -subj /CN=old -set_serial -5"),
		"another key":            other.KeyPEM(),
		"another pair":           pki.Join(other.ChainPEM(), other.KeyPEM()),
		"its own key":            cert.KeyPEM(),
		"its own chain":          cert.ChainPEM(),
		"the root":               pki.Bundle(Root),
		"a revocation list":      Root.CRL(1),
		"an unknown block":       pki.PEM("OCSP RESPONSE", []byte("anything")),
		"a comment":              []byte("# renewed by the ops team\n"),
		"a ruled line":           []byte("----------\n"),
		"s_client's text":        []byte("---\nCertificate chain\n 0 s:CN = app.test\n---\n"),
	}
	chains["plain"], keys["plain"] = cert.ChainPEM(), cert.KeyPEM()
	return chains, keys, extras
}

func TestWhatStockTLSServesIsServed(t *testing.T) {
	chains, keys, extras := opensslForms(t, pki.Name)
	rows := make(map[string][][]byte) // a chain and a key, or one file for both
	for chainForm, chain := range chains {
		for keyForm, key := range keys {
			rows[chainForm+" with "+keyForm] = [][]byte{chain, key}
		}
	}
	chain, key := chains["plain"], keys["plain"]
	leaf, issuer := chain[:len(chain)-len(pki.Bundle(Issuer))], pki.Bundle(Issuer)
	for name, extra := range extras {
		rows[name+" before the chain"] = [][]byte{pki.Join(extra, chain), key}
		rows[name+" within the chain"] = [][]byte{pki.Join(leaf, extra, issuer), key}
		rows[name+" after the chain"] = [][]byte{pki.Join(chain, extra), key}
		rows[name+" before the key"] = [][]byte{chain, pki.Join(extra, key)}
		rows[name+" after the key"] = [][]byte{chain, pki.Join(key, extra)}
		rows[name+" after both in one file"] = [][]byte{pki.Join(chain, key, extra)}
	}

	// Go's client refuses any chain with a negative serial number unless it is told not to.
	t.Setenv("GODEBUG", "x509negativeserial=1")
	c := Start(t, "")
	for name, files := range rows {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			pki.Files{"0": files[0], "1": files[len(files)-1]}.Write(dir)
			serve := func(directive string) error {
				if err := c.TryLoad(site(pki.Name, fmt.Sprintf("%s %q %q", directive, dir+"/0", fmt.Sprint(dir, "/", len(files)-1)))); err != nil {
					return err
				}
				_, err := Handshake(c.Addr, TLS(pki.Name, nil))
				return err
			}
			// Stock Caddy's turn is needed only to excuse a failure.
			if err := serve("tls_mount"); err != nil && (serve("tls") == nil || strings.Contains(name, "plain")) {
				t.Errorf("tls serves it, and tls_mount gives: %v", err)
			}
		})
	}
}
