package mount

import (
	"crypto/x509"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
)

// notes are what handshakes record for a trust mount. They have their own lock, so that a handshake
// never waits for a decision.
type notes struct {
	lastRefusal atomic.Pointer[status.Refusal]

	mu        sync.Mutex
	presented []*x509.Certificate
}

// NotePresented records the CAs of a verified peer. The mount's next poll uses them to check the
// signatures of CRLs, for status and storage. CAs beyond trust.MaxNoted are dropped.
func (m *Trust) NotePresented(cas []*x509.Certificate) {
	n := &m.notes
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, ca := range cas {
		if len(n.presented) < trust.MaxNoted && !slices.ContainsFunc(n.presented, ca.Equal) {
			n.presented = append(n.presented, ca)
		}
	}
}

// NoteRefusal records a refused peer for the mount's status.
func (m *Trust) NoteRefusal(r status.Refusal) { m.notes.lastRefusal.Store(&r) }

// hasNews drops the presented CAs that known has noted already, and reports whether any are left.
// known may be nil.
func (n *notes) hasNews(known *trust.Trust) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	if known != nil {
		n.presented = slices.DeleteFunc(n.presented, known.HasNoted)
	}
	return len(n.presented) > 0
}

func (n *notes) take() (presented []*x509.Certificate) {
	n.mu.Lock()
	defer n.mu.Unlock()
	presented, n.presented = n.presented, nil
	return presented
}
