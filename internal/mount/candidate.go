package mount

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A leafChoice is one of the leaves that the files have for their key, or their fault.
type leafChoice struct {
	certfile.Parsed
	offer *policy.Offer
}

// parse does the costly part of a rotation, under no lock of the mount.
func (m *Pair) parse(selection layout.PairSelection, snap *snapshot.Snapshot) ([]leafChoice, layout.PairPlan) {
	if known := m.parsed; known != nil {
		m.parsed = nil
		return known.leaves, known.plan
	}
	m.parsing.Store(true) // before the lock, so that a long wait is not blamed on the disk
	defer m.parsing.Store(false)
	if m.group.glob != nil && snap.Size() > largeFiles {
		m.group.glob.large.Lock()
		defer m.group.glob.large.Unlock()
	}
	parsed, plan := selection.Parse(snap)
	if parsed.Pair == nil {
		return []leafChoice{{Parsed: parsed}}, plan
	}
	m.awaitTrust(parsed.Pair)
	var leaves []leafChoice
	for _, p := range append([]certfile.Parsed{parsed}, parsed.Others...) {
		p.Others = nil
		leaves = append(leaves, leafChoice{p, policy.NewOffer(p.Pair, m.group.currentRoots())})
	}
	return leaves, plan
}

func (m *Pair) isWhole(selection layout.PairSelection, snap *snapshot.Snapshot, renamed string) bool {
	if !snap.File(renamed).HoldsKey() {
		return false
	}
	leaves, plan := m.parse(selection, snap)
	c := leaves[0]
	if c.Pair == nil || c.Certificate != renamed || c.Key != renamed || len(c.Chain) > 0 {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !policy.Check(c.offer, new(m.demands()), time.Now()).Works() {
		return false
	}
	m.parsed = &parsedFiles{leaves, plan}
	return true
}

// parsedFiles spare update the work that isWhole has done.
type parsedFiles struct {
	leaves []leafChoice
	plan   layout.PairPlan
}

// setCandidate keeps a pair that the mount has already, and with it its staple.
func (m *Pair) setCandidate(c leafChoice) {
	for _, known := range []*policy.Offer{m.offers.candidate, m.offers.served} {
		if known != nil && known.Pair.Equal(c.Pair) && (known == m.offers.served || known.Pair.AwaitsIssuer() == c.Pair.AwaitsIssuer()) {
			c.offer, c.Pair, c.Leaf = known, known.Pair, known.Pair.Leaf()
		}
	}
	m.candidate, m.offers.candidate = c.Parsed, c.offer
}

// chooseLeaf makes a candidate of the leaf that works and ends last, where there
// are several. It returns when that may change.
func (m *Pair) chooseLeaf(now time.Time) (next time.Time) {
	if len(m.leaves) == 0 {
		return next
	}
	demands, best, bestRank := m.demands(), 0, 0
	for i, c := range m.leaves {
		v := policy.Check(c.offer.Under(m.group.currentRoots()), &demands, now)
		next = certfile.Soonest(now, next, v.Next)
		rank := 0
		if v.WorksBut(fault.NoStaple) {
			rank = 2
		} else if v.InDate {
			rank = 1
		}
		if rank > bestRank {
			best, bestRank = i, rank
		}
	}
	m.setCandidate(m.leaves[best])
	return next
}
