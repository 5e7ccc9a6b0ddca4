package mount

import (
	"crypto/tls"
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Served is what a pair mount serves at one moment. It never changes.
type Served struct {
	*policy.Offer
	Mount    *Pair
	Standing Standing
	Verified bool
	// Retained are earlier pairs, which stay for the names that this one has dropped.
	Retained []*Served
}

// A Standing ranks the pairs that have a name, the best first.
type Standing uint8

// The standings. A pair that lacks some other name still works for this one.
const (
	Works Standing = iota
	Retained
	Broken
)

func (s *Served) pair() *certfile.Pair {
	if s == nil {
		return nil
	}
	return s.Pair
}

func (s *Served) leaf() *x509.Certificate {
	if s == nil {
		return nil
	}
	return s.Pair.Leaf()
}

// All returns this pair, which may be nil, and those that are retained.
func (s *Served) All() []*Served {
	if s == nil {
		return nil
	}
	return append([]*Served{s}, s.Retained...)
}

// Names returns those by which the pair is found. As in Caddy, the common name
// stands in for a certificate that has no others. Nobody may change them.
func (s *Served) Names() []string {
	if name := s.Pair.Leaf().Subject.CommonName; len(s.Pair.Leaf().DNSNames) == 0 && policy.IsHostName(name) {
		return append(slices.Clip(s.Coverage), strings.ToLower(name))
	}
	return s.Coverage
}

// IsUnverifiedTenant reports whether the pair is a glob's, and no CA vouches for it.
func (s *Served) IsUnverifiedTenant() bool { return s.Mount.group.glob != nil && !s.Verified }

// Certificate returns the pair with its staple.
func (s *Served) Certificate() *tls.Certificate {
	if s.OCSP.Staple == nil {
		return &s.Pair.TLS
	}
	cert := s.Pair.TLS
	cert.OCSPStaple = s.OCSP.Staple
	return &cert
}

// Current returns what is served, or nil. It takes no lock.
func (m *Pair) Current() *Served { return m.served.Load() }

// ToStaple returns the pairs whose responder may be asked: the served ones, and
// one that waits for its staple. It takes no lock.
func (m *Pair) ToStaple() (offers []*policy.Offer) {
	for _, served := range m.Current().All() {
		if !served.IsUnverifiedTenant() {
			offers = append(offers, served.Offer)
		}
	}
	if waiting := m.awaitsStaple.Load(); waiting != nil {
		offers = append(offers, waiting)
	}
	return offers
}

// Subscribe calls f now if the mount serves a pair, and then whenever Current or
// ToStaple has changed, or what is to be remembered. f must be quick, and may call
// only those two and Path.
func (m *Pair) Subscribe(f func(*Pair)) (cancel func()) {
	cancel = m.group.subscribers.add(f)
	m.replay(f)
	return cancel
}

func (m *Pair) replay(f func(*Pair)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.Current() != nil {
		f(m)
	}
}

// SetOCSP stores what a responder said of a pair, if the mount still has that.
func (m *Pair) SetOCSP(pair *certfile.Pair, ocsp policy.OCSP) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.offers.edit(func(o *policy.Offer) *policy.Offer {
		if o.Pair != pair {
			return o
		}
		return &policy.Offer{Pair: pair, Coverage: o.Coverage, Paths: o.Paths, OCSP: ocsp}
	})
	m.decide()
}

// ErrCacheLocked is the fault of a mount whose pair is not in Caddy's cache yet.
var ErrCacheLocked = fault.New(fault.CacheLocked, "", "Caddy's certificate cache stays locked, so only the mount's own sites get the new pair").
	Fix("check that Caddy's storage answers, and restart Caddy if this lasts")

// SetCacheLocked says whether the cache lags behind what is served.
func (m *Pair) SetCacheLocked(locked bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.cacheLocked = locked
	m.decide()
}

// Check says whether the pair works for one name on a server, where the name may
// be another site's.
func (s *Served) Check(name string, keyFits func(string, *x509.Certificate) bool, now time.Time) policy.Verdict {
	m := s.Mount
	m.mu.Lock()
	defer m.mu.Unlock()
	d := m.demands()
	d.KeyFits = keyFits
	d.Allow = slices.DeleteFunc(slices.Clone(d.Allow), func(r fault.Reason) bool { return r == fault.LostName })
	if s.Standing == Retained {
		d.LastGood = policy.LastGood{}
	}
	v := policy.Check(s.Offer, d.ForName(name), now)
	if m.offers.bootstrap != nil {
		v.Faults = slices.Insert(v.Faults, 0, fault.New(fault.Temporary, "", "this is the self-signed bootstrap certificate").Fix("deliver a real one"))
	}
	return v
}
