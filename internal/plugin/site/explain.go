package site

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// maxListed bounds the other certificates, and the mounts, that an explanation lists.
const maxListed = 20

var (
	errOnDemand = errors.New("none is loaded; a real handshake would get one on demand, and explain does not")
	errChosen   = errors.New("the certificate is chosen")
)

// Explain says what each server that has a site for a name gives to a handshake.
func Explain(ctx context.Context, name string) (answers []status.Explanation) {
	x, active := scope.Value[index](scope.CommitActiveConfig()), caddy.ActiveContext()
	if active.Context == nil {
		return nil
	}
	if x.all == nil { // the config has no server mount
		module, _ := active.AppIfConfigured("tls")
		app, _ := module.(*caddytls.TLS)
		x = new(index)
		x.init(active, app, private.ActiveCache())
	}
	servers := slices.SortedFunc(slices.Values(x.sites().servers), func(a, b *server) int { return slices.Compare(a.http.Listen, b.http.Listen) })
	hasSite := func(s *server) bool { return len(s.sitesFor(nil, name)) > 0 }
	statuses := make(map[*Source][]status.Status) // servers often share their mounts
	for _, s := range servers {
		if hasSite(s) || !slices.ContainsFunc(servers, hasSite) {
			e := s.explain(ctx, name)
			e.Mounts = x.troubledMounts(cmp.Or(s.closest(name), &site{index: x}), name, statuses)
			answers = append(answers, e)
		}
	}
	return answers
}

// handshake starts a TLS handshake in memory, and aborts it once the server has chosen a certificate.
func (s *server) handshake(ctx context.Context, name string) (cert *tls.Certificate, err error) {
	near, far := net.Pipe()
	defer near.Close()
	panics.Go(func() {
		defer far.Close()
		_ = tls.Client(far, &tls.Config{ServerName: name}).HandshakeContext(ctx) // it is meant to fail
	})
	// A client that asks for an address sends no name, and is known by where it connects.
	loopback := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}
	conn := private.WithAddresses{Conn: near, Local: loopback, Remote: loopback}
	if ip := net.ParseIP(name); ip != nil {
		conn.Local = &net.TCPAddr{IP: ip}
	}
	handshakeErr := tls.Server(conn, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		p := private.PolicyFor(s.http.TLSConnPolicies, hello)
		if p == nil || p.Drop {
			return nil, errors.New("no connection policy takes the name")
		}
		config := p.TLSConfig.Clone()
		get := config.GetCertificate
		if s.index.isOnDemand(hello.ServerName) {
			get = s.wrap(p, func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
				cert, err := s.index.lookInCache(request{name: name, supports: func(cert *tls.Certificate) bool { return supports(p, hello, cert) }})
				if err != nil {
					err = errOnDemand
				}
				return cert, err
			})
		}
		config.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			cert, err = get(hello)
			return nil, errChosen
		}
		return config, nil
	}}).HandshakeContext(ctx)
	switch {
	case !errors.Is(handshakeErr, errChosen):
		return nil, handshakeErr
	case err == nil && (cert == nil || len(cert.Certificate) == 0):
		return nil, errNoCertificate
	}
	return cert, err
}

func (s *server) explain(ctx context.Context, name string) status.Explanation {
	x, own := s.index, cmp.Or(s.closest(name), &site{index: s.index})
	e := status.Explanation{Listen: s.http.Listen, Others: []status.Choice{}}
	limits := s.limitsFor(name)
	others := x.everyCandidate(own, name, limits)

	var winner *candidate
	cert, err := s.handshake(ctx, name)
	if err == nil {
		winner, err = x.candidateOf(cert, slices.Concat(others, s.defaultsFor(name, limits)))
	}
	if err != nil {
		e.Reason, e.Error = fault.Missing, fault.BriefError(err)
	} else {
		e.Served, e.Works = new(winner.describe(winner.whyServed(own, name))), true
		if f := winner.faultFor(name, limits); f != nil {
			e.Works, e.Reason, e.Error = false, f.Reason, f.Message(cmp.Or(e.Served.Path, name))
		}
	}
	for _, other := range others {
		isWinner := winner != nil && other.claim.State == winner.claim.State && other.Pair.Equal(winner.Pair)
		if !isWinner && len(e.Others) < maxListed {
			e.Others = append(e.Others, other.describe(other.whyNot(winner, own, name, limits)))
		}
	}
	return e
}

