// Package mtls verifies clients and upstreams against trust mounts, and looks
// after their open connections.
package mtls

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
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
	handle *registry.Handle[*mount.Trust]
	row    status.Row
	rules  trust.Rules
	// options stands for all of the module's, to compare it with another.
	options     string
	systemRoots bool
	// server is nil outside Caddy's HTTP server, and policy unless this is a verifier in it.
	server *caddyhttp.Server
	policy *caddytls.ConnectionPolicy
	// closeStreams is the handler's option.
	closeStreams bool

	verifier atomic.Pointer[trust.Verifier]
	// retired is set once its config has been replaced.
	retired atomic.Bool
	cancels []func()
}

// Open follows a trust mount. With the system's CAs, that may have no bundle yet.
func Open(ctx caddy.Context, kind Kind, o mount.TrustOptions, r Rules) (_ *Check, err error) {
	c := &Check{kind: kind, systemRoots: o.SystemRoots}
	if c.rules, err = r.resolve(); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Path, err)
	}
	c.rules.Upstream, c.rules.Teach = kind == Transport, c.teach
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
	s := scope.Value[servers](c.config)
	s.checks = append(s.checks, c)
	for _, reason := range trust.Reasons {
		c.refusals(reason) // from zero, so that the first refusal shows as an increase
	}
	c.subscribe(func(*trust.Trust) {
		c.verifier.Store(nil) // an idle module must not keep CRLs alive that were replaced
		sweeper.wake()
	})
	return c, nil
}

// trust returns that of this moment, also once the module's config has been
// replaced. It fails if no config follows the mount any more.
func (c *Check) trust() (*trust.Trust, error) {
	source, err := c.handle.Current()
	if err != nil {
		return nil, err
	}
	return source.Current(), nil
}

// teach has the mount keep the CAs of a peer, so that its status tells of their lists.
func (c *Check) teach(against *trust.Trust, lessons []*x509.Certificate) {
	if source, err := c.handle.Current(); err == nil {
		source.Teach(against, lessons)
	}
}

func (c *Check) subscribe(f func(*trust.Trust)) {
	c.cancels = append(c.cancels, c.handle.Source.Subscribe(f))
}

// current fails if no config follows the mount any more.
func (c *Check) current() (*trust.Verifier, error) {
	t, err := c.trust()
	if err != nil {
		return nil, err
	}
	return c.verifierOf(t), nil
}

// currentOrLast is for connections that are open, which no reload ends for its own sake.
func (c *Check) currentOrLast() *trust.Verifier {
	t, _ := c.trust()
	return c.verifierOf(cmp.Or(t, c.handle.Source.Current()))
}

func (c *Check) verifierOf(t *trust.Trust) *trust.Verifier {
	v := c.verifier.Load()
	if v == nil || v.Trust() != t {
		v = trust.NewVerifier(t, c.currentRules())
		c.verifier.Store(v)
	}
	return v
}

func (c *Check) currentRules() trust.Rules {
	rules := c.rules
	if c.systemRoots {
		rules.ExtraRoots = mount.SystemRoots().Pool
	}
	return rules
}

// admit verifies a peer, and says until when the verdict holds.
func (c *Check) admit(state *tls.ConnectionState) (*trust.Verifier, time.Time, error) {
	v, err := c.current()
	if err != nil {
		return nil, time.Time{}, err
	}
	var until time.Time
	err = panics.Try(func() (err error) {
		until, err = v.Admit(state.PeerCertificates, time.Now())
		return err
	})
	if err != nil {
		return nil, until, c.refused(err, state.PeerCertificates, state.ServerName)
	}
	return v, until, nil
}

// admitConnection verifies the peer of a handshake, now and for as long as it stays.
func (c *Check) admitConnection(state *tls.ConnectionState) (*trust.Verifier, error) {
	v, until, err := c.admit(state)
	if err == nil {
		connOf(state).hold(c, v, until, 0)
	}
	return v, err
}

// Close does nothing for a check that is nil.
func (c *Check) Close() {
	if c == nil {
		return
	}
	for _, cancel := range c.cancels {
		cancel()
	}
	if !slices.ContainsFunc(scope.Value[servers](c.config.Successor()).checks, func(next *Check) bool { return next.row == c.row }) {
		Refusals.DeletePartialMatch(prometheus.Labels{"path": c.row.Path, "file": c.row.File})
	}
	c.handle.Close()
	c.retired.Store(true)
	sweeper.wake()
}

// HasBundleInFirstPath reports whether any trusted CA came from the mount's first path.
func (c *Check) HasBundleInFirstPath() bool { return c.handle.Source.HasBundleInFirstPath() }
