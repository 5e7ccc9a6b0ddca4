package mount

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A seat is a mount's place in its glob. The mount's lock guards it. A single mount
// has the zero value.
type seat struct {
	listing *listing
	presence
	// arrived is set if the mount was found after the glob had started.
	arrived bool
	// entry is what a host's last read found in the glob's directory. It is nil for other mounts.
	entry *snapshot.EntryID
}

// presence is what a mount's reads have found at its path.
type presence struct {
	// found is set once the path has led to a mount. Until then it is only an entry
	// that matches, such as a README, and is not reported.
	found bool
	// absentAt is the time of the last read, if that found no mount there.
	absentAt time.Time
	// replaced is set once a host's directory is another one than at first.
	replaced bool
}

func (p presence) isAbsent() bool { return !p.absentAt.IsZero() }

// isShown reports whether the mount serves and reports.
func (s *seat) isShown() bool { return s.listing == nil || s.found }

func (s *seat) setFound(m member, found bool) {
	if s.listing == nil || s.found == found {
		return
	}
	s.found = found
	if found {
		s.listing.glob.found.Add(1)
	} else {
		s.listing.glob.found.Add(-1)
		s.setTroubled(m, false)
	}
}

// setPresent records a read, and has the listing look again if the path has gone or come back.
func (s *seat) setPresent(m member, present bool) {
	if s.listing == nil {
		return
	}
	wasAbsent := s.isAbsent()
	if present {
		s.absentAt = time.Time{}
		s.setFound(m, true)
	} else {
		s.absentAt = time.Now()
	}
	if s.isAbsent() != wasAbsent {
		s.listing.task.Poll()
	}
}

func (s *seat) setTroubled(m member, troubled bool) {
	switch {
	case s.listing == nil:
	case troubled:
		s.listing.glob.troubled.Store(m, true)
	default:
		s.listing.glob.troubled.Delete(m)
	}
}

// transition fills in what the seat knows of a change.
func (s *seat) transition(replaced, renewed bool) transition {
	return transition{replaced: replaced, renewed: renewed, inGlob: s.listing != nil, arrived: s.arrived, gone: s.isAbsent()}
}

// glob returns the pattern that found the mount, for its status.
func (s *seat) glob() string {
	if s.listing == nil {
		return ""
	}
	return fault.Printable(s.listing.glob.key.Path)
}
