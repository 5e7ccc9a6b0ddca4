package mount

import (
	"bytes"
	"context"
	"crypto/x509"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// roots follows the CAs that a source's chains are verified against.
type roots struct {
	last        atomic.Pointer[joinedRoots]
	unsubscribe func()
}

type joinedRoots struct {
	*policy.Roots
	system *x509.CertPool
	trust  *trust.Trust
}

// followTrust makes the mounts decide again whenever the trust option's files change.
func (s *Source) followTrust() {
	if s.env.Trust == nil {
		return
	}
	s.roots.unsubscribe = s.env.Trust.source.subscribers.add(func(_, _ *TrustState) {
		panics.Go(func() { // this runs under the trust mount's lock, so it must not take the glob's lock
			for _, m := range s.Mounts() {
				m.reader.task.Poll()
			}
		})
	})
}

func (s *Source) unfollowTrust() {
	if s.roots.unsubscribe != nil {
		s.roots.unsubscribe()
	}
}

// currentRoots returns the CAs of the trust option, or the system's CAs if that option is not set.
func (s *Source) currentRoots() *policy.Roots {
	if s.env.Trust == nil {
		return SystemRoots().Roots
	}
	now := joinedRoots{trust: s.env.Trust.State().ForPeers}
	if s.options.SystemRoots {
		now.system = SystemRoots().Pool
	}
	if last := s.roots.last.Load(); last != nil && last.system == now.system && last.trust == now.trust {
		return last.Roots
	}
	joined := &joinedRoots{policy.NewRoots(now.system, now.trust), now.system, now.trust}
	s.roots.last.Store(joined)
	return joined.Roots
}

// awaitTrust rereads the trust bundle if next has a different issuer from the served pair. One Secret
// often delivers both the pair and the bundle, and the pair must not be reported as untrusted merely
// because it was read first.
func (m *Mount) awaitTrust(next *certfile.Pair) {
	served := m.State().Newest
	if m.source.env.Trust == nil || served == nil {
		return
	}
	if a, b := served.Pair.Leaf(), next.Leaf(); !bytes.Equal(a.RawIssuer, b.RawIssuer) || !bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second/2)
		defer cancel()
		m.source.env.Trust.Check(ctx, watch.Polled)
	}
}
