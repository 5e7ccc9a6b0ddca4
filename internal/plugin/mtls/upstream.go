package mtls

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/quic-go/quic-go/http3"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// An Upstream is a transport whose credentials follow mounts.
type Upstream struct {
	// template is the only transport that loads modules and files. Each pool is a copy of it.
	template    *reverseproxy.HTTPTransport
	pools       *Switch
	check       *Check
	identity    *registry.Handle[*mount.Source]
	unsubscribe func()
	config      *scope.Config
	server      *caddyhttp.Server // nil outside Caddy's HTTP server
	replaced    <-chan struct{}
}

// NewUpstream takes a transport that is provisioned.
func NewUpstream(ctx caddy.Context, template *reverseproxy.HTTPTransport) (*Upstream, error) {
	config, err := scope.Of(ctx)
	if err != nil {
		return nil, err
	}
	u := &Upstream{template: template, config: config, replaced: ctx.Done(), unsubscribe: func() {}}
	u.pools = NewSwitch(func(credentials Credentials) (Pool, error) { return u.newPool(ctx, credentials) })
	if server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); ok {
		u.server = server
		scope.Value[servers](config).follow(server)
	}
	return u, nil
}

// FollowTrust has upstreams verified against a mount.
func (u *Upstream) FollowTrust(ctx caddy.Context, o mount.TrustOptions, r Rules) (err error) {
	if u.check, err = Open(ctx, Transport, o, r); err == nil {
		u.check.subscribe(func(state *mount.TrustState) { u.pools.SetTrust(state.ForPeers) })
	}
	return err
}

// FollowIdentity has the pair of a mount presented to upstreams.
func (u *Upstream) FollowIdentity(ctx caddy.Context, o mount.PairOptions) error {
	o, err := resolve.Pair(o)
	if err != nil {
		return err
	}
	if o.Glob {
		return fmt.Errorf("%s: an identity cannot be a glob", o.Path)
	}
	if u.identity, err = u.config.OpenSource(ctx, o, u.config.Keeper, u.config.Reporter(ctx)); err == nil {
		u.unsubscribe = u.identity.Source.Subscribe(func(_, next *mount.State) { u.pools.SetIdentity(next.Main().Pair) })
	}
	return err
}

// Prepare makes the first pool of connections, to see that it can be made.
func (u *Upstream) Prepare() error {
	err := u.pools.Prepare()
	if u.config.Lenient && errors.Is(err, errNoTrust) {
		return nil // the config is only being checked, and the mount's status has the reason
	}
	return err
}

// newPool provisions a copy of the template. Modules cannot be loaded once the config runs, so the
// copy gets the proxy, CAs and certificates that the template has loaded.
func (u *Upstream) newPool(ctx caddy.Context, credentials Credentials) (Pool, error) {
	var j *judge
	if u.check != nil {
		var err error
		if j, err = u.check.current(""); err != nil {
			return nil, err
		}
	}
	t := u.template
	template := cmp.Or(t.Transport.TLSClientConfig, new(tls.Config))
	clone := *t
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

	h3, err := private.HTTP3Transport(&clone)
	if err != nil {
		return nil, errors.Join(err, clone.Cleanup())
	}
	configs := []**tls.Config{&clone.Transport.TLSClientConfig}
	if h3 != nil {
		configs = append(configs, &h3.TLSClientConfig)
	}
	for _, field := range configs {
		*field = cmp.Or(*field, new(tls.Config))
		c := *field
		c.RootCAs, c.Certificates, c.GetClientCertificate = template.RootCAs, template.Certificates, template.GetClientCertificate
		if pair := credentials.Identity; pair != nil {
			c.Certificates = []tls.Certificate{pair.TLS}
		}
		if u.check != nil {
			u.verifyWith(c, j)
		}
	}
	if h3 != nil && u.check != nil {
		u.followQUIC(h3)
	}
	return connectionPool{&clone, h3}, nil
}

// retire returns a function that has new requests use new connections.
func (u *Upstream) retire() func() {
	return sync.OnceFunc(func() { u.pools.change(func() {}) })
}

type connectionPool struct {
	*reverseproxy.HTTPTransport
	h3 *http3.Transport
}

func (p connectionPool) CloseIdleConnections() { p.Transport.CloseIdleConnections() }

// Cleanup also closes the socket of HTTP/3, which older releases of Caddy leave open.
func (p connectionPool) Cleanup() error {
	if p.h3 != nil {
		defer p.h3.Close()
	}
	return p.HTTPTransport.Cleanup()
}

// RoundTrip implements http.RoundTripper.
func (u *Upstream) RoundTrip(req *http.Request) (*http.Response, error) {
	select {
	case <-u.replaced:
		if err := u.refreshCredentials(); err != nil {
			hangUp(req) // otherwise the client would get this error for as long as its connection is open
			return nil, err
		}
	default:
	}
	if u.check != nil {
		return u.roundTripChecked(req)
	}
	return u.pools.RoundTrip(req)
}

// refreshCredentials reads the mounts' current state. A client's connection can outlive its config,
// and by then the transport's subscriptions have ended.
func (u *Upstream) refreshCredentials() error {
	if u.check != nil {
		j, err := u.check.current("")
		if err != nil {
			return err
		}
		u.pools.SetTrust(j.Trust())
	}
	if u.identity != nil {
		source, err := u.identity.Current()
		if err != nil {
			return err
		}
		u.pools.SetIdentity(source.Single().State().Main().Pair)
	}
	return nil
}

// Close stops following the mounts, and closes connections as they fall idle.
func (u *Upstream) Close() {
	u.unsubscribe()
	u.check.Close()
	if u.identity != nil {
		release := u.identity.Hold()
		u.identity.Close()
		sweeper.retire(u.config, u.server, nil, release)
	}
	u.pools.Close()
}
