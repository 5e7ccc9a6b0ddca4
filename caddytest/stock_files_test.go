package caddytest

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// opensslForms returns chains and keys as openssl writes them, and blocks that neither needs.
func opensslForms(t *testing.T) (chains, keys, extras pki.Files) {
	cert, other, work := Issuer.Leaf(), leafOf("other.test"), t.TempDir()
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
		"a heading":              []byte("----- intermediate -----\n"),
		"an SSH key":             pki.PEM("OPENSSH PRIVATE KEY", []byte("openssh-key-v1")),
		"four more keys":         pki.Join(other.KeyPEM(), Root.KeyPEM(), Issuer.KeyPEM(), Issuer.Leaf().KeyPEM()),
		"a comment":              []byte("# renewed by the ops team\n"),
		"a ruled line":           []byte("----------\n"),
		"s_client's text":        []byte("---\nCertificate chain\n 0 s:CN = app.test\n---\n"),
	}
	chains["plain"], keys["plain"] = cert.ChainPEM(), cert.KeyPEM()
	return chains, keys, extras
}

func TestWhatStockTLSServesIsServed(t *testing.T) {
	t.Parallel()
	chains, keys, extras := opensslForms(t)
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

	// One Caddy has the two files, and one the single file. Stock's turn only excuses a failure.
	dir, stock := published(t, pki.Files{"1": pki.Join(chain, key), "2": key}), Start(t, "")
	config := func(directive string, files int) string {
		return site(pki.Name, fmt.Sprintf("%s %s/1 %[2]s/%d", directive, dir, files))
	}
	ours := map[int]*Caddy{1: Start(t, config("tls_mount", 1)), 2: Start(t, config("tls_mount", 2))}
	for name, files := range rows {
		t.Run(name, func(t *testing.T) {
			pki.Files{"1": files[0], "2": files[len(files)-1]}.Publish(dir)
			s := ours[len(files)].Recheck()[0]
			err := verifiedByAnyClient(ours[len(files)])
			if err == nil && s.State == "current" && s.Reason == "" {
				return
			}
			if !strings.Contains(name, " with ") && (stock.TryLoad(config("tls", len(files))) != nil || verifiedByAnyClient(stock) != nil) {
				return
			}
			t.Errorf("tls serves it, and tls_mount is %s (%s), with a client's error %v", s.State, s.Error, err)
		})
	}
}

// verifiedByAnyClient turns to openssl, since Go refuses a chain with a negative serial number.
func verifiedByAnyClient(c *Caddy) error {
	if _, err := Handshake(c.Addr, TLS(pki.Name, nil)); err == nil {
		return nil
	}
	trust(Root).Write(c.Dir)
	return exec.Command("openssl", "s_client", "-connect", c.Addr, "-servername", pki.Name,
		"-verify_hostname", pki.Name, "-CAfile", c.Dir+"/ca.crt", "-verify_return_error").Run()
}
