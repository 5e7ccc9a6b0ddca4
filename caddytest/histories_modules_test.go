package caddytest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file draws the sites, routes and modules of a case, and what a reload changes.

// A moduleRule is the options of one module. It never changes, and nil stands for no module.
type moduleRule struct {
	dir   *trustDir
	peers []string
}

func (r *moduleRule) String() string {
	if r == nil {
		return "none"
	}
	return fmt.Sprint(r.dir.label, r.peers)
}

type moduleSite struct {
	// host is the first label of its name, which may be a wildcard.
	host string
	// listener is 0 or 1, for the two addresses that Caddy listens on.
	listener int
	verifier *moduleRule
	routes   []*moduleRoute
}

type moduleRoute struct {
	path string
	// nested puts the route below one more matcher, which changes no request's way.
	nested  bool
	handler *moduleRule
	// With no transport, the route leads to a plain backend and not to its upstream.
	transport *moduleRule
	upstream  *party
}

// A moduleHistory is one case: sites whose modules change while streams are open.
type moduleHistory struct {
	*rand.Rand
	seed               uint64
	dir                string
	cas                []*pki.Cert
	clients, upstreams []*party
	dirs               []*trustDir
	sites              []*moduleSite
	streams            []*watchedStream
	story              strings.Builder
}

var (
	moduleHosts = []string{"a", "b", "*"}
	modulePaths = []string{"/x", "/y", "/z"}
	modulePeers = [][]string{nil, nil, {"red.test"}, {"blue.test"}, {"red.test", "blue.test"}}
)

func (m *moduleHistory) note(format string, args ...any) { fmt.Fprintf(&m.story, format+"\n", args...) }

func (m *moduleHistory) name(host string) string { return fmt.Sprintf("%s.case%d.test", host, m.seed) }

// drawModuleHistory calls serve for each upstream, to start it and learn its URL.
func drawModuleHistory(seed uint64, dir string, serve func(*pki.Cert) string) *moduleHistory {
	x, y := pki.NewCA("X"), pki.NewCA("Y")
	m := &moduleHistory{
		Rand: rand.New(rand.NewPCG(seed, 4)), seed: seed, dir: fmt.Sprint(dir, "/", seed), cas: []*pki.Cert{x, y},
		clients:   []*party{newParty(x, "red.test"), newParty(x, "blue.test"), newParty(y, "red.test"), newParty(y, "blue.test")},
		upstreams: []*party{newParty(x, "red.test"), newParty(x, "blue.test"), newParty(y, "red.test")},
	}
	for _, upstream := range m.upstreams {
		upstream.url = serve(upstream.Cert)
	}
	m.toggleSite("a")
	m.toggleSite(oneOf(m.Rand, []string{"b", "*"}))
	return m
}

// drawRule often shares a directory with other modules, whose peers may differ.
func (m *moduleHistory) drawRule() *moduleRule {
	rule := &moduleRule{peers: oneOf(m.Rand, modulePeers)}
	switch kind := m.IntN(12); {
	case kind < 2:
		return nil
	case kind < 8 && len(m.dirs) > 0:
		rule.dir = oneOf(m.Rand, m.dirs)
	case kind == 8:
		rule.dir = m.newDir([]*pki.Cert{oneOf(m.Rand, m.cas)}, nil)
	default:
		rule.dir = m.newDir(m.cas, nil)
	}
	return rule
}

// toggleSite adds a site, or removes it unless it is the last one.
func (m *moduleHistory) toggleSite(host string) {
	i := slices.IndexFunc(m.sites, func(s *moduleSite) bool { return s.host == host })
	switch {
	case i < 0:
		s := &moduleSite{host: host, verifier: m.drawRule()}
		m.toggleRoute(s, modulePaths[0])
		m.toggleRoute(s, oneOf(m.Rand, modulePaths))
		m.sites = append(m.sites, s)
	case len(m.sites) > 1:
		m.sites = slices.Delete(m.sites, i, i+1)
	}
}

// toggleRoute adds a route, or removes it unless it is the site's last one.
func (m *moduleHistory) toggleRoute(s *moduleSite, path string) {
	i := slices.IndexFunc(s.routes, func(r *moduleRoute) bool { return r.path == path })
	switch {
	case i < 0:
		s.routes = append(s.routes, &moduleRoute{path: path, handler: m.drawRule(), transport: m.drawRule(), upstream: oneOf(m.Rand, m.upstreams)})
	case len(s.routes) > 1:
		s.routes = slices.Delete(s.routes, i, i+1)
	}
}

// slots returns each field of the config that can hold a module.
func (m *moduleHistory) slots() (slots []**moduleRule) {
	for _, s := range m.sites {
		slots = append(slots, &s.verifier)
		for _, r := range s.routes {
			slots = append(slots, &r.handler, &r.transport)
		}
	}
	return slots
}

// edit makes one change to the config.
func (m *moduleHistory) edit() {
	s := oneOf(m.Rand, m.sites)
	r := oneOf(m.Rand, s.routes)
	slot := oneOf(m.Rand, []**moduleRule{&s.verifier, &r.handler, &r.transport})
	switch m.IntN(12) {
	case 0:
		m.toggleSite(oneOf(m.Rand, moduleHosts))
	case 1:
		m.toggleRoute(s, oneOf(m.Rand, modulePaths))
	case 2:
		s.listener = 1 - s.listener
	case 3:
		r.nested = !r.nested
	case 4:
		r.upstream = oneOf(m.Rand, m.upstreams)
	case 5:
		other := oneOf(m.Rand, m.slots())
		*slot, *other = *other, *slot
	case 6:
		*slot = nil
	case 7:
		m.moveDir(*slot)
	case 8, 9:
		if rule := *slot; rule != nil {
			*slot = &moduleRule{dir: rule.dir, peers: oneOf(m.Rand, modulePeers)}
		}
	default:
		*slot = m.drawRule()
	}
}

// moveDir gives every module that shares a rule's directory the same files under another path.
func (m *moduleHistory) moveDir(rule *moduleRule) {
	if rule == nil {
		return
	}
	moved := m.newDir(rule.dir.cas, rule.dir.revoked)
	for _, slot := range m.slots() {
		if old := *slot; old != nil && old.dir == rule.dir {
			*slot = &moduleRule{dir: moved, peers: old.peers}
		}
	}
}

// reorder changes no request's way, since no two sites or routes have the same matcher.
func (m *moduleHistory) reorder() {
	shuffle(m.Rand, m.sites)
	for _, s := range m.sites {
		shuffle(m.Rand, s.routes)
	}
}

func (m *moduleHistory) noteConfig() {
	for _, s := range m.sites {
		m.note("site %s on listener %d: verifier %v", s.host, s.listener, s.verifier)
		for _, r := range s.routes {
			m.note("  %s: handler %v, transport %v to %v", s.matchers(r), r.handler, r.transport, r.upstream)
		}
	}
}
