// Package mtls verifies clients and upstreams against trust mounts, and looks
// after their open connections.
package mtls

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// Rules are a module's options, as they were given.
type Rules struct {
	Peers, Allow []string
	RequireCRL   bool
}

func (r Rules) resolve() (rules trust.Rules, err error) {
	patterns := slices.Clone(r.Peers)
	for i, pattern := range patterns {
		if patterns[i], err = caddy.NewReplacer().ReplaceOrErr(pattern, true, true); err != nil {
			return rules, fmt.Errorf("peers: %s: %w", pattern, err)
		}
	}
	if rules.Peers, err = trust.ParsePeers(patterns); err != nil {
		return rules, err
	}
	for _, reason := range r.Allow {
		switch {
		case reason != string(trust.WrongUsage):
			return rules, fmt.Errorf("%q cannot be allowed; a trust mount allows only %s", reason, trust.WrongUsage)
		case len(r.Peers) == 0:
			return rules, errors.New("allow wrong_usage needs peers, or any server's certificate from these CAs would get in")
		}
		rules.AllowServerUsage = true
	}
	rules.RequireCRL = r.RequireCRL
	return rules, nil
}

// A Check applies one module's rules to the trust of each moment.
type Check struct {
	kind   Kind
	config *scope.Config
	handle *registry.Handle[*mount.TrustSource]
	row    status.Row
	rules  trust.Rules
	// options stands for all of the module's, so that explain lists equal modules once.
	options string
	// module is the handler that a route has: the check's own, or a transport's reverse_proxy.
	module caddy.Module
	// server is nil outside Caddy's HTTP server, and policy unless this is a verifier in it.
	server *caddyhttp.Server
	policy *caddytls.ConnectionPolicy
	// namesCAs is set for the verifier that puts its CAs in the certificate request.
	namesCAs bool
	// closeStreams is the handler's option.
	closeStreams bool

	judge atomic.Pointer[judge]
	// retired is set once its config has been replaced.
	retired atomic.Bool
	cancels []func()
}

// A judge is a check's rules, applied to one state of a mount.
type judge struct {
	*trust.Verifier
	mount  *mount.Trust
	system *mount.System
}

// Open follows a trust mount. With the system's CAs, that may have no bundle yet.
func Open(ctx caddy.Context, kind Kind, o mount.TrustOptions, r Rules) (_ *Check, err error) {
	c := &Check{kind: kind, module: routeModule(ctx)}
	if c.rules, err = r.resolve(); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Path, err)
	}
	c.rules.Upstream = kind == Transport
	o.RequireCRL = r.RequireCRL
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
		c.refusals(reason) // from zero, so that the first refusal shows as an increase
	}
	c.subscribe(func(*mount.TrustState) {
		c.judge.Store(nil) // an idle module must not keep CRLs alive that were replaced
		sweeper.wake()
	})
	return c, nil
}

// subscribe calls f with the present state, and whenever peers may get another verdict.
func (c *Check) subscribe(f func(*mount.TrustState)) {
	c.cancels = append(c.cancels, c.handle.Source.Subscribe(func(old, next *mount.TrustState) {
		if old.ForPeers != next.ForPeers || old.System != next.System {
			f(next)
		}
	}))
}

var errNoTrust = errors.New("the mount has no usable CA bundle")

// current returns the judge of this moment, also once the module's config has been
// replaced. It fails if nothing follows the mount any more.
func (c *Check) current() (*judge, error) {
	source, err := c.handle.Current()
	if err != nil {
		return nil, err
	}
	state := source.Single().State()
	if state.ForPeers == nil {
		return nil, errNoTrust
	}
	j := c.judge.Load()
	if j == nil || j.Trust() != state.ForPeers || j.mount != state.Mount || j.system != state.System {
		rules := c.rules
		if state.System != nil {
			rules.ExtraRoots = state.System.Pool
		}
		j = &judge{trust.NewVerifier(state.ForPeers, rules), state.Mount, state.System}
		c.judge.Store(j)
	}
	return j, nil
}

// A verdict is a judge's acceptance of a peer.
type verdict struct {
	judge *judge
	// until is when to ask again, or zero for never.
	until time.Time
}

// admit verifies a new peer. It counts and logs a refusal.
func (c *Check) admit(state *tls.ConnectionState) (v verdict, err error) {
	if v.judge, err = c.current(); err == nil {
		err = panics.Try(func() (err error) {
			v.until, err = v.judge.Admit(state.PeerCertificates, time.Now(), v.judge.mount.NotePresented)
			return err
		})
	}
	if err != nil {
		return v, c.refused(err, state.PeerCertificates, state.ServerName)
	}
	return v, nil
}

// admitConnection verifies the peer of a handshake, now and for as long as it stays.
func (c *Check) admitConnection(state *tls.ConnectionState) (verdict, error) {
	v, err := c.admit(state)
	if err == nil {
		connOf(state).hold(c, v, 0)
	}
	return v, err
}

// HasBundleInFirstPath reports whether any trusted CA came from the mount's first path.
func (c *Check) HasBundleInFirstPath() bool {
	j, err := c.current()
	return err == nil && j.Trust().HasFirstPath()
}

// Close retires the check. Its mount is followed for as long as connections need it.
// It does nothing for a check that is nil.
func (c *Check) Close() {
	if c == nil {
		return
	}
	if !scope.Value[servers](c.config.Successor()).rows[c.row] {
		Refusals.DeletePartialMatch(prometheus.Labels{"path": c.row.Path, "file": c.row.File})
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
