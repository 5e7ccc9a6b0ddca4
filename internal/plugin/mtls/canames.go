package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
)

const (
	// sparePolicies is how many sets of CA names one config can send.
	sparePolicies = 10
	// maxNameBytes keeps a certificate request within the 32 KiB that Java takes.
	maxNameBytes = 30 << 10

	noNames = "the certificate request names no CAs, so a client with several certificates may send the wrong one: "
)

// caNames puts the mounted CAs into the certificate request of one policy.
//
// Go takes the names from a tls.Config, which must not change once in use. So
// spare copies of the policy stand ahead of it, and each set of names gets the
// next one. The original policy is the fallback; it sends no CA names.
type caNames struct {
	check   *Check
	current atomic.Pointer[nameSet]

	mu     sync.Mutex
	unused []*spare
}

// A nameSet is the names of a bundle, and the spare that sends them or why none does.
type nameSet struct {
	trust.Issuers
	spare   *spare
	warning string
}

// A spare is a copy of a policy, and the matcher that lets it take handshakes.
type spare struct {
	names    *caNames
	policy   caddytls.ConnectionPolicy
	original *caddytls.ConnectionPolicy
	build    sync.Once
}

// nameCAs is given a policy of the server, or nil if the verifier is in none.
func (c *Check) nameCAs(server *caddyhttp.Server, policy *caddytls.ConnectionPolicy) error {
	warning := func() string { return noNames + "that works only in Caddy's HTTP server" }
	if policy != nil {
		// Where Go verifies, ClientCAs decides who gets in. And of two verifiers, the first names its CAs.
		at := slices.Index(server.TLSConnPolicies, policy)
		if config := policy.TLSConfig; config.ClientCAs != nil || config.ClientAuth > tls.RequireAnyClientCert ||
			at > 0 && server.TLSConnPolicies[at-1].ClientAuthentication == policy.ClientAuthentication {
			return nil
		}
		n := &caNames{check: c}
		spares, err := n.makeSpares(policy)
		if err != nil {
			return err
		}
		// Caddy is ranging over the old slice, and so does not provision the spares.
		server.TLSConnPolicies = slices.Concat(server.TLSConnPolicies[:at], spares, server.TLSConnPolicies[at:])
		c.subscribe(func(*trust.Trust) { n.follow() })
		warning = func() string { return n.current.Load().warning }
	}
	c.cancels = append(c.cancels, c.handle.Source.AddWarning(func() string {
		if !c.config.IsCommitted() || c.config.Running.Err() != nil {
			return ""
		}
		return warning()
	}))
	return nil
}

func (n *caNames) makeSpares(policy *caddytls.ConnectionPolicy) (policies caddytls.ConnectionPolicies, err error) {
	for range sparePolicies {
		s := &spare{names: n, policy: *policy, original: policy}
		// Caddy edits these as it starts.
		s.policy.TLSConfig, s.policy.ALPN = new(tls.Config), nil
		matchers, err := private.Matchers(&s.policy)
		if err != nil {
			return nil, err
		}
		*matchers = append([]caddytls.ConnectionMatcher{s}, *matchers...)
		n.unused, policies = append(n.unused, s), append(policies, &s.policy)
	}
	return policies, nil
}

// follow returns the names of this moment, or nil if nothing follows the mount.
// Handshakes call it too, so none comes between a rotation and its names.
func (n *caNames) follow() *nameSet {
	t, err := n.check.trust()
	if set := n.current.Load(); err == nil && set != nil && set.ID == t.Issuers.ID {
		return set
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if t, err = n.check.trust(); err != nil {
		return nil
	}
	if set := n.current.Load(); set != nil && set.ID == t.Issuers.ID {
		return set
	}
	set := &nameSet{Issuers: t.Issuers}
	switch {
	case len(slices.Concat(set.Names...))+2*len(set.Names) > maxNameBytes:
		set.warning = noNames + "their names are too long; trust fewer CAs"
	case len(n.unused) == 0:
		set.warning = noNames + fmt.Sprintf("they have changed more than %d times; reload the config with --force", sparePolicies-1)
	default:
		set.spare, n.unused = n.unused[0], n.unused[1:]
	}
	n.current.Store(set)
	return set
}

// Match implements caddytls.ConnectionMatcher. It copies the original's TLS
// config at the first handshake, when all modules are done with that.
func (s *spare) Match(*tls.ClientHelloInfo) bool {
	set := s.names.follow()
	if set == nil || set.spare != s {
		return false
	}
	s.build.Do(func() {
		config := s.original.TLSConfig.Clone()
		config.ClientCAs = x509.NewCertPool()
		for _, name := range set.Names {
			// In these modes Go verifies nothing against the pool, and reads only the subjects.
			config.ClientCAs.AddCert(&x509.Certificate{Raw: name, RawSubject: name})
		}
		s.policy.TLSConfig = config
	})
	return true
}
