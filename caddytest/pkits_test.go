package caddytest

import (
	"crypto/tls"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var pkits = flag.String("pkits", "", "a folder with NIST PKITS's certs, crls and pkcs12, and a cases.tsv as docs/testing.md describes")

// TestPKITS runs NIST's revocation tests over real handshakes.
func TestPKITS(t *testing.T) {
	if *pkits == "" {
		t.Skip("needs -pkits")
	}
	read := func(folder, names string) (files [][]byte) {
		for name := range strings.SplitSeq(names, ",") {
			files = append(files, pki.Must(os.ReadFile(filepath.Join(*pkits, folder, name))))
		}
		return files
	}
	v, _ := issued(t, pki.Names("default.test", "require.test"))
	c := Start(t, "")
	anchor := read("certs", "TrustAnchorRootCertificate.crt")[0]
	rows := strings.Split(strings.TrimSpace(string(read("", "cases.tsv")[0])), "\n")[1:]
	agreed, wronglyAdmitted := map[string]int{}, map[string]int{}
	for _, row := range rows {
		fields := strings.Split(row, "\t")
		name, leaf, intermediates, lists := fields[0], fields[3], fields[4], fields[5]
		t.Run(name, func(t *testing.T) {
			dir := newVolume(t, pki.Files{"ca.crt": anchor, "ca.crl": pki.Join(read("crls", lists)...)}).dir
			must(t, c.TryLoad(site("default.test", mount(v.dir), clientAuth(block("verifier mount", dir)))+
				site("require.test", mount(v.dir), clientAuth(block("verifier mount", dir, "require_crl")))))

			client := &tls.Certificate{Certificate: read("certs", leaf+","+intermediates)}
			key, _, _, err := pkcs12.DecodeChain(read("pkcs12", strings.TrimSuffix(leaf, ".crt")+".p12")[0], "password")
			if client.PrivateKey = key; err != nil {
				// crypto/x509 cannot parse the leaf. The server must refuse it before it looks at the key.
				t.Log(err)
				client.PrivateKey = Root.Key
			}
			for host, want := range map[string]string{"default.test": fields[1], "require.test": fields[2]} {
				config := TLS(host, nil)
				config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return client, nil }
				err := Request(c.Addr, config)
				if want != "either" && (err == nil) != (want == "accept") {
					t.Errorf("%s is to %s it, and gave %v", host, want, err)
				}
				if valid := strings.Contains(name, " Valid "); valid == (err == nil) {
					agreed[host]++
				} else if !valid {
					wronglyAdmitted[host]++
				}
			}
		})
	}
	t.Logf("of %d verdicts, these are NIST's: %v; admitted for want of a usable list: %v", len(rows), agreed, wronglyAdmitted)
}
