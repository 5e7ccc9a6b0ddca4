package site

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxOthers bounds the certificates that an explanation lists beside the served one.
const maxOthers = 20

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
		x = &index{cache: private.ActiveCache(), servers: make(map[*caddyhttp.Server]*serverSites)}
		x.all = &site{index: x}
		module, _ := active.AppIfConfigured("tls")
		x.tls, _ = module.(*caddytls.TLS)
		x.indexOtherServers(active)
	}
	servers := slices.SortedFunc(maps.Keys(x.servers), func(a, b *caddyhttp.Server) int { return slices.Compare(a.Listen, b.Listen) })
	hasSite := func(server *caddyhttp.Server) bool { return len(x.servers[server].sitesFor(nil, name)) > 0 }
	for _, server := range servers {
		if hasSite(server) || !slices.ContainsFunc(servers, hasSite) {
			answers = append(answers, x.explain(ctx, server, name))
		}
	}
	return answers
}

// choice begins a handshake in memory, and ends it once the server has chosen.
func (x *index) choice(ctx context.Context, server *caddyhttp.Server, name string) (cert *tls.Certificate, err error) {
	near, far := net.Pipe()
	defer near.Close()
	go func() {
		defer far.Close()
		_ = tls.Client(far, &tls.Config{ServerName: name}).HandshakeContext(ctx) // it is meant to fail
	}()
	// A client that asks for an address sends no name, and is known by where it connects.
	loopback := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}
	conn := private.WithAddresses{Conn: near, Local: loopback, Remote: loopback}
	if ip := net.ParseIP(name); ip != nil {
		conn.Local = &net.TCPAddr{IP: ip}
	}
	handshakeErr := tls.Server(conn, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		p := private.PolicyFor(server.TLSConnPolicies, hello)
		if p == nil || p.Drop {
			return nil, errors.New("no connection policy takes the name")
		}
		config := p.TLSConfig.Clone()
		get := config.GetCertificate
		if x.isOnDemand(hello.ServerName) {
			get = x.servers[server].wrap(p, x.onlyCached(cmp.Or(hello.ServerName, name)))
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
		return nil, errors.New("no certificate is available")
	}
	return cert, err
}

// onlyCached stands in for Caddy's lookup where that would obtain or renew a certificate.
func (x *index) onlyCached(name string) getCertificate {
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		var choices []certmagic.Certificate
		for _, entry := range x.cached(name) {
			choices = append(choices, certmagic.Certificate{Certificate: entry.Certificate})
		}
		if len(choices) == 0 {
			return nil, errOnDemand
		}
		cert, err := certmagic.DefaultCertificateSelector(hello, choices)
		return &cert.Certificate, err
	}
}

func (x *index) explain(ctx context.Context, server *caddyhttp.Server, name string) status.Explanation {
	e, sites := status.Explanation{Listen: server.Listen, Others: []status.Choice{}}, x.servers[server]
	own := cmp.Or(sites.closest(name), &site{index: x})
	var winner *candidate
	cert, err := x.choice(ctx, server, name)
	if err == nil {
		winner, err = x.candidateOf(cert, own, sites, name)
	}
	if err != nil {
		e.Reason, e.Error = fault.Missing, fault.BriefError(err)
	} else {
		e.Served, e.Works = new(winner.describe(winner.whyServed(own, name))), winner.Works()
		if !e.Works {
			e.Reason, e.Error = winner.Faults[0].Reason, winner.Faults[0].Message(cmp.Or(e.Served.Path, name))
		}
	}

	var others []*candidate
	for _, served := range slices.Concat(x.all.ranked(name), x.all.ranked(policy.Wildcard(name))) {
		if len(others) <= maxOthers {
			others = append(others, &candidate{served.Offer, served.Check(name, sites.keyFits, time.Now()), served})
		}
	}
	for _, entry := range x.cached(name) {
		if other, err := foreignCandidate(&entry.Certificate, sites, name); err == nil && !entry.Mounted {
			others = append(others, other)
		}
	}
	for _, other := range others {
		if winner == nil || other.served != winner.served || !other.Pair.Equal(winner.Pair) {
			e.Others = append(e.Others, other.describe(other.whyNot(winner, own, name)))
		}
	}
	return e
}

