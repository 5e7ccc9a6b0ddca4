// Package status describes mounts and their changes. Start with [Status].
package status

import (
	"cmp"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Role is what a mount is used for.
type Role string

// The roles.
const (
	RoleServer Role = "server"
	RoleClient Role = "client"
	RoleTrust  Role = "trust"
)

// A State says whether a mount serves the files that are on disk.
type State string

// The states.
const (
	Current   State = "current"   // the files on disk are served
	Stale     State = "stale"     // the files were rejected, and the last good content is served
	Pending   State = "pending"   // the certificate on disk is not valid yet
	Bootstrap State = "bootstrap" // a self-signed bootstrap certificate is served
	Failed    State = "failed"    // there is nothing to serve
)

// Status is the one value behind logs, the admin API, metrics, events and the
// command line. All its text is printable.
type Status struct {
	Path string `json:"path"`
	Role Role   `json:"role"`
	// File is the value of the certificate or bundle option.
	File string `json:"file"`
	// Glob is the pattern that matched Path, if the mount belongs to a glob.
	Glob string `json:"glob,omitempty"`

	State State `json:"state"`
	// Serving is set while the served content works for clients.
	Serving  bool         `json:"serving"`
	Since    time.Time    `json:"since"`
	Reason   fault.Reason `json:"reason"`
	Error    string       `json:"error"`
	Warnings []string     `json:"warnings"`

	Served *Summary `json:"served"`
	OnDisk *Summary `json:"on_disk"`
	// Files are the names of the files that the mount chose to read.
	Files []string `json:"files,omitempty"`

	// PeerPatterns and DenyPatterns count the patterns in force from peers_file and deny_file.
	PeerPatterns *int `json:"peer_patterns,omitempty"`
	DenyPatterns *int `json:"deny_patterns,omitempty"`
	// LastRefusal is the latest peer that a trust mount's CAs or rules refused.
	LastRefusal *Refusal `json:"last_refusal,omitempty"`

	// ListsDue is the earliest nextUpdate of the mount's CRLs, or zero.
	ListsDue   time.Time               `json:"-"`
	Rotations  uint64                  `json:"-"`
	Rejections map[fault.Reason]uint64 `json:"-"`
}

// A Refusal records that a peer was refused.
type Refusal struct {
	Time    time.Time `json:"time"`
	Reason  string    `json:"reason"`
	Subject string    `json:"subject"`
}

// Matches reports whether path is the mount's path or its glob. The empty path matches every
// mount.
func (s Status) Matches(path string) bool {
	path = fault.Printable(path)
	return path == "" || path == s.Path || path == s.Glob
}

// Expiry returns when the served content expires. It returns false if no certificate is served.
func (s Status) Expiry() (time.Time, bool) {
	if s.Served == nil {
		return time.Time{}, false
	}
	return s.Served.NotAfter, !s.Served.NotAfter.IsZero()
}

// Troubled reports whether the mount needs an operator.
func (s Status) Troubled() bool {
	return !s.Serving || s.State == Stale
}

// IsGlob reports whether this status describes a glob itself, and not one of its matches.
func (s Status) IsGlob() bool { return s.Glob != "" && s.Glob == s.Path }

// Urgency ranks a mount for display. The worse its condition, the higher the number.
func (s Status) Urgency() int {
	switch {
	case s.State == Failed:
		return 5
	case !s.Serving:
		return 4
	case s.State == Stale:
		return 3
	case s.Reason != "":
		return 2
	case len(s.Warnings) > 0:
		return 1
	}
	return 0
}

// A Row identifies a mount in every output.
type Row struct {
	Path, File string
	Role       Role
}

// Row returns the status's row.
func (s Status) Row() Row { return Row{s.Path, s.File, s.Role} }

func compare(a, b Status) int {
	return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Role, b.Role), cmp.Compare(a.File, b.File))
}

// Fold sorts statuses and leaves one for each [Row]. A config may use the same files under
// different options, and then the most urgent status is kept.
func Fold(statuses []Status) []Status {
	slices.SortStableFunc(statuses, compare)
	folded := make([]Status, 0, len(statuses))
	for _, s := range statuses {
		if len(folded) == 0 || folded[len(folded)-1].Row() != s.Row() {
			folded = append(folded, s)
			continue
		}
		kept := &folded[len(folded)-1]
		if cmp.Or(cmp.Compare(kept.Urgency(), s.Urgency()), cmp.Compare(s.Glob, kept.Glob)) < 0 {
			*kept, s = s, *kept
		}
		dueSooner := !s.ListsDue.IsZero() && s.ListsDue.Before(kept.ListsDue)
		if kept.ListsDue.IsZero() || dueSooner {
			kept.ListsDue = s.ListsDue
		}
		if kept.LastRefusal == nil || s.LastRefusal != nil && s.LastRefusal.Time.After(kept.LastRefusal.Time) {
			kept.LastRefusal = s.LastRefusal
		}
		kept.Rotations = max(kept.Rotations, s.Rotations)
		for reason, n := range s.Rejections {
			if kept.Rejections == nil {
				kept.Rejections = make(map[fault.Reason]uint64)
			}
			kept.Rejections[reason] = max(kept.Rejections[reason], n)
		}
	}
	return folded
}
