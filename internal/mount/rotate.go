package mount

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// largeFiles is the size above which a mount's files are parsed under Source.large. It is many times the
// size of a usual chain and its key.
const largeFiles = 64 << 10

var errDeriving = fault.New(fault.TooLarge, "", "its key derivation, with the wait for other costly ones, takes more than %v", watch.Timeout).
	Fix("wait, or encrypt the keys with fewer iterations")

// parsedFiles are the result of a parse, and the plan for the next read.
type parsedFiles struct {
	files certfile.Parsed
	plan  layout.PairPlan
}

// update is a rotation: it parses a snapshot with no lock held, and then decides.
func (m *Mount) update(selection layout.PairSelection, snap *snapshot.Snapshot, result readResult) bool {
	m.mu.Lock()
	read := parsedFiles{m.files, m.plan}
	m.mu.Unlock()
	// Parse unchanged files again if their fault was not caused by their content, since it may have
	// cleared.
	f := read.files.Fault
	faultMayHaveCleared := f != nil && (!f.InContent() || snap.Size() == 0)
	if result.changed || faultMayHaveCleared {
		read = m.parse(selection, snap)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if m.progress.closed {
		return false
	}
	m.files, m.plan, m.progress.lastRead, m.progress.hanging = read.files, read.plan, result, false
	// A glob hides a match that has nothing to serve, such as a key file or a CA file. A match that has
	// served a pair is not hidden, since its file may just be half written.
	hidden := m.files.NoLeaf && m.pairs.Newest == nil
	if hidden {
		m.place.setFound(m, false)
	}
	m.place.setPresent(m, selection.Present && !hidden)
	m.departed = m.departed && m.place.isAbsent()
	m.decide()
	return m.progress.faulty()
}

// decide applies the rules to the files, and publishes and reports the result. The caller holds the
// mount's lock.
func (m *Mount) decide() {
	if m.progress.closed || !m.place.isShown() {
		return
	}
	now, rules := time.Now(), m.source.options.Rules
	files := m.currentFiles(now)
	onDisk, unusable := files.Pair, policy.Unusable(files, rules)
	if unusable != nil {
		onDisk = nil
	}
	m.pairs = policy.Decide(m.pairs, onDisk, rules, m.source.currentRoots(), now)
	if newest := m.pairs.Newest; newest != nil && newest.Pair.Equal(m.files.Pair) {
		m.files.Pair, m.files.Leaf = newest.Pair, nil // one copy in memory is enough
	}
	outcome := m.pairs.Outcome(m.Path(), files, unusable, now)
	outcome.Next = certfile.Soonest(now, outcome.Next, m.nextLeafDate(now))
	if m.progress.started {
		m.announce(outcome, now)
	} else {
		m.unannounced = new(outcome)
	}
}

// announce publishes and reports a decision.
func (m *Mount) announce(outcome policy.Outcome, now time.Time) {
	before := m.State().Main()
	if old := m.State(); !m.pairs.SameAs(old.Pairs) || m.departed != old.Departed {
		m.publish(&State{Mount: m, Pairs: m.pairs, Departed: m.departed})
	}
	m.reader.task.WakeAt(outcome.Next)
	m.place.setTroubled(m, outcome.Fault != nil)
	after := m.pairs.Main()
	replaced := after != nil && (before == nil || before.Pair != after.Pair)
	m.source.env.reportAll(m.progress.record(outcome, m.place.transition(replaced, before != nil), now), m.describe)
}

// publish makes a state visible to new handshakes, and then passes it to the subscribers.
func (m *Mount) publish(next *State) {
	old := m.state.Swap(next)
	m.source.env.Table.replace(old, next)
	for _, subscriber := range m.source.subscribers.all() {
		(*subscriber)(old, next)
	}
}

// refresh decides again if a date has passed or the roots have changed.
func (m *Mount) refresh(now time.Time) {
	if m.progress.due(now) || !m.pairs.VerifiedUnder(m.source.currentRoots()) {
		m.decide()
	}
}

// currentFiles returns the parsed files, or a fault while reading or parsing them hangs.
func (m *Mount) currentFiles(now time.Time) certfile.Parsed {
	switch {
	case !m.progress.hanging:
		return m.chooseLeaf(now)
	case m.parsing.Load():
		return certfile.Parsed{Fault: errDeriving}
	}
	return certfile.Parsed{Fault: errHanging}
}

// chooseLeaf picks among several leaves for the same key. It prefers a leaf with no fault and no doubt,
// then a leaf with only a doubt, then a leaf within its validity period. Among equals, the last to
// expire wins.
func (m *Mount) chooseLeaf(now time.Time) certfile.Parsed {
	if len(m.files.Others) == 0 || m.files.Pair == nil {
		return m.files
	}
	best, bestRank := m.files, 0
	for _, files := range append([]certfile.Parsed{m.files}, m.files.Others...) {
		rank := 0
		switch e := m.check(files.Pair, now); {
		case e.HasNoFaultBut(fault.NoStaple) && e.Doubt == nil:
			rank = 3
		case e.HasNoFaultBut(fault.NoStaple):
			rank = 2
		case e.InDate:
			rank = 1
		}
		if rank > bestRank {
			best, bestRank = files, rank
		}
	}
	return best
}

// nextLeafDate returns when chooseLeaf may choose differently, or the zero time.
func (m *Mount) nextLeafDate(now time.Time) (next time.Time) {
	if len(m.files.Others) == 0 || m.files.Pair == nil {
		return next
	}
	for _, files := range append([]certfile.Parsed{m.files}, m.files.Others...) {
		next = certfile.Soonest(now, next, certfile.NextDate(append(files.Pair.Issuers(), files.Pair.Leaf()), now))
	}
	return next
}

func (m *Mount) check(pair *certfile.Pair, now time.Time) *policy.Entry {
	return policy.Check(policy.NewEntry(pair), m.source.options.Rules, m.source.currentRoots(), m.pairs.LastGood, now)
}

// parse does the costly part of a rotation.
func (m *Mount) parse(selection layout.PairSelection, snap *snapshot.Snapshot) (read parsedFiles) {
	if known := m.parsed; known != nil {
		m.parsed = nil
		return *known
	}
	m.parsing.Store(true) // before the lock, so that a long wait is not blamed on the disk
	defer m.parsing.Store(false)
	if snap.Size() > largeFiles {
		m.source.large.Lock()
		defer m.source.large.Unlock()
	}
	read.files, read.plan = selection.Parse(snap)
	if read.files.Pair != nil {
		m.awaitTrust(read.files.Pair)
	}
	return read
}

// The methods below, and update, implement owner.

func (m *Mount) poll(now time.Time) bool {
	pollSystemRoots(now)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refresh(now)
	m.reader.task.WakeAt(m.progress.outcome.Next)
	return m.progress.faulty()
}

func (m *Mount) selectFiles(s *snapshot.Snapshot) layout.PairSelection {
	m.mu.Lock()
	plan := m.plan
	m.mu.Unlock()
	return plan.Read(s)
}

func (m *Mount) isWhole(selection layout.PairSelection, snap *snapshot.Snapshot, renamed string) bool {
	if !snap.File(renamed).HoldsKey() {
		return false
	}
	read := m.parse(selection, snap)
	files := read.files
	isOneFile := files.Certificate == renamed && files.Key == renamed && len(files.Chain) == 0
	if files.Pair == nil || !isOneFile {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.check(files.Pair, time.Now()).Sound() {
		return false
	}
	m.parsed = &read // for update, which comes next
	return true
}

func (m *Mount) stalled() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.progress.closed {
		m.progress.hanging = true
		m.place.setPresent(m, true)
		m.decide()
	}
}

// Panicked reports a panic in any work for the mount as a fault of the mount.
func (m *Mount) Panicked(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.progress.closed {
		m.place.setPresent(m, !m.place.isAbsent())
		m.place.setTroubled(m, m.place.found)
		m.source.env.reportAll(m.progress.recordPanic(err, m.pairs.Newest != nil), m.describe)
	}
}

func (m *Mount) watched(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.progress.watchErr = err
}