// A candidate is a certificate and the verdict on it for one name.
type candidate struct {
	*policy.Offer
	policy.Verdict
	served *mount.Served // nil for one of Caddy's own
}

// candidateOf finds the mount that a certificate came from, if any.
func (x *index) candidateOf(cert *tls.Certificate, own *site, sites *serverSites, name string) (*candidate, error) {
	names := []string{name, policy.Wildcard(name)}
	if cert.Leaf != nil {
		names = append(names, certfile.Names(cert.Leaf)...)
	}
	for _, s := range []*site{own, x.all} {
		for _, known := range names {
			if i := slices.IndexFunc(s.ranked(known), func(served *mount.Served) bool { return served.Pair.Leaf() == cert.Leaf }); i >= 0 {
				served := s.ranked(known)[i]
				return &candidate{served.Offer, served.Check(name, sites.keyFits, time.Now()), served}, nil
			}
		}
	}
	return foreignCandidate(cert, sites, name)
}

func foreignCandidate(cert *tls.Certificate, sites *serverSites, name string) (*candidate, error) {
	chain, err := x509.ParseCertificates(slices.Concat(cert.Certificate...))
	if err != nil || len(chain) == 0 {
		return nil, cmp.Or(err, errors.New("no certificate is available"))
	}
	offer := &policy.Offer{Pair: certfile.NewPair(nil, chain...), Coverage: policy.CoverageOf(chain[0]), Paths: mount.SystemRoots().Roots.Verify(chain[0], chain[1:])}
	demands := policy.Demands{Role: status.RoleServer, KeyFits: sites.keyFits}
	return &candidate{Offer: offer, Verdict: policy.Check(offer, demands.ForName(name), time.Now())}, nil
}

func (c *candidate) describe(why string) status.Choice {
	choice := status.Choice{Summary: certfile.SummarizePair(c.Pair), Why: why}
	choice.NotAfter = c.NotAfter
	if c.served != nil {
		choice.Path = fault.Printable(c.served.Mount.Path())
	}
	return choice
}

func (c *candidate) isOf(s *site) bool { return c.served != nil && s.has(c.served.Mount.Group()) }

func (c *candidate) whyServed(own *site, name string) string {
	how := "has the name"
	if !c.Coverage.Covers(name) {
		how = "is the default, since nothing has the name"
	} else if !c.Coverage.Has(name) {
		how = "has a wildcard for the name"
	}
	switch {
	case c.served == nil:
		return "Caddy manages or has loaded it, and it " + how
	case c.served.Standing == mount.Retained:
		return "it is its mount's earlier certificate, and " + how
	case c.isOf(own):
		return "it is a mount of the site, and " + how
	}
	return "it is in Caddy's cache, and " + how
}

// whyNot names the first rule by which the winner, which may be nil, comes ahead.
func (c *candidate) whyNot(winner *candidate, own *site, name string) string {
	switch {
	case !c.Works():
		return fmt.Sprintf("it does not work (%s)", c.Faults[0].Reason)
	case c.served != nil && !c.isOf(own) && (winner == nil || winner.isOf(own) || c.served.IsUnverifiedTenant()):
		return "it is no mount of the site"
	case winner == nil:
		return "the site's connection policy does not select it"
	case c.served != nil && isDoubtful(c.served) && winner.Verified:
		return "it is from a glob, and no trusted CA vouches for it"
	case c.served != nil && c.served.Standing == mount.Retained:
		return "it is its mount's earlier certificate"
	case c.served == nil && winner.served != nil:
		return "a mount comes before Caddy's own"
	case winner.Coverage.Has(name) && !c.Coverage.Has(name):
		return "the exact name comes before a wildcard"
	case c.Pair.Leaf().PublicKeyAlgorithm != winner.Pair.Leaf().PublicKeyAlgorithm:
		return "it is for clients that need its type of key"
	case c.served != nil && winner.served != nil && c.served.Mount.Group() == winner.served.Mount.Group():
		return "the other served the name first"
	}
	return "it comes later in the config"
}
