package site

import (
	"cmp"
	"crypto/tls"
	"errors"
	"net"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

type getCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// A request is what the choice of a certificate depends on.
type request struct {
	name string
	// limits holds the key types that the site cannot use. supports reports whether both the site and the
	// client can use a certificate.
	limits   keyLimits
	supports func(*tls.Certificate) bool
	// fallback is the policy's fallback_sni. hasSelection is set if the policy has a
	// certificate_selection, as for a site that has `tls <cert> <key>` too.
	fallback     string
	hasSelection bool
	// askCaddy is Caddy's own lookup.
	askCaddy func() (*tls.Certificate, error)
}

// A choice is the certificate for a request, or an error.
type choice struct {
	cert *tls.Certificate
	err  error
	// pair is nil unless the certificate is a mount's.
	pair *candidate
}

func chosen(c *candidate) choice { return choice{cert: c.Certificate(), pair: c} }

// wrap puts the mounts of a handshake's site ahead of Caddy's own lookup.
func (s *server) wrap(p *caddytls.ConnectionPolicy, askCaddy getCertificate) getCertificate {
	limits := limitsOf(p)
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if slices.Equal(hello.SupportedProtos, []string{"acme-tls/1"}) {
			return askCaddy(hello)
		}
		r := request{
			name: s.nameOf(hello, p), limits: limits, fallback: p.FallbackSNI, hasSelection: p.CertSelection != nil,
			supports: func(cert *tls.Certificate) bool { return supports(p, hello, cert) },
			askCaddy: func() (*tls.Certificate, error) { return askCaddy(hello) },
		}
		c := s.pick(r)
		if c.cert == nil && !errors.Is(c.err, caddy.ErrEventAborted) {
			if next := s.successor(); next != nil {
				c = next.pick(r)
			}
		}
		return c.cert, c.err
	}
}

// pick returns the certificate for a name. Handshakes, explain and status all ask it.
func (s *server) pick(r request) choice {
	sites := s.lookup(make([]*site, 0, 3), r.name)
	var own *candidate
	givesWay := false
	if len(sites) > 0 {
		own = sites[0].best(r)
		givesWay = own != nil && sites[0].mayGiveWay(own, r)
		if own == nil && !sites[0].hasGlob && !r.hasSelection {
			own = sites[0].bestDefault(r)
		}
	}
	if own != nil && !givesWay && !s.announce {
		return chosen(own)
	}

	caddys := s.index.askCaddy(r)
	switch {
	case errors.Is(caddys.err, caddy.ErrEventAborted):
		return caddys
	case caddys.cert != nil && (own == nil || givesWay && s.index.isBetter(caddys, own, r)):
		return caddys
	case own == nil:
		own = s.lastResort(sites, r)
	}
	if own == nil {
		return caddys
	}
	return chosen(own)
}

// best returns the site's best pair for a name, or nil.
func (s *site) best(r request) *candidate { return first(s.candidates(r.name, r.limits, true), r) }

// bestDefault returns the site's pair for a name that none of its pairs covers, or nil.
func (s *site) bestDefault(r request) *candidate {
	own := first(s.defaults(r.name, r.limits), r)
	if own == nil || len(own.claim.Earlier) == 0 || !isAddress(r.name) {
		return own
	}
	// A client that dials an IP address sends no name. Behind NAT, our local address is not the address
	// that the client dialed. The client probably dialed one of the mount's hosts, which may be covered
	// only by an earlier pair.
	hosts := own.claim.Options().Hosts
	if i := slices.IndexFunc(hosts, func(host string) bool { return isAddress(host) && !own.Names.Has(host) }); i >= 0 {
		r.name = hosts[i]
		return cmp.Or(s.best(r), own)
	}
	return own
}

func isAddress(name string) bool { return net.ParseIP(name) != nil }

func first(candidates []candidate, r request) *candidate {
	if len(candidates) == 0 {
		return nil
	}
	rank(candidates, r.supports)
	return &candidates[0]
}

// mayGiveWay reports whether Caddy may have a better certificate than own, the site's best pair. Only
// a site with a glob ever gives way. Asking Caddy can trigger on-demand issuance, so if own works, the
// cache is checked first.
func (s *site) mayGiveWay(own *candidate, r request) bool {
	switch {
	case !s.hasGlob:
		return false
	case !own.Sound():
		return own.claim.Options().Glob
	case own.isLastResort(), own.needsVouching(), !r.limits.fits(own.KeyType):
		return slices.ContainsFunc(s.index.cached(r), func(c choice) bool { return s.index.isBetter(c, own, r) })
	}
	return false
}

// lastResort returns a pair for a name that neither its site nor Caddy has a certificate for, or nil.
// It tries fallback_sni, and then the matching sites, closest first.
func (s *server) lastResort(sites []*site, r request) *candidate {
	fallback := r
	fallback.name = policy.Normal(r.fallback)
	if site := s.closest(fallback.name); site != nil && fallback.name != "" {
		if c := site.best(fallback); c != nil {
			return c
		}
	}
	for _, further := range sites {
		if c := further.best(r); c != nil && !c.claim.IsUnverifiedTenant(c.Entry) {
			return c
		}
		if c := further.bestDefault(r); c != nil {
			return c
		}
	}
	return nil
}

// successor returns the new config's server at the same address, or nil if this config still runs. A
// handshake that began before a reload needs it, because the old config's globs may have closed.
func (s *server) successor() *server {
	if s.index.config == nil || s.index.config.Running.Err() == nil {
		return nil
	}
	next := scope.Value[index](s.index.config.Successor())
	if next.config == nil {
		return nil
	}
	for _, other := range next.sites().servers {
		if slices.ContainsFunc(other.http.Listen, func(address string) bool { return slices.Contains(s.http.Listen, address) }) {
			return other
		}
	}
	return nil
}
