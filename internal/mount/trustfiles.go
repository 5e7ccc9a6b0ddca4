package mount

import (
	"runtime"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A part is either the bundles or the CRLs of a trust mount. Each part has its own reader, so that
// a read that hangs in one part does not stop the other.
type part int

const (
	bundles part = iota
	// lists stands for the CRLs.
	lists
	// parts is the number of parts.
	parts
)

func (p part) other() part {
	if p == bundles {
		return lists
	}
	return bundles
}

// hugeRead is the size of changed files above which a garbage collection is forced before parsing. One
// update is read several times. Go lets the heap grow to twice what was live at the last collection. If
// a collection ran while those reads and both the old and the new CRLs were live, peak memory would be
// high.
const hugeRead = 16 << 20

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
	// seen is the value that Trust.changes had when the last read began.
	seen             uint64
	parsing, hanging bool
	// outdated makes the next read parse the files even if they are unchanged.
	outdated bool
	watchErr error
}

// A trustSelection is the files that were read for one part.
type trustSelection struct {
	bundles  []layout.BundleSelection
	patterns patternNames // these are read with the bundles
	lists    layout.Selection
	// plan is for the next read.
	plan layout.TrustPlan
	// changes and accepts are the values of Trust.changes and trustMemory.accepts when the read
	// began.
	changes uint64
	accepts int
}

func (f *trustFiles) poll(now time.Time) bool {
	m := f.mount
	if m.source.options.SystemRoots {
		pollSystemRoots(now)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refresh(now)
	m.files[bundles].reader.task.WakeAt(m.progress.outcome.Next)
	return f.faulty()
}

func (f *trustFiles) faulty() bool { return f.hanging || f.mount.progress.faulty() }

func (f *trustFiles) selectFiles(s *snapshot.Snapshot) trustSelection {
	m := f.mount
	m.mu.Lock()
	sel := trustSelection{plan: m.plan, changes: m.changes, accepts: m.memory.accepts}
	m.mu.Unlock()
	if f.part == bundles {
		m.checkEntry()
		defer m.checkEntry() // the directory may be replaced during the read
		sel.bundles, sel.plan = sel.plan.ReadBundles(s)
		own, _ := m.source.options.patternNames()
		sel.patterns = own.read(s, sel.plan)
	} else {
		sel.lists = sel.plan.ReadLists(s)
	}
	return sel
}

// lacksFiles reports whether any name or glob found nothing. The reason for that can change without
// changing the snapshot's digest, so such a selection is always parsed again.
func (sel trustSelection) lacksFiles() bool {
	isEmpty := func(b layout.BundleSelection) bool { return len(b.Names) == 0 }
	return slices.ContainsFunc(sel.bundles, isEmpty) || sel.bundles == nil && len(sel.lists.Names) == 0
}

func (f *trustFiles) update(sel trustSelection, snap *snapshot.Snapshot, result readResult) bool {
	m := f.mount
	m.mu.Lock()
	c, outdated := f.candidate, f.outdated
	f.parsing = true
	m.mu.Unlock()
	if result.changed && snap.Size() > hugeRead {
		runtime.GC()
	}
	if result.changed || outdated || sel.lacksFiles() {
		c = sel.parse(snap, c.Patterns)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	f.parsing, f.hanging = false, false
	if m.progress.closed || m.place.replaced {
		return false
	}
	f.outdated = sel.accepts != m.memory.accepts
	if f.outdated { // the read began before Accept changed the plan
		f.reader.task.Wake()
		return f.faulty()
	}
	f.candidate, f.lastRead = c, result
	if f.part == bundles {
		m.plan = sel.plan
		// If the glob matches directories, a plain file such as a README is not a host.
		m.place.setPresent(m, !snap.IsAbsent() && (m.plan.IsFile || !snap.IsFile()))
	}
	upToDate := sel.changes == m.changes
	if result.changed && m.progress.started {
		m.awaitOther(f.part)
	}
	if upToDate {
		f.seen = m.changes
	}
	m.decideTogether()
	return f.faulty()
}

func (sel trustSelection) parse(snap *snapshot.Snapshot, last trust.PatternFiles) (c trust.Candidate) {
	c.Patterns = sel.patterns.update(last, snap)
	if sel.bundles == nil {
		c.Lists = parseLists(sel.lists, sel.plan, snap)
	}
	for path, b := range sel.bundles {
		c.Bundles = append(c.Bundles, parseBundles(b.Selection, path, snap)...)
		if b.AtRestart != nil {
			c.AtRestart = append(c.AtRestart, parseBundles(*b.AtRestart, path, snap)...)
		}
	}
	return c
}

// parseBundles marks as Foreign the keys and CRLs that a glob such as *.pem also finds.
func parseBundles(sel layout.Selection, path int, snap *snapshot.Snapshot) (files []trust.BundleFile) {
	isGlob := sel.Glob != ""
	for _, file := range sel.Files(snap) {
		parsed := trust.ParseBundleFile(file)
		parsed.Path, parsed.Required, parsed.Listed = path, !isGlob, isGlob
		parsed.Foreign = isGlob && parsed.Fault != nil && certfile.HoldsNoCA(file)
		if parsed.Foreign && !certfile.HoldsNoCRL(file) {
			parsed.Lists = trust.ParseListFile(file)
		}
		files = append(files, parsed)
	}
	if !slices.ContainsFunc(files, func(file trust.BundleFile) bool { return !file.Foreign }) {
		nothing := trust.ParseBundleFile(sel.Nothing())
		nothing.Path, nothing.Required, nothing.Withdrawn = path, !isGlob, isGlob && sel.Fault == nil
		files = append(files, nothing)
	}
	return files
}

// parseLists skips the files without CRLs that the glob of a crl option also finds.
func parseLists(sel layout.Selection, plan layout.TrustPlan, snap *snapshot.Snapshot) (files []trust.ListFile) {
	isNamed := plan.CRL != ""
	for _, file := range sel.Files(snap) {
		parsed := trust.ParseListFile(file)
		isFromGlob := isNamed && sel.Glob != ""
		if isFromGlob && parsed.Fault != nil && certfile.HoldsNoCRL(file) {
			continue
		}
		parsed.Required = plan.IsRequired(file.Name)
		files = append(files, parsed)
	}
	if len(files) == 0 && isNamed {
		nothing := trust.ParseListFile(sel.Nothing())
		nothing.Required = true
		files = append(files, nothing)
	}
	return files
}

// isWhole is always false, since the CRLs may be delivered just after their bundle.
func (*trustFiles) isWhole(trustSelection, *snapshot.Snapshot, string) bool { return false }

func (f *trustFiles) stalled() {
	m := f.mount
	m.mu.Lock()
	defer m.mu.Unlock()
	f.hanging = true
	if !m.progress.closed {
		m.place.setPresent(m, true)
	}
	m.decideTogether()
}

func (f *trustFiles) Panicked(err error) {
	f.mount.mu.Lock()
	f.parsing = false // otherwise the other part would wait for this parse forever
	f.mount.mu.Unlock()
	f.mount.Panicked(err)
}

func (f *trustFiles) watched(err error) {
	f.mount.mu.Lock()
	defer f.mount.mu.Unlock()
	f.watchErr = err
}
