package mount

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Pair is a mount of a certificate and its key.
type Pair struct {
	source  *source
	reader  reader[layout.PairSelection]
	served  atomic.Pointer[Served]
	parsing atomic.Bool
	// absentAt is the time of the last read, if the path led to no directory.
	absentAt atomic.Pointer[time.Time]

	mu          sync.Mutex
	state       state
	member      membership
	plan        layout.PairPlan // only the reader changes it
	candidate   certfile.Parsed
	bootstrap   *certfile.Pair // served until there is a real pair
	cacheLocked bool
}

// A source is what all mounts of one configured path have in common.
type source struct {
	env         Env
	options     PairOptions
	files       *layout.PairConfig
	pool        *watch.Pool
	subscribers subscribers[func(*Pair)]
	glob        *Glob // nil for a single mount
	roots       roots
}

// NewPair returns a mount that is yet to start. It inherits from old, which may
// be nil and otherwise has the same key.
func NewPair(env Env, options PairOptions, old *Pair) *Pair {
	s := &source{env: env, options: options, files: options.pairConfig(false), pool: watch.NewPool(1)}
	m := s.newPair(options.Path, old)
	s.followTrust(m.reader.task.Wake)
	return m
}

func (s *source) newPair(path string, old *Pair) *Pair {
	o := &s.options
	m := &Pair{
		source:    s,
		plan:      layout.PairPlan{PairConfig: s.files},
		candidate: certfile.Parsed{Fault: errUnread},
	}
	m.member.found = s.glob == nil
	if old != nil {
		old.mu.Lock()
		if old.bootstrap == nil || o.Bootstrap {
			m.state.inherit(&old.state)
			m.plan, m.candidate, m.bootstrap, m.member.found = old.plan, old.candidate, old.bootstrap, old.member.found
			m.served.Store(old.served.Load())
			m.adoptConfig()
		}
		old.mu.Unlock()
	}
	m.reader = reader[layout.PairSelection]{owner: m, path: path, timing: &o.Timing, digest: m.state.lastRead.digest}
	m.mu.Lock() // a poll may come before the task is assigned
	defer m.mu.Unlock()
	m.reader.task = s.env.Hub.NewTask(s.pool, &m.reader, o.Period(), nil)
	return m
}

// Wake has the mount read its files.
func (m *Pair) Wake() { m.reader.task.Wake() }

// Path returns the mount's directory or file.
func (m *Pair) Path() string { return m.reader.path }

// Start reads the mount and begins to serve it. If there is nothing to serve it
// returns a *StartError, and can then be closed, or started degraded.
func (m *Pair) Start() error {
	watch.Check(context.Background(), watch.Requested, m.reader.task)
	m.mu.Lock()
	d := m.decision(time.Now())
	m.mu.Unlock()
	if d.Serve == nil {
		return &StartError{Path: m.Path(), Fault: d.Fault}
	}
	m.StartDegraded()
	return nil
}

// StartDegraded lets the mount decide and report, whether or not it has a pair to serve.
func (m *Pair) StartDegraded() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.started, m.member.arrived = true, !m.member.found
	m.decide()
	if m.state.faulty() || !m.member.found {
		// The first read may not have finished, and a faulty mount watches more files.
		m.reader.task.Poll()
	}
}

// Restore counts a pair as served by a mount that has not started.
func (m *Pair) Restore(pair *certfile.Pair) { m.served.Store(newServed(pair)) }

// SetBootstrap sets the bootstrap certificate, unless the mount has had a real one.
func (m *Pair) SetBootstrap(bootstrap *certfile.Pair) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.served.Load() == nil || m.bootstrap != nil {
		m.bootstrap = bootstrap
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
	if m.source.options.MountKey().Status().Matches(path) {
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
	return []status.Status{m.describe()}
}

// Probe implements registry.Source.
func (m *Pair) Probe() []status.Status { return m.Statuses() }

// Close implements registry.Source. The mount keeps its last pair.
func (m *Pair) Close() {
	if m.source.glob == nil {
		m.source.unfollowTrust()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.state.closed = true
	m.reader.task.Close()
}

func (m *Pair) key() Key {
	return Key{Role: m.source.options.Role, Path: m.Path(), File: cmp.Or(m.source.options.Certificate, m.plan.Picked())}
}

func (m *Pair) describe() status.Status {
	s, served := m.state.status(m.key()), m.served.Load().pair()
	if m.source.glob != nil {
		s.Glob = fault.Printable(m.source.options.Path)
	}
	if m.candidate.Certificate != "" {
		s.Files = status.Printable(m.fileNames())
	}
	s.Served = certfile.SummarizePair(served)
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
