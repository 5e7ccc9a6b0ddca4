package mount

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A globPlace links a mount to the glob that found it. The mount's lock guards it. A mount that is not
// in a glob has the zero value.
type globPlace struct {
	listing *listing
	presence
	// arrived is set if the mount was found after the glob had started.
	arrived bool
	// entry identifies the host's directory as of the last read. It is nil without per_host.
	entry *snapshot.EntryID
}

// presence is what a mount's reads have found at its path.
type presence struct {
	// found is set once the path has held something to serve. Until then the path merely matches the glob,
	// as a README might, and is not reported.
	found bool
	// absentAt is the time of the last read, if that read found nothing to mount. Otherwise it is zero.
	absentAt time.Time
	// replaced is set once a host's directory has been replaced by another of the same name.
	replaced bool
}

func (p presence) isAbsent() bool { return !p.absentAt.IsZero() }

// isShown reports whether the mount serves and reports.
func (p *globPlace) isShown() bool { return p.listing == nil || p.found }

func (p *globPlace) setFound(m member, found bool) {
	if p.listing == nil || p.found == found {
		return
	}
	p.found = found
	if found {
		p.listing.glob.found.Add(1)
	} else {
		p.listing.glob.found.Add(-1)
		p.setTroubled(m, false)
	}
}

// setPresent records whether a read found the path. If the path has gone or come back, the listing runs
// again.
func (p *globPlace) setPresent(m member, present bool) {
	if p.listing == nil {
		return
	}
	wasAbsent := p.isAbsent()
	if present {
		p.absentAt = time.Time{}
		p.setFound(m, true)
	} else {
		p.absentAt = time.Now()
	}
	if p.isAbsent() != wasAbsent {
		p.listing.task.Poll()
	}
}

func (p *globPlace) setTroubled(m member, troubled bool) {
	switch {
	case p.listing == nil:
	case troubled:
		p.listing.glob.troubled.Store(m, true)
	default:
		p.listing.glob.troubled.Delete(m)
	}
}

// transition describes a change, adding what is known from the mount's place in the glob.
func (p *globPlace) transition(replaced, renewed bool) transition {
	return transition{replaced: replaced, renewed: renewed, inGlob: p.listing != nil, arrived: p.arrived, gone: p.isAbsent()}
}

// glob returns the pattern that found the mount, for its status.
func (p *globPlace) glob() string {
	if p.listing == nil {
		return ""
	}
	return fault.Printable(p.listing.glob.key.Path)
}
