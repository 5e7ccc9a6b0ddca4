package certmount

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
	"github.com/certmount/caddy-certmount/internal/status"
)

// Transport is the `http` transport, with all its options, plus trusted CAs and a client
// certificate that are reloaded when their files change. After a change, new requests use new
// connections, and requests in flight finish on the old connections.
//
// Files named in the `http` transport's own options are reloaded too: its client certificate, its
// `file` trust pool and `root_ca_pem_files`.
type Transport struct {
	reverseproxy.HTTPTransport

	// The CAs that upstreams are verified against. Setting this turns TLS on.
	Trust *UpstreamTrust `json:"trust,omitempty"`

	// The client certificate to present to upstreams. Setting this turns TLS on.
	Identity *PairMount `json:"identity,omitempty"`

	upstream *mtls.Upstream // nil if the transport has no mount
}

// CaddyModule returns the Caddy module information.
func (Transport) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.reverse_proxy.transport.mount",
		New: func() caddy.Module { return new(Transport) },
	}
}

// Provision fails unless the mounts have usable content.
func (t *Transport) Provision(ctx caddy.Context) error {
	t.enableTLS()
	if err := errors.Join(t.followStockFiles(), t.validate()); err != nil {
		return err
	}
	if err := t.HTTPTransport.Provision(ctx); err != nil || t.Trust == nil && t.Identity == nil {
		return err
	}
	var err error
	if t.upstream, err = mtls.NewUpstream(ctx, &t.HTTPTransport); err != nil {
		return err
	}
	if t.Trust != nil {
		if err := t.upstream.FollowTrust(ctx, t.Trust.options(), mtls.Rules(t.Trust.PeerRules)); err != nil {
			return fmt.Errorf("trust: %w", err)
		}
	}
	if t.Identity != nil {
		if err := t.upstream.FollowIdentity(ctx, t.Identity.options(status.RoleClient)); err != nil {
			return fmt.Errorf("identity: %w", err)
		}
	}
	return errors.Join(admin.RegisterMetrics(ctx), t.upstream.Prepare())
}

func (t *Transport) enableTLS() {
	if t.TLS == nil && (t.Trust != nil || t.Identity != nil) {
		t.TLS = new(reverseproxy.TLSConfig)
	}
}

// followStockFiles turns the files named in the http transport's own TLS options into mounts. The
// http transport would read them only once.
func (t *Transport) followStockFiles() (err error) {
	c := t.TLS
	if c == nil || slices.Contains(t.Versions, "h2c") {
		return nil
	}
	if t.Identity == nil && c.ClientCertificateFile != "" && c.ClientCertificateKeyFile != "" {
		t.Identity = &PairMount{Path: c.ClientCertificateFile, Literal: true}
		t.Identity.Key, err = filepath.Abs(c.ClientCertificateKeyFile)
		c.ClientCertificateFile, c.ClientCertificateKeyFile = "", ""
	}
	var pool struct {
		Provider string   `json:"provider"`
		Files    []string `json:"pem_files"`
	}
	_ = json.Unmarshal(c.CARaw, &pool) // Caddy reports the error
	//nolint:staticcheck // tls_trusted_ca_certs is deprecated, and still honoured
	switch files := c.RootCAPEMFiles; {
	case t.Trust != nil, c.InsecureSkipVerify, len(c.RootCAPool) > 0:
	case pool.Provider == "file" && len(pool.Files) > 0 && len(files) == 0:
		t.Trust, c.CARaw = trustInFiles(pool.Files), nil
	case c.CARaw == nil && len(files) > 0:
		t.Trust, c.RootCAPEMFiles = trustInFiles(files), nil
	}
	return err
}

func trustInFiles(files []string) *UpstreamTrust {
	trust := &UpstreamTrust{TrustMount: TrustMount{literal: true}}
	trust.addPaths(files)
	return trust
}

// validate refuses options that would leave trust or identity without effect.
func (t *Transport) validate() error {
	switch c := t.TLS; {
	case t.Trust == nil && t.Identity == nil:
	case slices.Contains(t.Versions, "h2c"):
		return errors.New("h2c has no TLS, so it cannot use trust or identity")
	case t.Trust != nil && len(t.Trust.Allow) > 0:
		return errors.New("trust: allow applies only to clients")
	case t.Trust != nil && c.InsecureSkipVerify:
		return errors.New("trust cannot be combined with tls_insecure_skip_verify")
	case t.Trust != nil && (c.CARaw != nil || len(c.RootCAPool)+len(c.RootCAPEMFiles) > 0): //nolint:staticcheck // deprecated, and still honoured
		return errors.New("trust cannot be combined with tls_trust_pool or tls_trusted_ca_certs")
	case t.Identity != nil && c.ClientCertificateFile+c.ClientCertificateKeyFile+c.ClientCertificateAutomate != "":
		return errors.New("identity cannot be combined with tls_client_auth")
	case t.Identity != nil:
		return t.Identity.validate()
	}
	return nil
}

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.upstream == nil {
		return t.HTTPTransport.RoundTrip(req)
	}
	return t.upstream.RoundTrip(req)
}

// Cleanup stops following the mounts, and closes connections as they fall idle.
func (t *Transport) Cleanup() error {
	if t.upstream != nil {
		t.upstream.Close()
	}
	return t.HTTPTransport.Cleanup()
}

// Interface guards
var (
	_ http.RoundTripper         = (*Transport)(nil)
	_ reverseproxy.TLSTransport = (*Transport)(nil)
	_ caddy.Provisioner         = (*Transport)(nil)
	_ caddy.CleanerUpper        = (*Transport)(nil)
)
