// Package policy says whether a pair works, in [Check], and from that what
// replaces what, in [Decide]. It does no I/O, and is given the time.
package policy

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// An Outcome is what a decision has to report.
type Outcome struct {
	State status.State
	Fault *fault.Fault

	Warnings []string
	// Notes are warnings about a rotation, which stand until the next one.
	Notes []string
	// ExpiredWarning is the warning that what is served has expired.
	ExpiredWarning string

	// Next is when the decision may change by the clock alone, or the zero time.
	Next time.Time
}

// StateOf returns the state of a mount whose files have been refused.
func StateOf(refusal *fault.Fault, serving bool) status.State {
	switch {
	case !serving:
		return status.Failed
	case refusal.Reason == fault.NotYetValid:
		return status.Pending
	}
	return status.Stale
}

func date(t time.Time) string { return t.UTC().Format(time.RFC3339) }
