package certmount

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// PeerRules are what a peer must meet, beyond a chain that leads to the bundle.
type PeerRules struct {
	// Patterns of which a subject alternative name of the leaf must match one:
	// a DNS name (`*.` stands for one label), an IP address, an e-mail address,
	// or a URI (a final `/*` stands for everything below). For an upstream they
	// replace the check of its host name. Global placeholders work.
	Peers []string `json:"peers,omitempty"`

	// Reasons that do not refuse a client. `wrong_usage` accepts a certificate
	// that is for servers only, and needs `peers`.
	Allow []string `json:"allow,omitempty"`

	// Refuse a certificate below the trusted CA that no valid revocation list covers.
	RequireCRL bool `json:"require_crl,omitempty"`
}

func (r PeerRules) rules() (rules trust.Rules, err error) {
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

// A peerCheck applies one module's rules to the trust of each moment.
type peerCheck struct {
	mount    *TrustMount
	rules    trust.Rules
	verifier atomic.Pointer[trust.Verifier]
	refusals *refusalCounts
	cancels  []func()
}

// openPeerCheck opens the mount. With extra roots, that may have no bundle yet.
func openPeerCheck(ctx caddy.Context, m *TrustMount, r PeerRules, extraRoots *x509.CertPool) (*peerCheck, error) {
	rules, err := r.rules()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", m.Path, err)
	}
	rules.ExtraRoots, m.requireCRL = extraRoots, r.RequireCRL
	if err := m.open(ctx, extraRoots != nil); err != nil {
		return nil, err
	}
	c := &peerCheck{mount: m, rules: rules, refusals: countRefusals(m.row)}
	// An idle module must not keep lists alive that were replaced.
	c.subscribe(func(*trust.Trust) { c.verifier.Store(nil) })
	return c, nil
}

func (c *peerCheck) subscribe(f func(*trust.Trust)) {
	c.cancels = append(c.cancels, c.mount.handle.Source.Subscribe(f))
}

// current fails if no config follows the mount any more.
func (c *peerCheck) current() (*trust.Verifier, error) {
	t, err := c.mount.current()
	if err != nil {
		return nil, err
	}
	v := c.verifier.Load()
	if v == nil || v.Trust() != t {
		v = trust.NewVerifier(t, c.rules)
		c.verifier.Store(v)
	}
	return v, nil
}

// counted counts a verifier's error, if there is one, and returns it.
func (c *peerCheck) counted(err error) error {
	if err != nil {
		c.refusals.add(trust.ReasonOf(err))
	}
	return err
}

// close does nothing for a check that is nil.
func (c *peerCheck) close() {
	if c == nil {
		return
	}
	for _, cancel := range c.cancels {
		cancel()
	}
	c.refusals.release()
	c.mount.handle.Close()
}
