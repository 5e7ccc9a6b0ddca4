// Package mtls verifies clients and upstreams against trust mounts, and closes the open connections
// of peers that are no longer trusted. Start with [Check].
package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// A Check applies one module's rules to whatever its mount trusts at the moment.
type Check struct {
	kind   Kind
	config *scope.Config
	handle *registry.Handle[*mount.TrustSource]
	row    status.Row
	rules  trust.Rules
	// options is a text form of all the module's options, so that explain lists equal modules once.
	options string
	// module is the handler in the route: tls_mount_verify, or the reverse_proxy of a transport.
	module caddy.Module
	// server is nil outside Caddy's HTTP server. policy is nil unless the check is a verifier in that
	// server.
	server *caddyhttp.Server
	policy *caddytls.ConnectionPolicy
	// namesCAs is set for the verifier that puts its CAs in the certificate request.
	namesCAs bool
	// closeStreams is the handler's close_streams option.
	closeStreams bool

	judges sync.Map // from a *mount.Trust to its *judge
	// retired is set once the check's config has been replaced.
	retired atomic.Bool
	cancels []func()
}

// A judge is a check's rules, applied to one state of a mount.
type judge struct {
	*trust.Verifier
	state *mount.TrustState
}

// check verifies a peer that was admitted before. host is "" unless the peer is an upstream.
func (j *judge) check(chain []*x509.Certificate, host string, now time.Time) (until time.Time, err error) {
	until, err = j.AcceptedUntil(chain, now)
	if err == nil && host != "" {
		err = j.CheckHost(chain[0], host)
	}
	return until, err
}

// Open returns a check that follows a trust mount. If the system's CAs are trusted too, the mount
// may have no bundle yet.
func Open(ctx caddy.Context, kind Kind, o mount.TrustOptions, r Rules) (_ *Check, err error) {
	c := &Check{kind: kind, module: routeModule(ctx)}
	if c.rules, err = r.resolve(&o); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Path, err)
	}
	c.rules.Upstream = kind == Transport
	if o, err = resolve.Trust(o); err != nil {
		return nil, err
	}
	if c.config, err = scope.Of(ctx); err != nil {
		return nil, err
	}
	if c.handle, err = c.config.OpenTrust(ctx, o, c.config.Keeper, c.config.Reporter(ctx)); err != nil {
		return nil, err
	}
	c.row, c.options = o.MountKey().Status().Row(), fmt.Sprint(o, r)
	c.server, _ = ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	scope.Value[servers](c.config).add(c)
	for _, reason := range trust.Reasons {
		refusals(c.row, reason) // from zero, so that the first refusal shows as an increase
	}
	c.subscribe(func(state *mount.TrustState) {
		c.judges.Delete(state.Mount) // an idle module must not keep CRLs alive that were replaced
		if state.Removed {
			forgetRefusals(c.rowOf(state.Mount))
		}
		sweeper.wake()
	})
	return c, nil
}

// subscribe calls f with the present state, and whenever peers may get another verdict.
func (c *Check) subscribe(f func(*mount.TrustState)) {
	c.cancels = append(c.cancels, c.handle.Source.Subscribe(func(old, next *mount.TrustState) {
		if !next.SameVerdicts(old) || next.Removed {
			f(next)
		}
	}))
}

var errNoTrust = errors.New("there is no usable CA bundle for this host")

// mountFor returns the mount that a peer is verified against, even after the module's config has
// been replaced. The server name matters only with per_host.
func (c *Check) mountFor(serverName string) (*mount.Trust, error) {
	source, err := c.handle.Current()
	if err != nil {
		return nil, err
	}
	if m := source.ForHost(serverName); m != nil {
		return m, nil
	}
	return nil, errNoTrust
}

// current returns the judge for a server name and the mount's present state.
func (c *Check) current(serverName string) (*judge, error) {
	m, err := c.mountFor(serverName)
	if err != nil {
		return nil, err
	}
	state := m.State()
	if state.ForPeers == nil {
		return nil, errNoTrust
	}
	if j, ok := c.judges.Load(m); ok && j.(*judge).state.SameVerdicts(state) {
		return j.(*judge), nil
	}
	j := &judge{trust.NewVerifier(state.ForPeers, under(c.rules, state)), state}
	c.judges.Store(m, j)
	return j, nil
}

// rowOf returns the status row of one of the check's mounts.
func (c *Check) rowOf(m *mount.Trust) status.Row {
	row := c.row
	row.Path = fault.Printable(m.Path())
	return row
}

// A verdict is a judge's acceptance of a peer.
type verdict struct {
	judge *judge
	// until is when to ask again, or zero for never.
	until time.Time
}

// admit verifies a new peer. It counts and logs a refusal.
func (c *Check) admit(state *tls.ConnectionState) (v verdict, err error) {
	if v.judge, err = c.current(state.ServerName); err == nil {
		err = panics.Try(func() (err error) {
			v.until, err = v.judge.Admit(state.PeerCertificates, time.Now(), v.judge.state.Mount.NotePresented)
			return err
		})
	}
	if err != nil {
		return v, c.refused(err, state.PeerCertificates, state.ServerName)
	}
	return v, nil
}

// admitConnection verifies the peer of a handshake, and has the sweep verify it again for as long
// as the connection is open.
func (c *Check) admitConnection(state *tls.ConnectionState) (verdict, error) {
	v, err := c.admit(state)
	if err == nil {
		connOf(state).hold(c, v, 0)
	}
	return v, err
}

// HasBundleInFirstPath reports whether any trusted CA came from the mount's first path.
func (c *Check) HasBundleInFirstPath() bool {
	j, err := c.current("")
	return err == nil && j.Trust().HasFirstPath()
}

// Close retires the check. Its mount is followed for as long as connections need it.
// It does nothing for a check that is nil.
func (c *Check) Close() {
	if c == nil {
		return
	}
	if !scope.Value[servers](c.config.Successor()).rows[c.row] {
		forgetRefusals(c.row)
		for _, m := range c.handle.Source.Mounts() {
			forgetRefusals(c.rowOf(m))
		}
	}
	release := c.handle.Hold()
	c.handle.Close()
	c.retired.Store(true)
	sweeper.retire(c.config, c.server, c, func() {
		for _, cancel := range c.cancels {
			cancel()
		}
		release()
	})
}
