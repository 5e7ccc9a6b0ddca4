package mount

import (
	"crypto/tls"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Served is what a pair mount serves at one moment. It never changes.
type Served struct {
	Pair     *certfile.Pair
	Coverage policy.Coverage
	OCSP     OCSP
}

// OCSP is what a responder has said of a certificate. The zero value is nothing.
type OCSP struct {
	// Staple is an unexpired response that says "good", or nil.
	Staple []byte
	// Revoked holds until a later response says "good".
	Revoked bool

	ThisUpdate, Expires time.Time
}

func newServed(pair *certfile.Pair) *Served {
	return &Served{Pair: pair, Coverage: policy.CoverageOf(pair.Leaf())}
}

func (s *Served) pair() *certfile.Pair {
	if s == nil {
		return nil
	}
	return s.Pair
}

// Names returns the names by which CertMagic finds the pair. Nobody may change them.
func (s *Served) Names() []string {
	if name := s.Pair.Leaf().Subject.CommonName; name == "" || s.Coverage.Has(name) {
		return s.Coverage
	}
	return certfile.Names(s.Pair.Leaf())
}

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

// AppendByName appends what is served if it has exactly this name. It takes no lock.
func (m *Pair) AppendByName(list []*Served, name string) []*Served {
	if served := m.served.Load(); served != nil && served.Coverage.Has(name) {
		return append(list, served)
	}
	return list
}

// Subscribe calls f now if the mount serves a pair, and then whenever Current has
// changed. f must be quick, and may call only Current and Path.
func (m *Pair) Subscribe(f func(*Pair)) (cancel func()) {
	cancel = m.source.subscribers.add(f)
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

// SetOCSP stores what a responder said of a pair, if that is still served.
func (m *Pair) SetOCSP(pair *certfile.Pair, ocsp OCSP) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if old := m.Current(); old.pair() == pair && !m.state.closed {
		m.store(&Served{Pair: pair, Coverage: old.Coverage, OCSP: ocsp})
		m.tell()
		m.decide()
	}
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
