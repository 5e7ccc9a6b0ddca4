package policy

import (
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// An Outcome is the state, fault and warnings that a mount reports after [Decide].
type Outcome struct {
	State status.State
	Fault *fault.Fault

	Warnings []string
	// ExpiredWarning is set if the served certificate has expired.
	ExpiredWarning string

	// Next is the next time at which the outcome may change for the same files, or zero.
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

// Outcome describes the pairs of the mount at path. unusable says why the mount's files cannot be
// used, and is nil if they can.
func (p Pairs) Outcome(path string, files certfile.Parsed, unusable *fault.Fault, now time.Time) Outcome {
	o := Outcome{State: status.Current, Fault: unusable, Warnings: slices.Clone(p.Notes)}
	if p.Held != nil {
		o.Fault, o.Next = WithOverrides(p.Held.Fault(), path, files.Certificate), p.Held.Next
	}
	if o.Fault != nil {
		o.State = StateOf(o.Fault, p.Newest != nil)
	}
	if o.Fault == nil || files.Pair == nil {
		o.Warnings = append(o.Warnings, files.Repairs...)
	}
	if p.Newest == nil {
		return o
	}
	if p.Newest.Bootstrap {
		o.State = status.Bootstrap
		return o
	}
	if !p.Newest.Sound() {
		o.addProblem(p, path, files.Certificate)
	}
	for _, e := range p.Served() {
		o.Next = certfile.Soonest(now, o.Next, e.Next)
	}
	o.warnOfChain(p.Main())
	o.warnOfDates(p.Main(), now)
	return o
}

// addProblem reports the fault or the doubt of the newest pair.
func (o *Outcome) addProblem(p Pairs, path, file string) {
	problem, main := p.Newest.Problem(), p.Main()
	switch {
	case main != p.Newest:
		problem = WithEarlier(WithOverrides(problem, path, file), main, main.Names)
	case problem == p.Newest.Doubt:
		problem = WithOverrides(problem, path, file)
	case problem.Reason == fault.Untrusted: // no pair is held back, so do not suggest accept
		problem = problem.In(file).Fix(problem.Remedy + "; if clients trust it as it is, set allow untrusted")
	default:
		problem = problem.In(file)
	}
	if main == p.Newest && problem.Reason != fault.Expired {
		o.Warnings = append(o.Warnings, "served for lack of a better pair: "+problem.Message(path))
	}

	// If the files on disk have a fault too, that fault is reported, and the newest pair's problem
	// is at most a warning. The two swap places if the newest pair is revoked, or if an earlier
	// pair is served while the files only wait for their start date.
	switch standsIn := main != p.Newest; {
	case o.Fault == nil:
	case problem.Reason == fault.Revoked, standsIn && o.State == status.Pending:
		o.Warnings = append(o.Warnings, o.Fault.Message(path))
	case standsIn:
		o.Warnings = append(o.Warnings, problem.Message(path))
		return
	default:
		return
	}
	o.Fault = problem
	if main != p.Newest {
		o.State = status.Stale
	}
}

// WithOverrides attributes a fault to file, and adds to its remedy how to override the check.
func WithOverrides(f *fault.Fault, path, file string) *fault.Fault {
	return f.In(file).Fix(fmt.Sprintf("%s; if the change is intended, run caddy certmount accept --path %s, or set allow %s", f.Remedy, path, f.Reason))
}

// WithEarlier returns a copy of a fault whose remedy also says that an earlier pair is served for
// the names.
func WithEarlier(f *fault.Fault, earlier *Entry, names []string) *fault.Fault {
	extended := *f
	extended.Remedy = fmt.Sprintf("the earlier certificate with serial %x is served for %s until it expires at %s; %s",
		earlier.Pair.Leaf().SerialNumber, fault.Brief(Abridge(names)), date(earlier.NotAfter), f.Remedy)
	return &extended
}