// everyCandidate returns the site's pairs for a name, then those of other mounts, and then Caddy's own.
func (x *index) everyCandidate(own *site, name string, limits keyLimits) []candidate {
	fits := func(cert *tls.Certificate) bool { return limits.fits(keyTypeOf(cert)) }
	candidates := own.candidates(name, limits, true)
	rank(candidates, fits)
	foreign := slices.DeleteFunc(x.all.candidates(name, limits, true), func(c candidate) bool { return c.isOf(own) })
	rank(foreign, fits)
	candidates = append(candidates, foreign...)
	for _, entry := range append(x.cache.Entries(name), x.cache.Entries(policy.Wildcard(name))...) {
		if c, err := x.candidateOf(&entry.Certificate, nil); err == nil && !entry.Mounted {
			candidates = append(candidates, *c)
		}
	}
	return candidates
}

// defaultsFor returns the pairs that a name may get though they do not cover it.
func (s *server) defaultsFor(name string, limits keyLimits) (candidates []candidate) {
	for _, site := range s.lookup(nil, name) {
		candidates = append(candidates, site.defaults(name, limits)...)
	}
	return candidates
}

// candidateOf finds a certificate among the mounts' pairs, or else checks it as one of Caddy's own.
func (x *index) candidateOf(cert *tls.Certificate, known []candidate) (*candidate, error) {
	chain, err := x509.ParseCertificates(slices.Concat(cert.Certificate...))
	if err != nil || len(chain) == 0 {
		return nil, cmp.Or(err, errNoCertificate)
	}
	for _, name := range certfile.Names(chain[0]) { // for fallback_sni
		known = append(known, x.all.candidates(name, keyLimits{}, true)...)
	}
	for _, c := range known {
		if c.claim.State != nil && &c.Pair.TLS.Certificate[0][0] == &cert.Certificate[0][0] {
			return &c, nil
		}
	}
	entry := policy.NewEntry(certfile.NewPair(nil, chain...))
	return &candidate{Entry: policy.Check(entry, policy.Rules{Role: status.RoleServer}, mount.SystemRoots().Roots, policy.Chain{}, time.Now())}, nil
}

// troubledMounts returns the faults of the mounts that serve a name, or that may be meant to serve it.
// statuses is a cache that is shared between calls.
func (x *index) troubledMounts(own *site, name string, statuses map[*Source][]status.Status) []status.MountFault {
	var related, unknown []status.MountFault
	sources := own.sources
	if len(sources) == 0 {
		sources = x.all.sources
	}
	for _, source := range sources {
		o := source.Options()
		if statuses[source] == nil {
			statuses[source] = x.statuses(source, true)
		}
		for _, s := range statuses[source] {
			hasName := func(c *status.Summary) bool { return c != nil && policy.Coverage(c.Names).Covers(name) }
			isSites := own.has(source.Source) && (!o.Glob || s.IsGlob())
			problem := status.MountFault{Path: s.Path, State: s.State, Reason: s.Reason, Error: s.Error}
			switch {
			case s.Reason == "":
			case isSites, hasName(s.Served), hasName(s.OnDisk), !o.Glob && o.Hosts.Covers(name), strings.Contains(s.Path, name):
				related = append(related, problem)
			case s.Served == nil && s.OnDisk == nil: // its files do not say which names they are for
				unknown = append(unknown, problem)
			}
		}
	}
	byPath := func(a, b status.MountFault) int { return cmp.Compare(a.Path, b.Path) }
	slices.SortFunc(related, byPath)
	slices.SortFunc(unknown, byPath)
	all := slices.Compact(append(append([]status.MountFault{}, related...), unknown...))
	return all[:min(len(all), maxListed)]
}
