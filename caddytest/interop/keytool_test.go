//go:build interop

package interop

import (
	"crypto/x509"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// TestKeytool makes a JKS that also trusts another CA, and converts it with the
// command that check suggests.
func TestKeytool(t *testing.T) {
	keytool, cert := need(t, "keytool", "default-jre-headless"), caddytest.Issuer.Leaf()
	passwords := []string{"-srcstorepass", "changeit", "-deststorepass", "changeit"}
	pki.Files{
		"source.p12": pki.Must(pkcs12.Modern.Encode(cert.Key, cert.Certificate, []*x509.Certificate{caddytest.Issuer.Certificate}, "changeit")),
		"other.pem":  pki.Bundle(pki.NewCA("unrelated")), "password": []byte("changeit\n"),
	}.Write(keytool.dir)
	keytool.run(append(strings.Fields("-importkeystore -srckeystore source.p12 -destkeystore OLD -deststoretype jks"), passwords...)...)
	keytool.run(strings.Fields("-importcert -noprompt -alias other -file other.pem -keystore OLD -storepass changeit")...)
	pki.Check(os.Remove(keytool.dir + "/source.p12"))

	c := caddytest.New(t)
	out, _ := c.Run("certmount", "check", "--certificate", "OLD", keytool.dir)
	command := regexp.MustCompile("`keytool([^`]*)`").FindStringSubmatch(out)
	if command == nil {
		t.Fatalf("check suggests no command:\n%s", out)
	}
	keytool.run(append(strings.Fields(command[1]), passwords...)...)

	c.Start(fmt.Sprintf("app.test:{$PORT} {\ntls_mount %s {\ncertificate NEW\npassword_file password\n}\n}", keytool.dir))
	state, err := caddytest.Handshake(c.Addr, caddytest.TLS(pki.Name, nil))
	if err != nil {
		t.Fatal(err)
	}
	if n := len(state.PeerCertificates); n != 2 {
		t.Errorf("%d certificates are sent, want the leaf and its issuer", n)
	}

	keytool.run(strings.Fields("-genkeypair -alias second -keyalg EC -dname CN=second -keystore NEW -storepass changeit")...)
	if s := c.AwaitState(keytool.dir, "stale", "malformed"); !strings.Contains(s.Error, "more than one key") {
		t.Errorf("with a second key: %s", s.Error)
	}
}
