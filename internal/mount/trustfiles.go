package mount

import (
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A part is some of the files of a trust mount. Each part has its own reader,
// so that one that hangs stops no other.
type part int

const (
	bundles part = iota
	lists
	parts
)

// trustFiles follows one part. The mount's lock guards partState.
type trustFiles struct {
	mount  *Trust
	part   part
	reader reader[trustSelection]
	partState
}

type partState struct {
	// candidate has only the files of this part.
	candidate trust.Candidate
	lastRead  readResult
	// seen is the mount's count of changes when the last read began.
	seen             uint64
	parsing, hanging bool
	watchErr         error
}

type trustSelection struct {
	layout.TrustSelection
	changes uint64
}

func (f *trustFiles) poll(now time.Time) bool {
	m := f.mount
	if m.options.SystemRoots {
		pollSystemRoots(now)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.progress.due(now) || m.system != m.systemRoots() || !m.pendingUntil.IsZero() {
		m.decideTogether()
	}
	m.files[bundles].reader.task.WakeAt(m.progress.outcome.Next)
	return f.faulty()
}

func (f *trustFiles) faulty() bool { return f.hanging || f.mount.progress.faulty() }

func (f *trustFiles) selectFiles(s *snapshot.Snapshot) trustSelection {
	m := f.mount
	m.mu.Lock()
	plan, changes := m.plan, m.changes
	m.mu.Unlock()
	if f.part == bundles {
		return trustSelection{plan.ReadBundles(s), changes}
	}
	return trustSelection{plan.ReadLists(s), changes}
}

func (f *trustFiles) update(selection trustSelection, snap *snapshot.Snapshot, result readResult) bool {
	m := f.mount
	m.mu.Lock()
	c := f.candidate
	f.parsing = true
	m.mu.Unlock()
	// The digest leaves out why there are no files.
	if result.changed || len(selection.Names) == 0 {
		c = f.parse(selection.TrustSelection, snap)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	f.candidate, f.lastRead, f.parsing, f.hanging = c, result, false, false
	if f.part == bundles {
		m.plan = selection.Plan
	}
	upToDate := selection.changes == m.changes
	if result.changed && m.progress.started {
		m.awaitOther(f.part)
	}
	if upToDate {
		f.seen = m.changes
	}
	m.decideTogether()
	return f.faulty()
}

func (f *trustFiles) parse(selection layout.TrustSelection, snap *snapshot.Snapshot) (c trust.Candidate) {
	// A glob such as *.pem also finds keys, and CAs and lists find each other.
	glob, files := selection.Glob != "", selection.Files(snap)
	if f.part == bundles {
		for _, file := range files {
			parsed := trust.ParseBundleFile(file)
			parsed.Required = !glob
			parsed.Foreign = glob && parsed.Fault != nil && certfile.HoldsNoCA(file)
			if parsed.Foreign && !certfile.HoldsNoCRL(file) {
				parsed.Lists = trust.ParseListFile(file)
			}
			c.Bundles = append(c.Bundles, parsed)
		}
		if !slices.ContainsFunc(c.Bundles, func(file trust.BundleFile) bool { return !file.Foreign }) {
			nothing := trust.ParseBundleFile(selection.Nothing())
			nothing.Withdrawn = glob && selection.Fault == nil
			c.Bundles = append(c.Bundles, nothing)
		}
		return c
	}
	named := selection.Plan.CRL != ""
	for _, file := range files {
		if parsed := trust.ParseListFile(file); !glob || !named || parsed.Fault == nil || !certfile.HoldsNoCRL(file) {
			parsed.Required = selection.Plan.IsRequired(file.Name)
			c.Lists = append(c.Lists, parsed)
		}
	}
	if len(c.Lists) == 0 && named {
		c.Lists = []trust.ListFile{trust.ParseListFile(selection.Nothing())}
		c.Lists[0].Required = true
	}
	return c
}

// isWhole is false, since a bundle may be followed by its lists.
func (*trustFiles) isWhole(trustSelection, *snapshot.Snapshot, string) bool { return false }

func (f *trustFiles) stalled() {
	m := f.mount
	m.mu.Lock()
	defer m.mu.Unlock()
	f.hanging = true
	m.decideTogether()
}

func (f *trustFiles) Panicked(err error) {
	f.mount.mu.Lock()
	f.parsing = false // or the other part would wait for this one
	f.mount.mu.Unlock()
	f.mount.Panicked(err)
}

func (f *trustFiles) watched(err error) {
	f.mount.mu.Lock()
	defer f.mount.mu.Unlock()
	f.watchErr = err
}
