package mount

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Pair is a mount of a certificate and its key.
type Pair struct {
	group        *Group
	reader       reader[layout.PairSelection]
	served       atomic.Pointer[Served]
	awaitsStaple atomic.Pointer[policy.Offer]
	parsing      atomic.Bool
	parsed       *parsedFiles // only the reader uses it
	// absentAt is the time of the last read, if the path led to no directory.
	absentAt atomic.Pointer[time.Time]

	mu        sync.Mutex
	state     state
	member    membership
	plan      layout.PairPlan // only the reader changes it
	candidate certfile.Parsed
	leaves    []leafChoice // nil unless the key has several
	offers    offers
	lastGood  policy.LastGood
	// beforeUse is nil unless the mount has decided without knowing its sites.
	beforeUse *checkpoint
	// presumedHosts stand in at a start for the other sites that may live on it.
	presumedHosts []string
	// recalled is set once storage has answered.
	recalled bool
	// notAfter, works and ready are from the verdict on what is served.
	notAfter     time.Time
	works, ready bool
	cacheLocked  bool
	// awaited are the names that it waits for in the table.
	awaited []string
	// lastNameWarnings are those of the last decision.
	lastNameWarnings []string
}

// offers are the pairs of a mount. Any may be nil.
type offers struct {
	candidate, served *policy.Offer
	bootstrap         *policy.Offer // served until there is a real pair
	retained          []*policy.Offer
}

// edit replaces each offer by what f makes of it.
func (o *offers) edit(f func(*policy.Offer) *policy.Offer) {
	same := o.candidate == o.served
	o.retained = slices.Clone(o.retained)
	all := []**policy.Offer{&o.candidate, &o.served, &o.bootstrap}
	for i := range o.retained {
		all = append(all, &o.retained[i])
	}
	for _, offer := range all {
		if *offer != nil {
			*offer = f(*offer)
		}
	}
	if same {
		o.candidate = o.served
	}
}

// NewPair returns a mount that is yet to start. It inherits from old, which may
// be nil and otherwise has the same key.
func NewPair(env Env, options PairOptions, old *Pair) *Pair {
	g := newGroup(env, options, nil, 1, old.Group())
	m := g.newPair(options.Path, old)
	g.followTrust(m.reader.task.Wake)
	return m
}

func (g *Group) newPair(path string, old *Pair) *Pair {
	o := &g.options
	m := &Pair{group: g, plan: layout.PairPlan{PairConfig: g.files}, candidate: certfile.Parsed{Fault: errUnread}}
	m.member.found = g.glob == nil
	m.reader = reader[layout.PairSelection]{owner: m, path: path, timing: &o.Timing}
	m.reader.task = g.env.Hub.NewTask(g.pool, &m.reader, o.Period(), nil)
	if old != nil {
		old.mu.Lock()
		defer old.mu.Unlock()
		if old.offers.bootstrap == nil || o.Bootstrap {
			m.inherit(old)
		}
	}
	m.reader.digest = m.state.lastRead.digest
	return m
}

func (m *Pair) inherit(old *Pair) {
	m.state.inherit(&old.state)
	m.plan, m.candidate, m.offers, m.lastGood, m.member.found = old.plan, old.candidate, old.offers, old.lastGood, old.member.found
	m.leaves, m.recalled = old.leaves, old.recalled
	m.adoptConfig()
	if leaf := cmp.Or(old.Current().leaf(), old.lastGood.Leaf); leaf != nil && !m.group.options.Fits(leaf) {
		m.offers.served, m.offers.retained, m.lastGood, m.recalled = nil, nil, policy.LastGood{}, false
		m.state.history = history{}
	} else if before := old.Current(); before != nil {
		// It stands beside its predecessor in the table, so that a reload moves no name.
		served := *before
		served.Mount, served.Retained = m, nil
		m.served.Store(&served)
		m.group.env.Table.update(before, &served, true)
	}
}

// Group returns that of the mount, which may be nil.
func (m *Pair) Group() *Group {
	if m == nil {
		return nil
	}
	return m.group
}

// SetUse tells the mount of its config's sites.
func (m *Pair) SetUse(use Use) { m.group.setUse(use, m) }

// Wake has the mount read its files.
func (m *Pair) Wake() { m.reader.task.Wake() }

// Path returns the mount's directory or file.
func (m *Pair) Path() string { return m.reader.path }

// Start reads the mount and begins to serve it. If there is nothing to serve it
// returns a *StartError, and can then be closed, or started degraded.
func (m *Pair) Start() error {
	m.reader.task.Start()
	watch.Check(context.Background(), watch.Requested, m.reader.task)
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.decision(time.Now()); d.Serve == nil {
		return &StartError{Path: m.Path(), Fault: d.Fault}
	}
	m.start()
	return nil
}

// StartDegraded lets the mount decide and report, whether or not it has a pair to serve.
func (m *Pair) StartDegraded() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.start()
}

func (m *Pair) start() {
	m.state.started, m.member.arrived = true, !m.member.found
	m.decide()
	if m.state.faulty() || !m.member.found {
		// The first read may not have finished, and a faulty mount watches more files.
		m.reader.task.Poll()
	}
}

// SetBootstrap sets the bootstrap certificate, unless the mount has had a real one.
func (m *Pair) SetBootstrap(bootstrap *certfile.Pair) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.offers.served == nil {
		m.offers.bootstrap = policy.NewOffer(bootstrap, m.group.currentRoots())
		m.decide()
	}
}

// Served returns the pair that is served, and whether it is a bootstrap certificate.
func (m *Pair) Served() (pair *certfile.Pair, bootstrap bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.served.Load().pair(), m.state.outcome.State == status.Bootstrap
}

// Check implements registry.Source.
func (m *Pair) Check(ctx context.Context, path string, cause watch.Cause) {
	if m.group.options.MountKey().Status().Matches(path) {
		watch.Check(ctx, cause, m.reader.task)
	}
}

// Statuses implements registry.Source.
func (m *Pair) Statuses() []status.Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.state.started || !m.member.found {
		return nil
	}
	m.refresh(time.Now())
	return []status.Status{m.describe()}
}

// Probe implements registry.Source.
func (m *Pair) Probe() []status.Status { return m.Statuses() }

// Close implements registry.Source. The mount keeps its last pair.
func (m *Pair) Close() {
	if m.group.glob == nil {
		m.group.unfollowTrust()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.state.closed {
		m.group.env.Table.stopWaiting(m)
		m.group.env.Table.update(m.Current(), nil, false)
	}
	m.state.closed = true
	m.reader.task.Close()
}

func (m *Pair) key() Key {
	return Key{Role: m.group.options.Role, Path: m.Path(), File: cmp.Or(m.group.options.Certificate, m.plan.Picked())}
}

func (m *Pair) describe() status.Status {
	s, served := m.state.status(m.key()), m.served.Load().pair()
	if m.group.glob != nil {
		s.Glob = fault.Printable(m.group.options.Path)
	}
	if m.candidate.Certificate != "" {
		s.Files = status.Printable(m.fileNames())
	}
	s.Served, s.Serving = certfile.SummarizePair(served), m.works
	if served != nil {
		s.Served.NotAfter = m.notAfter
	}
	switch m.candidate.Pair {
	case nil:
		s.OnDisk = certfile.Summarize(m.candidate.Leaf)
	case served:
		s.OnDisk = s.Served
	default:
		s.OnDisk = certfile.SummarizePair(m.candidate.Pair)
	}
	return s
}
