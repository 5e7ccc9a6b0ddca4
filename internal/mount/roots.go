package mount

import (
	"bytes"
	"context"
	"crypto/x509"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// systemRoots is empty if the system has none. Nobody may add to it.
var systemRoots = sync.OnceValue(func() *x509.CertPool {
	pool, err := x509.SystemCertPool()
	if err != nil {
		return x509.NewCertPool()
	}
	return pool
})

// roots follows the CAs of a pair's trust option.
type roots struct {
	fromTrust   atomic.Pointer[x509.CertPool]
	unsubscribe func()
}

// followTrust calls redecide, which must not block, whenever the CAs change.
func (s *source) followTrust(redecide func()) {
	if s.env.Trust == nil {
		return
	}
	s.roots.unsubscribe = s.env.Trust.Subscribe(func(t *trust.Trust) {
		pool := x509.NewCertPool()
		if s.options.SystemRoots {
			pool = systemRoots().Clone()
		}
		t.AddTo(pool)
		if old := s.roots.fromTrust.Load(); !pool.Equal(old) {
			s.roots.fromTrust.Store(pool)
			if old != nil {
				redecide()
			}
		}
	})
}

func (s *source) unfollowTrust() {
	if s.roots.unsubscribe != nil {
		s.roots.unsubscribe()
	}
}

// currentRoots returns nil for a mount with no trust option.
func (s *source) currentRoots() *x509.CertPool {
	if s.env.Trust == nil && s.options.SystemRoots {
		return systemRoots()
	}
	return s.roots.fromTrust.Load()
}

// awaitTrust lets the bundle catch up before a pair from another CA is decided
// on. One Secret often brings both, and the pair must not be reported as untrusted.
func (m *Pair) awaitTrust(next *certfile.Pair) {
	served := m.served.Load().pair()
	if m.source.env.Trust == nil || served == nil || next == nil {
		return
	}
	if a, b := served.Leaf(), next.Leaf(); !bytes.Equal(a.RawIssuer, b.RawIssuer) || !bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second/2)
		defer cancel()
		m.source.env.Trust.Check(ctx, "", watch.Polled)
	}
}
