// Package mtls verifies clients and upstreams against trust mounts, and looks
// after their open connections.
package mtls

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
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

// Refusals counts refused peers. A mount's series outlive a reload.
var Refusals = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: "caddy_certmount_peer_refusals_total", Help: "Handshakes, requests and streams of peers that the mount's trust refused.",
}, []string{"path", "role", "file", "reason"})

// A Check applies one module's rules to the trust of each moment.
type Check struct {
	config      *scope.Config
	handle      *registry.Handle[*mount.Trust]
	row         status.Row
	rules       trust.Rules
	systemRoots bool
	verifier    atomic.Pointer[trust.Verifier]
	cancels     []func()
	// hooked is set if it sees each handshake of its policy by itself.
	hooked bool
	// streams is nil without close_streams.
	streams *streamSet
}

// checked has the rows of the trust mounts with which a config verifies peers.
type checked struct{ rows sync.Map }

// Open follows a trust mount. With the system's CAs, that may have no bundle yet.
func Open(ctx caddy.Context, o mount.TrustOptions, r Rules, systemRoots bool) (_ *Check, err error) {
	c := new(Check)
	if c.rules, err = r.resolve(); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Path, err)
	}
	c.systemRoots = systemRoots
	o.Optional, o.SystemRoots, o.RequireCRL = systemRoots, systemRoots, r.RequireCRL
	if o, err = resolve.Trust(o); err != nil {
		return nil, err
	}
	if c.config, err = scope.Of(ctx); err != nil {
		return nil, err
	}
	if c.handle, err = c.config.OpenTrust(ctx, o, c.config.Keeper, c.config.Reporter(ctx)); err != nil {
		return nil, err
	}
	c.row = o.MountKey().Status().Row()
	scope.Value[checked](c.config).rows.Store(c.row, true)
	for _, reason := range trust.Reasons {
		c.refusals(reason) // from zero, so that the first refusal shows as an increase
	}
	// Some warnings depend on the config's other modules.
	c.config.AfterCommit(func(context.Context) { c.handle.Source.Refresh() })
	// An idle module must not keep CRLs alive that were replaced.
	c.subscribe(func(*trust.Trust) { c.verifier.Store(nil) })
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

func (c *Check) subscribe(f func(*trust.Trust)) {
	c.cancels = append(c.cancels, c.handle.Source.Subscribe(f))
}

// current fails if no config follows the mount any more.
func (c *Check) current() (*trust.Verifier, error) {
	t, err := c.trust()
	if err != nil {
		return nil, err
	}
	v := c.verifier.Load()
	if v == nil || v.Trust() != t {
		v = c.newVerifier(t)
		c.verifier.Store(v)
	}
	return v, nil
}

func (c *Check) newVerifier(t *trust.Trust) *trust.Verifier {
	rules := c.rules
	if c.systemRoots {
		rules.ExtraRoots = mount.SystemRoots().Pool
	}
	return trust.NewVerifier(t, rules)
}

func (c *Check) refusals(reason trust.Reason) prometheus.Counter {
	return Refusals.WithLabelValues(c.row.Path, string(c.row.Role), c.row.File, string(reason))
}

// counted counts a verifier's error, if there is one, and returns it.
func (c *Check) counted(err error) error {
	if err != nil {
		c.refusals(trust.ReasonOf(err)).Inc()
	}
	return err
}

// Close does nothing for a check that is nil.
func (c *Check) Close() {
	if c == nil {
		return
	}
	for _, cancel := range c.cancels {
		cancel()
	}
	if _, stays := scope.Value[checked](c.config.Successor()).rows.Load(c.row); !stays {
		Refusals.DeletePartialMatch(prometheus.Labels{"path": c.row.Path, "file": c.row.File})
	}
	c.handle.Close()
}
