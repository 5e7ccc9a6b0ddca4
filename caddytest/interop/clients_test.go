//go:build interop

package interop

import (
	"crypto/tls"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// guarded starts a site that answers with the subject of the client's certificate.
func guarded(t *testing.T, mode, trust string) *caddytest.Caddy {
	dir := t.TempDir()
	caddytest.Issuer.Leaf().Secret().Write(dir)
	return caddytest.Start(t, fmt.Sprintf(`app.test:{$PORT} {
		tls_mount %s
		tls {
			client_auth {
				mode %s
				verifier mount %s
			}
		}
		respond "hello <{tls_client_subject}>"
	}`, dir, mode, trust))
}

func TestEasyRSA(t *testing.T) {
	easyRSA := need(t, "/usr/share/easy-rsa/easyrsa", "easy-rsa")
	easyRSA.args = []string{"--batch", "--use-algo=ec", "--curve=prime256v1"}
	dir := filepath.Join(easyRSA.dir, "pki")
	easyRSA.run("init-pki")
	easyRSA.run("build-ca", "nopass")
	client := func(name string) *tls.Config {
		easyRSA.run("build-client-full", name, "nopass")
		config := caddytest.TLS(pki.Name, nil)
		config.Certificates = []tls.Certificate{pki.Must(tls.LoadX509KeyPair(dir+"/issued/"+name+".crt", dir+"/private/"+name+".key"))}
		return config
	}
	alice, bob := client("alice"), client("bob")
	easyRSA.run("gen-crl")

	c := guarded(t, "require", dir)
	if err := caddytest.Request(c.Addr, alice); err != nil {
		t.Fatalf("before the revocation: %v", err)
	}
	// easy-rsa numbers no lists, and dates them to the second.
	issued := pki.Must(os.Stat(dir + "/crl.pem")).ModTime()
	caddytest.Eventually(t, "the next second begins", func() bool { return time.Now().Unix() > issued.Unix() })
	easyRSA.run("revoke", "alice")
	easyRSA.run("gen-crl")
	caddytest.Eventually(t, "alice is refused", func() bool { return caddytest.Request(c.Addr, alice) != nil })
	if err := caddytest.Request(c.Addr, bob); err != nil {
		t.Errorf("bob, who is not revoked: %v", err)
	}
}

// browse returns the page that Chromium gets when it holds the certificates,
// and may pick any that the server's request admits.
func browse(t *testing.T, c *caddytest.Caddy, certs ...*pki.Cert) string {
	chromium, certutil, pk12util := need(t, "chromium", "chromium"), need(t, "certutil", "libnss3-tools"), need(t, "pk12util", "libnss3-tools")
	home, origin := chromium.dir, "https://app.test:"+c.Port
	database := "sql:" + filepath.Join(home, ".pki", "nssdb")
	pki.Files{
		".pki/nssdb/root.pem": pki.Bundle(caddytest.Root),
		"profile/Default/Preferences": fmt.Appendf(nil,
			`{"profile": {"content_settings": {"exceptions": {"auto_select_certificate": {"%s,*": {"setting": {"filters": [{}]}}}}}}}`, origin),
	}.Write(home)
	certutil.run("-d", database, "-N", "--empty-password")
	certutil.run("-d", database, "-A", "-n", "root", "-t", "C,,", "-i", home+"/.pki/nssdb/root.pem")
	for _, cert := range certs {
		pki.Files{"client.p12": pki.Must(pkcs12.LegacyDES.Encode(cert.Key, cert.Certificate, nil, "secret"))}.Write(pk12util.dir)
		pk12util.run("-d", database, "-i", "client.p12", "-W", "secret")
	}

	chromium.args = []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--user-data-dir=" + home + "/profile", "--host-resolver-rules=MAP app.test 127.0.0.1, MAP * ~NOTFOUND",
	}
	if os.Geteuid() == 0 {
		chromium.args = append(chromium.args, "--no-sandbox")
	}
	return chromium.run("--dump-dom", origin)
}

func TestChromium(t *testing.T) {
	named := func(name string) pki.Option { return func(c *pki.Cert) { c.Subject.CommonName = name } }
	ours, trust := pki.NewCA("our clients"), t.TempDir()
	pki.Files{"ca.crt": pki.Bundle(ours)}.Write(trust)
	right := ours.Leaf(named("right"), pki.Valid(-48*time.Hour, 24*time.Hour))
	// Chromium prefers the later expiry.
	unrelated := pki.NewCA("another employer").Leaf(named("unrelated"))

	for name, c := range map[string]struct {
		mode  string
		holds []*pki.Cert
		want  string
	}{
		"require":            {"require", []*pki.Cert{right, unrelated}, "hello &lt;CN=right&gt;"},
		"request":            {"request", []*pki.Cert{right, unrelated}, "hello &lt;CN=right&gt;"},
		"request, anonymous": {"request", []*pki.Cert{unrelated}, "hello &lt;&gt;"},
	} {
		t.Run(name, func(t *testing.T) {
			if page := browse(t, guarded(t, c.mode, trust), c.holds...); !strings.Contains(page, c.want) {
				t.Errorf("%q is missing from:\n%.2000s", c.want, page)
			}
		})
	}
}
