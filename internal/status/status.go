// Package status describes mounts and their changes, and formats them for a terminal.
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

// A State says how what is served relates to what is on disk.
type State string

// The states.
const (
	Current   State = "current"   // the files are served
	Stale     State = "stale"     // the last good content is served
	Pending   State = "pending"   // the files wait for their start date
	Bootstrap State = "bootstrap" // a self-signed bootstrap certificate is served
	Failed    State = "failed"    // there is nothing to serve
)

// Status is the one value behind logs, the admin API, metrics, events and the
// command line. All its text is printable.
type Status struct {
	Path string `json:"path"`
	Role Role   `json:"role"`
	// File is the certificate or bundle option.
	File string `json:"file"`
	// Glob is the pattern that found the directory.
	Glob string `json:"glob,omitempty"`

	State State `json:"state"`
	// Serving is set while what is served works.
	Serving  bool         `json:"serving"`
	Since    time.Time    `json:"since"`
	Reason   fault.Reason `json:"reason"`
	Error    string       `json:"error"`
	Warnings []string     `json:"warnings"`

	Served *Summary `json:"served"`
	OnDisk *Summary `json:"on_disk"`
	// Files are those that were chosen.
	Files []string `json:"files,omitempty"`

	// PeerPatterns and DenyPatterns count those in force from a peers_file and a deny_file.
	PeerPatterns *int `json:"peer_patterns,omitempty"`
	DenyPatterns *int `json:"deny_patterns,omitempty"`
	// LastRefusal is the latest peer that a trust mount's CAs or rules refused.
	LastRefusal *Refusal `json:"last_refusal,omitempty"`

	// ListsDue is the earliest next update of the revocation lists, or zero.
	ListsDue   time.Time               `json:"-"`
	Rotations  uint64                  `json:"-"`
	Rejections map[fault.Reason]uint64 `json:"-"`
}

// A Refusal is a peer that did not get in.
type Refusal struct {
	Time    time.Time `json:"time"`
	Reason  string    `json:"reason"`
	Subject string    `json:"subject"`
}

// Matches reports whether a path picks the mount: its own, its glob's, or "".
func (s Status) Matches(path string) bool {
	path = fault.Printable(path)
	return path == "" || path == s.Path || path == s.Glob
}

// Expiry returns when what is served expires, or false if that is no certificate.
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

// IsGlob reports whether this is the row of a glob as a whole.
func (s Status) IsGlob() bool { return s.Glob != "" && s.Glob == s.Path }

// Urgency orders mounts, the worst highest.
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

// Fold sorts statuses and leaves one for each row: the worst,
// where a config uses the same files under different options.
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
		if kept.ListsDue.IsZero() || !s.ListsDue.IsZero() && s.ListsDue.Before(kept.ListsDue) {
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
