// Package policy decides what replaces what. Its functions do no I/O, read no
// clock and change nothing.
package policy

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Decision says what a mount is to serve, which is nil for nothing, and why.
type Decision[T any] struct {
	Serve *T
	Outcome
}

// An Outcome is what a decision has to report.
type Outcome struct {
	State status.State
	Fault *fault.Fault

	Warnings []string
	// Notes are warnings about a rotation, which stand until the next one.
	Notes []string
	// ExpiredWarning is the warning that what is served has expired.
	ExpiredWarning string

	// Verified is for the inputs of the next decision.
	Verified *Verified

	// Next is when the decision may change by the clock alone, or the zero time.
	Next time.Time
}

// Reject is the decision on files that must not replace what is served.
func Reject[T any](served *T, f *fault.Fault) Decision[T] {
	d := Decision[T]{Serve: served, Outcome: Outcome{State: status.Stale, Fault: f}}
	if served == nil {
		d.State = status.Failed
	} else if f.Reason == fault.NotYetValid {
		d.State = status.Pending
	}
	return d
}

func date(t time.Time) string { return t.UTC().Format(time.RFC3339) }
