package mount

import (
	"crypto/tls"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount/staple"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// retryPublish is the pause after a subscriber has refused a pair.
const retryPublish = time.Second

// Served is what a pair mount serves at one moment. It never changes.
type Served struct {
	Pair     *certfile.Pair
	Coverage policy.Coverage
	OCSP     staple.Result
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

// A Subscriber is given what a mount is about to serve, or nil when a glob drops
// the mount. It may be given the same value again. By returning a fault it keeps
// the old value in service for now. It must not call the mount, but for Path.
type Subscriber func(m *Pair, next *Served) *fault.Fault

// Current returns what is served, or nil. It takes no lock.
func (m *Pair) Current() *Served { return m.served.Load() }

// Offering appends what is served if it has exactly this name. It takes no lock.
func (m *Pair) Offering(list []*Served, name string) []*Served {
	if served := m.served.Load(); served != nil && served.Coverage.Has(name) {
		return append(list, served)
	}
	return list
}

// Subscribe calls f with what is served now, and then with each replacement.
// The fault is that of the first call.
func (m *Pair) Subscribe(f Subscriber) (cancel func(), first *fault.Fault) {
	return m.subscribers.add(f), m.replay(f)
}

func (m *Pair) replay(f Subscriber) *fault.Fault {
	m.mu.Lock()
	defer m.mu.Unlock()
	if served := m.served.Load(); served != nil {
		return f(m, served)
	}
	return nil
}

// publish puts next into service, or returns why it cannot. The caller holds the lock.
func (m *Pair) publish(next *Served, now time.Time) *fault.Fault {
	old := m.served.Load()
	added, dropped := m.nameChanges(old, next)
	if f := m.claim(added, now); f != nil {
		return f
	}
	for _, subscriber := range m.subscribers.all() {
		if f := (*subscriber)(m, next); f != nil {
			m.release(added)
			return f
		}
	}
	m.served.Store(next)
	m.release(dropped)
	return nil
}

// SetOCSP stores what a responder said of a pair, if that is still served.
func (m *Pair) SetOCSP(pair *certfile.Pair, result staple.Result) {
	m.mu.Lock()
	defer m.mu.Unlock()
	old := m.served.Load()
	if old.pair() != pair || m.closed {
		return
	}
	next := &Served{Pair: pair, Coverage: old.Coverage, OCSP: result}
	m.served.Store(next)
	for _, subscriber := range m.subscribers.all() {
		_ = (*subscriber)(m, next) // a locked cache gets the next result
	}
	m.decide()
}
