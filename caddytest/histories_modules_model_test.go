package caddytest

import (
	"fmt"
	"slices"
)

// This file says which requests get through and which streams stay when modules
// change. It goes by how a case was drawn, and reads no certificate or config.

func (r *moduleRule) accepts(p *party) bool {
	trusted := slices.Contains(r.dir.cas, p.Parent) && !slices.Contains(r.dir.revoked, p)
	return trusted && (len(r.peers) == 0 || slices.Contains(r.peers, p.name))
}

// An errand is what a client asks for.
type errand struct {
	client     *party
	listener   int
	host, path string
}

func (e errand) String() string {
	return fmt.Sprintf("%v to %s%s on listener %d", e.client, e.host, e.path, e.listener)
}

// siteFor returns the site that a server name gets at a listener, or nil.
func (m *moduleHistory) siteFor(host string, listener int) *moduleSite {
	for _, candidate := range []string{host, "*"} {
		for _, s := range m.sites {
			if s.host == candidate && s.listener == listener {
				return s
			}
		}
	}
	return nil
}

// errands returns every errand that leads to a route. The host "c" has no site of its own.
func (m *moduleHistory) errands() (errands []errand) {
	for listener := range 2 {
		for _, host := range []string{"a", "b", "c"} {
			s := m.siteFor(host, listener)
			if s == nil {
				continue
			}
			for _, r := range s.routes {
				for _, client := range m.clients {
					errands = append(errands, errand{client, listener, host, r.path})
				}
			}
		}
	}
	return errands
}

// matchers is equal for two routes if their matchers, and those above them, are equal.
func (s *moduleSite) matchers(r *moduleRoute) string {
	if r.nested {
		return fmt.Sprintf("%s %s* %[2]s/*", s.host, r.path)
	}
	return fmt.Sprintf("%s %s/*", s.host, r.path)
}

type moduleKind string

const (
	verifierModule  moduleKind = "verifier"
	handlerModule   moduleKind = "handler"
	transportModule moduleKind = "transport"
)

// A checkpoint is a place on a request's way where a module may judge a peer.
type checkpoint struct {
	kind moduleKind
	peer *party
	// errand and matchers say where the request came in, and which route it took.
	errand   errand
	matchers string
	// rules are those of the modules that were last in this place.
	rules []*moduleRule
	// vacated is set while no module is in this place.
	vacated bool
	// unchecked is set if no module was in this place when the request passed.
	unchecked bool
}

func (c *checkpoint) String() string {
	if c.vacated {
		return fmt.Sprintf("%s %v (gone)", c.kind, c.rules)
	}
	return fmt.Sprintf("%s %v", c.kind, c.rules)
}

// checkpoints returns those that a new request passes, in order, or nil if it has no route.
func (m *moduleHistory) checkpoints(e errand) (way []*checkpoint) {
	s := m.siteFor(e.host, e.listener)
	if s == nil {
		return nil
	}
	i := slices.IndexFunc(s.routes, func(r *moduleRoute) bool { return r.path == e.path })
	if i < 0 {
		return nil
	}
	r := s.routes[i]
	add := func(kind moduleKind, peer *party, rule *moduleRule) {
		c := &checkpoint{kind: kind, peer: peer, errand: e, matchers: s.matchers(r), unchecked: rule == nil}
		if rule != nil {
			c.rules = []*moduleRule{rule}
		}
		way = append(way, c)
	}
	add(verifierModule, e.client, s.verifier)
	add(handlerModule, e.client, r.handler)
	if r.transport != nil {
		add(transportModule, r.upstream, r.transport)
	}
	return way
}

// refusedBy returns the kind of the first module that refuses a new request, or "".
func refusedBy(way []*checkpoint) moduleKind {
	for _, c := range way {
		if c.admission() == mustRefuse {
			return c.kind
		}
	}
	return ""
}

// rulesAt returns the rules of the modules that are now in a checkpoint's place.
func (m *moduleHistory) rulesAt(c *checkpoint) []*moduleRule {
	if c.kind == verifierModule {
		if s := m.siteFor(c.errand.host, c.errand.listener); s != nil && s.verifier != nil {
			return []*moduleRule{s.verifier}
		}
		return nil
	}
	var sameRoute, otherRoutes []*moduleRule
	for _, s := range m.sites {
		for _, r := range s.routes {
			isSame := s.matchers(r) == c.matchers
			reachesPeer := r.transport != nil && r.upstream == c.peer
			switch {
			case c.kind == handlerModule && isSame && r.handler != nil:
				sameRoute = append(sameRoute, r.handler)
			case reachesPeer && isSame:
				sameRoute = append(sameRoute, r.transport)
			case reachesPeer:
				otherRoutes = append(otherRoutes, r.transport)
			}
		}
	}
	if len(sameRoute) > 0 {
		return sameRoute
	}
	return otherRoutes
}

// handOver gives the checkpoints of an open request to the modules of a new config.
// Where there is none, a checkpoint keeps the rules that last accepted its peer.
func (m *moduleHistory) handOver(way []*checkpoint) {
	for _, c := range way {
		rules := m.rulesAt(c)
		c.vacated = len(rules) == 0
		if c.vacated {
			continue
		}
		c.rules = rules
		// Of several transports, one that accepts the peer is enough.
		if accepting := c.accepting(); len(accepting) > 0 {
			c.rules = accepting
		}
	}
}

func (c *checkpoint) accepting() []*moduleRule {
	return slices.DeleteFunc(slices.Clone(c.rules), func(r *moduleRule) bool { return !r.accepts(c.peer) })
}

func (c *checkpoint) admission() admission {
	accepting := len(c.accepting())
	switch {
	case accepting == len(c.rules):
		return mustAdmit
	case c.unchecked:
		return mayAdmit // a module that came later need not look for requests that it never saw
	case accepting == 0:
		return mustRefuse
	}
	// Several transports accepted the peer at a reload, and any may have taken it over.
	// Since then, some of them have come to refuse it.
	return mayAdmit
}

// admissionOn is the verdict on an open request.
func admissionOn(way []*checkpoint) admission {
	verdict := mustAdmit
	for _, c := range way {
		verdict = min(verdict, c.admission())
	}
	return verdict
}
