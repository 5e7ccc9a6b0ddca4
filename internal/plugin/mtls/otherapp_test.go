package mtls_test

import (
	"crypto/tls"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	_ "github.com/caddyserver/caddy/v2/modules/filestorage"

	_ "github.com/certmount/caddy-certmount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func init() { caddy.RegisterModule(otherApp{}) }

// otherApp uses a connection policy with no HTTP server, as caddy-l4 does. Stock Caddy has
// no such app, so this test loads its config in its own process.
type otherApp struct {
	Policies caddytls.ConnectionPolicies `json:"policies"`
}

func (otherApp) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "other", New: func() caddy.Module { return new(otherApp) }}
}

func (a *otherApp) Provision(ctx caddy.Context) error { return a.Policies.Provision(ctx) }
func (*otherApp) Start() error                        { return nil }
func (*otherApp) Stop() error                         { return nil }

// handshake returns the server's verdict on a client.
func (a *otherApp) handshake(t *testing.T, client *pki.Cert) error {
	serverEnd, clientEnd := net.Pipe()
	defer serverEnd.Close()
	pki.Check(serverEnd.SetDeadline(time.Now().Add(time.Minute)))
	ca := pki.NewCA("servers")
	go func() {
		conn := tls.Client(clientEnd, &tls.Config{ServerName: pki.Name, RootCAs: pki.Pool(ca), Certificates: []tls.Certificate{client.TLS()}})
		_, _ = conn.Read(make([]byte, 1)) // a pipe has no buffer, so the server's alert needs a reader
	}()
	config := a.Policies[0].TLSConfig.Clone()
	config.GetCertificate, config.Certificates = nil, []tls.Certificate{ca.Leaf().TLS()}
	return tls.Server(serverEnd, config).HandshakeContext(t.Context())
}

func TestVerifierOutsideTheHTTPServer(t *testing.T) {
	ca, dir, data := pki.NewCA("clients"), t.TempDir(), t.TempDir()
	t.Setenv("XDG_DATA_HOME", data)
	revoked := ca.Leaf()
	pki.Files{"ca.crt": pki.Bundle(ca), "ca.crl": ca.CRL(1, revoked)}.Publish(dir)
	pki.Check(caddy.Load(fmt.Appendf(nil, `{
		"admin": {"disabled": true, "config": {"persist": false}},
		"logging": {"logs": {"default": {"level": "ERROR"}}},
		"storage": {"module": "file_system", "root": %q},
		"apps": {
			"tls": {"disable_storage_clean": true},
			"other": {"policies": [{"client_authentication": {"mode": "require", "verifiers": [{"verifier": "mount", "path": %q}]}}]}
		}
	}`, data, dir), true))
	t.Cleanup(func() { pki.Check(caddy.Stop()) })
	app := pki.Must(caddy.ActiveContext().App("other")).(*otherApp)

	for name, test := range map[string]struct {
		client *pki.Cert
		want   trust.Reason
	}{
		"trusted":                 {client: ca.Leaf()},
		"through an intermediate": {client: ca.Intermediate("issuer").Leaf()},
		"revoked":                 {client: revoked, want: trust.Revoked},
		"from another CA":         {client: pki.NewCA("other").Leaf(), want: trust.Untrusted},
	} {
		t.Run(name, func(t *testing.T) {
			var got trust.Reason
			err := app.handshake(t, test.client)
			if err != nil {
				got = trust.ReasonOf(err)
			}
			if got != test.want {
				t.Errorf("the client is refused for %q, want %q: %v", got, test.want, err)
			}
		})
	}

	t.Run("status warns that no CAs are named", func(t *testing.T) {
		isWarning := func(warning string) bool { return strings.Contains(warning, "works only in Caddy's HTTP server") }
		config := pki.Must(scope.Of(caddy.ActiveContext()))
		if warnings := admin.Statuses(config, false)[0].Warnings; !slices.ContainsFunc(warnings, isWarning) {
			t.Errorf("the warnings are %q", warnings)
		}
	})
}
