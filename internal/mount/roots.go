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
)

// roots follows the CAs that a group's chains are verified against.
type roots struct {
	last        atomic.Pointer[joinedRoots]
	unsubscribe func()
}

type joinedRoots struct {
	*policy.Roots
	system *x509.CertPool
	trust  *trust.Trust
}

// followTrust calls redecide, which must not block, whenever the trust option's files change.
func (g *Group) followTrust(redecide func()) {
	if g.env.Trust != nil {
		g.roots.unsubscribe = g.env.Trust.subscribers.add(func(*trust.Trust) { redecide() })
	}
}

func (g *Group) unfollowTrust() {
	if g.roots.unsubscribe != nil {
		g.roots.unsubscribe()
	}
}

// currentRoots returns those of the trust option, or without that the system's.
func (g *Group) currentRoots() *policy.Roots {
	if g.env.Trust == nil {
		return SystemRoots().Roots
	}
	now := joinedRoots{trust: g.env.Trust.Current()}
	if g.options.SystemRoots {
		now.system = SystemRoots().Pool
	}
	if last := g.roots.last.Load(); last != nil && last.system == now.system && last.trust == now.trust {
		return last.Roots
	}
	joined := &joinedRoots{policy.NewRoots(now.system, now.trust), now.system, now.trust}
	g.roots.last.Store(joined)
	return joined.Roots
}

// rootsChanged reports whether a pair of the mount was verified against other CAs.
func (m *Pair) rootsChanged() bool {
	roots, o := m.group.currentRoots(), &m.offers
	return o.served != nil && !o.served.Paths.From(roots) || o.candidate != nil && !o.candidate.Paths.From(roots)
}

// awaitTrust lets the bundle catch up before a pair from another CA is decided
// on. One Secret often brings both, and the pair must not be reported as untrusted.
func (m *Pair) awaitTrust(next *certfile.Pair) {
	served := m.served.Load().pair()
	if m.group.env.Trust == nil || served == nil {
		return
	}
	if a, b := served.Leaf(), next.Leaf(); !bytes.Equal(a.RawIssuer, b.RawIssuer) || !bytes.Equal(a.AuthorityKeyId, b.AuthorityKeyId) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second/2)
		defer cancel()
		m.group.env.Trust.Check(ctx, "", watch.Polled)
	}
}
