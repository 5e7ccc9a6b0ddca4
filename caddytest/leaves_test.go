package caddytest

import (
	"fmt"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// Most entries in Caddy's cache have a stand-in for their parsed leaf. These configs make
// Caddy read the leaf.

func TestCaddySelectsAMountBySerialNumber(t *testing.T) {
	t.Parallel()
	c, dir, cert := New(t), t.TempDir(), Issuer.Leaf()
	cert.Secret().Publish(dir)
	config := c.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q}]}}`, dir))
	selection := fmt.Sprintf(`[{"certificate_selection":{"serial_number":["%d"]}}]`, cert.SerialNumber)
	c.Start(strings.Replace(config, `[{}]`, selection, 1)).WantServed(cert)
}

func TestMountComesBeforeAnExpiredFileForItsName(t *testing.T) {
	t.Parallel()
	c, mounted, static, cert := New(t), t.TempDir(), t.TempDir(), Issuer.Leaf()
	cert.Secret().Publish(mounted)
	Issuer.Leaf(pki.Expired).Secret().Publish(static)
	c.Start(c.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q}],"load_files":[{"certificate":%q,"key":%q}]}}`,
		mounted, static+"/tls.crt", static+"/tls.key"))).WantServed(cert)
}
