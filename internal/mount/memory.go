package mount

import (
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
)

// A Memory is what a restart needs to decide on a mount as before.
type Memory struct {
	LastGood policy.LastGood
	// Pair is the last good one with its key, or nil.
	Pair *certfile.Pair
}

// Memory returns what is to be stored, and whether it has recalled all that was. Its
// pair is nil unless that is served and works.
func (m *Pair) Memory() (memory Memory, recalled bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	memory.LastGood = m.lastGood
	if m.works {
		memory.Pair = m.Current().pair()
	}
	return memory, m.recalled
}

// Recall gives the mount what was stored, or with complete false what could be read
// of that. If storage answered late, the mount has decided without it, and decides again.
func (m *Pair) Recall(stored Memory, complete bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.recalled = complete
	if stored.LastGood.Leaf != nil {
		m.lastGood, m.beforeUse = stored.LastGood, nil
		if !m.state.started && m.group.options.Role == status.RoleServer {
			m.presumedHosts = policy.CoverageOf(m.lastGood.Leaf)
		}
		m.decide()
	}
	if stored.Pair != nil && !m.works {
		m.offers.served, m.offers.bootstrap = policy.NewOffer(stored.Pair, m.group.currentRoots()), nil
		m.setCandidate(leafChoice{m.candidate, m.offers.candidate})
		m.decide()
	}
}

// A checkpoint is what a mount had when its config began to load. A pair that seems
// to work until the sites are known must not displace that.
type checkpoint struct {
	served   *policy.Offer
	retained []*policy.Offer
	lastGood policy.LastGood
}

// revert goes back to the checkpoint, if any. It is called with the lock held.
func (m *Pair) revert() {
	c, o := m.beforeUse, &m.offers
	if c == nil {
		return
	}
	m.lastGood = c.lastGood
	if c.served != nil && c.served.Pair != o.served.Pair {
		o.served, o.retained = c.served.Under(m.group.currentRoots()), c.retained
	}
}

// Reserved returns the names of the last good pair that the mount does not serve.
func (m *Pair) Reserved() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.works || m.lastGood.Leaf == nil {
		return nil
	}
	var served policy.Coverage
	if m.Current() != nil {
		served = m.Current().Coverage
	}
	return policy.CoverageOf(m.lastGood.Leaf).Without(served)
}
