package certmount

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/certmount/caddy-certmount/internal/discover"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/upstream"
)

// Transport is the `http` transport, with all its options, whose trusted CAs
// and client certificate follow mounts. After a change, new requests use new
// connections; those in flight finish on the old ones.
type Transport struct {
	reverseproxy.HTTPTransport

	// The CAs that upstreams are verified against. It turns TLS on.
	Trust *UpstreamTrust `json:"trust,omitempty"`

	// The client certificate that is presented to upstreams. It turns TLS on.
	Identity *PairMount `json:"identity,omitempty"`

	pools       *upstream.Switch
	check       *peerCheck
	identity    *registry.Handle[*mount.Pair]
	unsubscribe []func()
	replaced    <-chan struct{}
}

// UpstreamTrust is the trust mount of a transport.
type UpstreamTrust struct {
	TrustMount
	PeerRules

	// Trust the system's CAs too. The bundle may then be absent or empty until
	// its first good content arrives.
	SystemRoots bool `json:"system_roots,omitempty"`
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
	if err := t.validate(); err != nil {
		return err
	}
	// The embedded transport is the template. It alone loads modules and files.
	if err := t.HTTPTransport.Provision(ctx); err != nil || t.Trust == nil && t.Identity == nil {
		return err
	}
	trackConnections(ctx)
	t.replaced = ctx.Done()
	t.pools = upstream.NewSwitch(func(credentials upstream.Credentials) (upstream.Pool, error) { return t.newPool(ctx, credentials) })
	if t.Trust != nil {
		if err := t.followTrust(ctx); err != nil {
			return fmt.Errorf("trust: %w", err)
		}
	}
	if t.Identity != nil {
		if err := t.followIdentity(ctx); err != nil {
			return fmt.Errorf("identity: %w", err)
		}
	}
	return t.pools.Prepare()
}

func (t *Transport) enableTLS() {
	if t.TLS == nil && (t.Trust != nil || t.Identity != nil) {
		t.TLS = new(reverseproxy.TLSConfig)
	}
}

// validate refuses what would leave a mount without effect.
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
	}
	return nil
}

func (t *Transport) followTrust(ctx caddy.Context) (err error) {
	var system *x509.CertPool
	if t.Trust.SystemRoots {
		if system, err = x509.SystemCertPool(); err != nil {
			return fmt.Errorf("loading the system's CAs: %w", err)
		}
	}
	if t.check, err = openPeerCheck(ctx, &t.Trust.TrustMount, t.Trust.PeerRules, system); err == nil {
		t.check.subscribe(t.pools.SetTrust)
	}
	return err
}

func (t *Transport) followIdentity(ctx caddy.Context) error {
	o, err := t.Identity.resolve(status.RoleClient)
	if err != nil {
		return err
	}
	if discover.IsGlob(o.Path) {
		return fmt.Errorf("%s: an identity cannot be a glob", o.Path)
	}
	s, err := scopeOf(ctx)
	if err != nil {
		return err
	}
	defer mounts.Flush()
	if t.identity, err = s.OpenPair(ctx, o, store.Stores{}, s.reporter(ctx)); err != nil {
		return err
	}
	cancel, _ := t.identity.Source.Subscribe(func(_ *mount.Pair, next *mount.Served) *fault.Fault {
		t.pools.SetIdentity(next.Pair)
		return nil
	})
	t.unsubscribe = append(t.unsubscribe, cancel)
	return nil
}

// newPool provisions a copy of the template. Modules cannot be loaded once the
// config runs, so the copy is handed what the template made of them.
func (t *Transport) newPool(ctx caddy.Context, credentials upstream.Credentials) (upstream.Pool, error) {
	template := cmp.Or(t.Transport.TLSClientConfig, new(tls.Config))
	clone := t.HTTPTransport
	clone.NetworkProxyRaw, clone.ForwardProxyURL = nil, ""
	clone.TLS = new(*t.TLS)
	clone.TLS.CARaw, clone.TLS.RootCAPool, clone.TLS.RootCAPEMFiles = nil, nil, nil //nolint:staticcheck // deprecated, and still honoured
	clone.TLS.ClientCertificateFile, clone.TLS.ClientCertificateKeyFile, clone.TLS.ClientCertificateAutomate = "", "", ""
	if t.Resolver != nil {
		clone.Resolver = &reverseproxy.UpstreamResolver{Addresses: t.Resolver.Addresses}
	}
	if err := clone.Provision(ctx); err != nil {
		return nil, err
	}
	clone.Transport.Proxy = t.Transport.Proxy

	configs, err := tlsConfigsOf(&clone)
	if err != nil {
		return nil, errors.Join(err, clone.Cleanup())
	}
	for _, field := range configs {
		*field = cmp.Or(*field, new(tls.Config))
		c := *field
		c.RootCAs, c.Certificates, c.GetClientCertificate = template.RootCAs, template.Certificates, template.GetClientCertificate
		if pair := credentials.Identity; pair != nil {
			c.Certificates = []tls.Certificate{pair.TLS}
		}
		if credentials.Trust != nil {
			t.verifyWith(c, trust.NewVerifier(credentials.Trust, t.check.rules))
		}
	}
	return connectionPool{&clone}, nil
}

// verifyWith leaves the chain and the host name to crypto/tls, unless peers
// stands in for the host name. Then the verifier checks the chain.
func (t *Transport) verifyWith(c *tls.Config, verifier *trust.Verifier) {
	c.RootCAs, c.InsecureSkipVerify = verifier.Roots(), len(t.check.rules.Peers) > 0
	c.VerifyConnection = func(state tls.ConnectionState) error {
		return t.check.counted(verifier.VerifyServer(state.PeerCertificates, state.VerifiedChains, time.Now()))
	}
}

type connectionPool struct{ *reverseproxy.HTTPTransport }

func (p connectionPool) CloseIdleConnections() { p.Transport.CloseIdleConnections() }

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.pools == nil {
		return t.HTTPTransport.RoundTrip(req)
	}
	select {
	case <-t.replaced:
		if err := t.refreshCredentials(); err != nil {
			closeConnection(req)
			return nil, err
		}
	default:
	}
	resp, err := t.pools.RoundTrip(req)
	if refusal, ok := errors.AsType[*tls.CertificateVerificationError](err); ok && t.check != nil {
		_ = t.check.counted(refusal) // crypto/tls refused before the verifier was asked
	}
	return resp, err
}

// refreshCredentials serves a connection that has outlived its config, and with
// it the transport's subscriptions.
func (t *Transport) refreshCredentials() error {
	if t.Trust != nil {
		trust, err := t.Trust.current()
		if err != nil {
			return err
		}
		t.pools.SetTrust(trust)
	}
	if t.Identity != nil {
		source, err := t.identity.Current()
		if err != nil {
			return err
		}
		t.pools.SetIdentity(source.Current().Pair)
	}
	return nil
}

// Cleanup stops following the mounts, and closes connections as they fall idle.
func (t *Transport) Cleanup() error {
	for _, cancel := range t.unsubscribe {
		cancel()
	}
	t.check.close()
	t.identity.Close()
	if t.pools != nil {
		t.pools.Close()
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
