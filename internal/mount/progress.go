package mount

import (
	"crypto/sha256"
	"maps"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// progress is what pair and trust mounts have in common. The mount's lock guards it.
type progress struct {
	// A mount decides nothing before it has started, or after it has closed.
	started, closed bool
	// hanging is set while a read has taken longer than watch.Timeout.
	hanging  bool
	lastRead readResult
	watchErr error
	history
}

// history is what a mount has reported. A mount inherits it.
type history struct {
	outcome    policy.Outcome
	since      time.Time
	rotations  uint64
	rejections map[fault.Reason]uint64

	warned   []string
	rejected *rejection
}

// A rejection is reported only if its fault or its files differ from the previous rejection's.
type rejection struct {
	fault  fault.Fault
	digest [sha256.Size]byte
}

var (
	errUnread  = fault.New(fault.Missing, "", "has not been read")
	errHanging = fault.New(fault.Unreadable, "", "reading it takes more than %v", watch.Timeout).Fix("check the file system")
)

func panicFault(err error) *fault.Fault {
	return fault.New(fault.InternalError, "", "%v", err).Fix("report this bug with the stack from the log; the mount tries again at its next poll")
}

// A StartError says why a mount has nothing to serve at start-up.
type StartError struct {
	Path  string
	Fault *fault.Fault
}

func (e *StartError) Error() string { return e.Fault.Message(e.Path) }

// inherit is called with the old mount's lock held.
func (s *progress) inherit(old *progress) {
	s.lastRead, s.history = old.lastRead, old.history
	s.rejections = maps.Clone(old.rejections)
}

// due reports whether a date that affects the decision has passed, such as a certificate's expiry. Each
// poll checks this, since timers stop while a machine sleeps.
func (s *progress) due(now time.Time) bool {
	return !s.outcome.Next.IsZero() && !now.Before(s.outcome.Next)
}

func (s *progress) faulty() bool { return s.outcome.Fault != nil || s.hanging }

// recordPanic gives the mount a fault until its next decision. It does not decide, since deciding may be
// what panicked.
func (s *progress) recordPanic(err error, serving bool) []status.Change {
	if !s.started || s.closed {
		return nil
	}
	outcome := s.outcome
	outcome.Fault = panicFault(err)
	outcome.State = policy.StateOf(outcome.Fault, serving)
	return s.record(outcome, transition{}, time.Now())
}

// A transition says how a decision has changed what is served.
type transition struct {
	// replaced is set if something new is served. renewed is set if something was served before.
	replaced, renewed bool
	// arrived is set for a mount that a glob found after its config had loaded.
	inGlob, arrived bool
	// gone is set for a mount of a glob whose path no longer exists.
	gone bool
}

// record stores an outcome, and returns the changes to report. reportAll fills in their Status.
func (s *progress) record(next policy.Outcome, t transition, now time.Time) (changes []status.Change) {
	old := s.outcome.State
	s.outcome = next
	if t.replaced || next.State != old {
		s.since = now
	}
	if t.replaced {
		s.warned = nil
	}
	add := func(kind status.Kind, warning string) {
		changes = append(changes, status.Change{Kind: kind, Warning: fault.Printable(warning), Digest: s.lastRead.digest, Gone: t.gone})
	}

	isFirstLoad := old == "" && !t.arrived
	switch {
	case next.State == status.Failed:
	case isFirstLoad && t.inGlob: // a glob logs one line at start-up, not one for each directory
	case isFirstLoad, t.replaced && next.State == status.Bootstrap:
		add(status.Loaded, "")
	case t.replaced:
		if t.renewed {
			s.rotations++
		}
		add(status.Rotated, "")
	case next.State == status.Current && old != status.Current:
		add(status.Recovered, "")
	}

	if next.State == status.Current {
		s.rejected = nil
	} else if r := (rejection{*next.Fault, s.lastRead.digest}); s.rejected == nil || r != *s.rejected {
		s.rejected = &r
		if s.rejections == nil {
			s.rejections = make(map[fault.Reason]uint64)
		}
		s.rejections[next.Fault.Reason]++
		add(status.Rejected, "")
	}

	warnings := s.warnings()
	for _, warning := range warnings {
		switch {
		case slices.Contains(s.warned, warning):
		case warning == next.ExpiredWarning && old != "":
			add(status.Expired, warning)
		default:
			add(status.Warned, warning)
		}
	}
	// A fault hides some warnings. Remember them, so that they are not reported again when the fault
	// clears.
	if next.State != status.Current {
		warnings = slices.Concat(s.warned, warnings)
		slices.Sort(warnings)
	}
	s.warned = slices.Compact(warnings)
	return changes
}

func (e Env) reportAll(changes []status.Change, describe func() status.Status) {
	if len(changes) == 0 {
		return
	}
	s := describe()
	for _, change := range changes {
		change.Status = s
		e.Report(change)
	}
}

func (s *progress) warnings() []string {
	warnings := slices.Concat(s.lastRead.warnings, s.outcome.Warnings)
	if s.outcome.ExpiredWarning != "" {
		warnings = append(warnings, s.outcome.ExpiredWarning)
	}
	return warnings
}

// status fills in the fields that do not depend on the mount's certificates or CRLs.
func (s *progress) status(key Key) status.Status {
	out := key.Status()
	out.State, out.Since = s.outcome.State, s.since.UTC()
	out.Rotations, out.Rejections = s.rotations, maps.Clone(s.rejections)
	if f := s.outcome.Fault; f != nil {
		out.Reason, out.Error = f.Reason, f.Message(key.Path)
	}
	out.Warnings = status.Printable(s.warnings())
	if s.watchErr != nil { // the hub has logged it, once for all mounts
		out.Warnings = append(out.Warnings, fault.Printable("changes are found by polling alone: "+s.watchErr.Error()))
	}
	return out
}
