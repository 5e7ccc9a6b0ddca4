package site

import (
	"crypto/tls"
	"crypto/x509"
	"slices"
)

// This file works out which certificate a client would get, by calling [server.pick] without a
// handshake.

// A view is the answer that one server gives for a name.
type view struct {
	choice
	name string
	// fits is set if the site can use the certificate's key.
	fits bool
}

// views returns the answer of each server that uses source for a name, as seen by a client that
// supports the wanted key types. If no server does, it returns the answer from Caddy's cache.
func (x *index) views(source *Source, name string, wanted func(x509.PublicKeyAlgorithm) bool) (views []view) {
	ask := func(s *server, limits keyLimits) {
		r := request{name: name, limits: limits}
		r.supports = func(cert *tls.Certificate) bool { return limits.fits(keyTypeOf(cert)) && wanted(keyTypeOf(cert)) }
		r.askCaddy = func() (*tls.Certificate, error) { return x.lookInCache(r) }
		var c choice
		if s != nil {
			c = s.pick(r)
		} else {
			c = x.withoutSite(source, r)
		}
		views = append(views, view{c, name, c.cert == nil || limits.fits(keyTypeOf(c.cert))})
	}
	for _, s := range x.sites().servers {
		own := s.byHost[name]
		hasSiteWithoutMount := own != nil && len(own.sources) == 0
		if source.inSite && hasSiteWithoutMount || s.hasSource(name, source) {
			ask(s, s.limitsFor(name))
		}
	}
	if len(views) == 0 {
		ask(nil, x.sites().limitsFor(name))
	}
	return views
}

// hasSource reports whether any site that matches a name has a source.
func (s *server) hasSource(name string, source *Source) bool {
	return slices.ContainsFunc(s.lookup(make([]*site, 0, 3), name), func(site *site) bool { return site.has(source.Source) })
}

// withoutSite returns the certificate for a name when no site uses source for that name.
func (x *index) withoutSite(source *Source, r request) choice {
	if len(source.Tags) > 0 && !source.inSite { // a connection policy is likely to select it by its tags
		own := slices.DeleteFunc(x.all.candidates(r.name, r.limits, true), func(c candidate) bool { return c.claim.Mount.Source() != source.Source })
		if c := first(own, r); c != nil {
			return chosen(c)
		}
	}
	return (&server{index: x}).pick(r)
}

func anyKey(x509.PublicKeyAlgorithm) bool { return true }

func (c choice) leaf() *x509.Certificate {
	if c.pair != nil {
		return c.pair.Pair.Leaf()
	}
	return c.cert.Leaf
}
