package mount

import (
	"cmp"
	"context"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// patternNames are the names of the peers_file and deny_file that one reader follows. Either may be "".
type patternNames struct{ peers, deny string }

// patternNames splits peers_file and deny_file into the files that each mount reads for itself, and
// the files that all hosts of a glob share.
func (o *TrustOptions) patternNames() (own, common patternNames) {
	split := func(name string) (own, common string) {
		switch {
		case name == "" || !o.PerHost:
		case filepath.IsAbs(name):
			return "", name
		case o.sharesDirectory():
			return "", filepath.Join(filepath.Dir(o.Path), name)
		}
		return name, ""
	}
	own.peers, common.peers = split(o.PeersFile)
	own.deny, common.deny = split(o.DenyFile)
	return own, common
}

// read adds the files to the snapshot, and returns the names that they have there.
func (n patternNames) read(s *snapshot.Snapshot, plan layout.TrustPlan) patternNames {
	for _, name := range []*string{&n.peers, &n.deny} {
		if *name != "" {
			*name = plan.Beside(s, *name)
			s.Read(*name, trust.MaxPatternFile)
		}
	}
	return n
}

func (n patternNames) update(files trust.PatternFiles, s *snapshot.Snapshot) trust.PatternFiles {
	if n.peers != "" {
		files.Peers = files.Peers.Update(s.File(n.peers), false)
	}
	if n.deny != "" {
		files.Deny = files.Deny.Update(s.File(n.deny), true)
	}
	return files
}

// commonPatterns follows the peers_file and deny_file that all hosts of a glob share, so that they are
// read once and not for each host. A nil commonPatterns stands for no shared files.
type commonPatterns struct {
	source *TrustSource
	names  patternNames
	reader reader[patternNames]
	files  atomic.Pointer[trust.PatternFiles] // never nil
}

// newCommonPatterns inherits from old, which may be nil. It returns nil if there are no such files.
func (s *TrustSource) newCommonPatterns(old *TrustSource) *commonPatterns {
	_, names := s.options.patternNames()
	if names == (patternNames{}) {
		return nil
	}
	c := &commonPatterns{source: s, names: names}
	c.files.Store(new(trust.PatternFiles))
	if old != nil {
		c.files.Store(old.common.files.Load()) // old has the same key, and so the same files
	}
	c.reader = reader[patternNames]{owner: c, path: filepath.Dir(cmp.Or(names.deny, names.peers)), timing: &s.options.Timing}
	c.reader.task = s.env.Hub.NewTask(watch.NewPool(1), &c.reader, s.options.Period(), nil)
	return c
}

// start reads the files. It fails if either file has never been usable.
func (c *commonPatterns) start() error {
	if c == nil {
		return nil
	}
	c.reader.task.Start()
	c.check(context.Background(), watch.Requested)
	if f := c.files.Load().Fatal(); f != nil {
		return &StartError{Path: c.source.options.Path, Fault: f}
	}
	return nil
}

func (c *commonPatterns) check(ctx context.Context, cause watch.Cause) {
	if c != nil {
		watch.Check(ctx, cause, c.reader.task)
	}
}

func (c *commonPatterns) close() {
	if c != nil {
		c.reader.task.Close()
	}
}

func (c *commonPatterns) current() trust.PatternFiles {
	if c == nil {
		return trust.PatternFiles{}
	}
	return *c.files.Load()
}

func (c *commonPatterns) fault() *fault.Fault {
	return cmp.Or(c.current().Deny.Fault, c.current().Peers.Fault)
}

// status returns the glob's row with the fault of the shared files, or false if they have no fault.
func (c *commonPatterns) status() (status.Status, bool) {
	f := c.fault()
	if f == nil {
		return status.Status{}, false
	}
	row, _ := c.source.GlobStatus()
	row.State, row.Reason, row.Error = status.Stale, f.Reason, f.Message(c.source.options.Path)
	return row, true
}

func (c *commonPatterns) set(next trust.PatternFiles) (faulty bool) {
	lastFault := c.fault()
	old := c.files.Swap(&next)
	if old.Peers.InForce != next.Peers.InForce || old.Deny.InForce != next.Deny.InForce {
		for _, m := range c.source.Mounts() {
			m.republish()
		}
	}
	row, faulty := c.status()
	switch {
	case next.Fatal() != nil: // start returns this fault, which fails the config
	case faulty && (lastFault == nil || *lastFault != *c.fault()):
		c.source.env.Report(status.Change{Kind: status.Rejected, Status: row})
	case !faulty && lastFault != nil:
		row, _ = c.source.GlobStatus()
		c.source.env.Report(status.Change{Kind: status.Recovered, Status: row})
	}
	return faulty
}

// fail gives each file a fault. The patterns that were last read stay in force.
func (c *commonPatterns) fail(f *fault.Fault) {
	files := c.current()
	if c.names.peers != "" {
		files.Peers = files.Peers.Update(certfile.File{Fault: f.In(c.names.peers)}, false)
	}
	if c.names.deny != "" {
		files.Deny = files.Deny.Update(certfile.File{Fault: f.In(c.names.deny)}, true)
	}
	c.set(files)
}

// The methods below implement owner.

func (c *commonPatterns) poll(time.Time) bool { return c.fault() != nil }

func (c *commonPatterns) selectFiles(s *snapshot.Snapshot) patternNames {
	return c.names.read(s, layout.TrustPlan{})
}

func (*commonPatterns) isWhole(patternNames, *snapshot.Snapshot, string) bool { return false }

func (c *commonPatterns) update(names patternNames, snap *snapshot.Snapshot, _ readResult) bool {
	return c.set(names.update(c.current(), snap))
}

func (c *commonPatterns) stalled()           { c.fail(errHanging) }
func (c *commonPatterns) Panicked(err error) { c.fail(panicFault(err)) }
func (*commonPatterns) watched(error)        {} // the hub has logged it
