package policy

import (
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Inputs are all that bears on a decision besides the clock.
type Inputs struct {
	Path string
	// Files are what the mount's files parsed into, and Candidate is their pair, if any.
	Files             certfile.Parsed
	Candidate, Served *Offer
	Names             []string
	Demands
	// Conflict returns the fault of a candidate that adds a name of another mount, or nil.
	Conflict func(verified bool) *fault.Fault
}

// A Decision says what a mount is to serve, which is nil for nothing, and why.
type Decision struct {
	Serve   *Offer
	Verdict Verdict // on Serve
	// LastGood is for the next decision.
	LastGood LastGood
	// AwaitsStaple is set if only its OCSP responder holds the candidate back.
	AwaitsStaple bool
	Outcome
}

// Decide chooses between the candidate on disk and the served pair.
func Decide(in Inputs, now time.Time) Decision {
	d := Decision{Serve: in.Served, LastGood: in.LastGood, Outcome: Outcome{State: status.Current}}
	if in.Served != nil {
		d.Verdict = Check(in.Served, &in.Demands, now)
		d.noteGood(in.HasTrust)
		in.LastGood = d.LastGood
	}
	refusal := in.unusable()
	if refusal == nil && in.Candidate != in.Served {
		v := Check(in.Candidate, &in.Demands, now)
		d.Next = v.Next
		if !in.improves(v, d.Verdict) {
			refusal = in.blame(v.Faults[0])
			d.AwaitsStaple = v.WorksBut(fault.NoStaple) || v.RevokedByResponder
		} else if refusal = in.Conflict(v.Verified); refusal == nil {
			d.Serve, d.Verdict, d.Notes = in.Candidate, v, in.rotationNotes(v)
			d.noteGood(in.HasTrust)
		}
	}
	if refusal != nil {
		d.State, d.Fault = StateOf(refusal, d.Serve != nil), refusal
	}
	if d.Serve != nil {
		d.report(&in, now)
	}
	return d
}

func (d *Decision) noteGood(hasTrust bool) {
	if d.Verdict.Works() {
		d.LastGood = LastGood{d.Serve.Pair.Leaf(), d.Serve.Pair.Issuers(), len(d.Serve.Paths.chains) > 0 && !hasTrust}
	}
}

// improves reports whether clients are no worse off with the candidate.
func (in *Inputs) improves(candidate, served Verdict) bool {
	switch {
	case in.Served == nil, candidate.Works():
		return true
	case served.Works(), !candidate.InDate:
		return false
	case !served.InDate, certfile.IsTemporary(in.Served.Pair.Leaf()):
		return true
	}
	// A pair that works for no name is no use to the other sites that live on it.
	if len(in.Hosts) > 0 && candidate.WorksBut(fault.LostName) && !served.WorksBut(fault.LostName) &&
		!slices.ContainsFunc(in.Hosts, func(host string) bool { return in.Served.Coverage.Serves(host) && !in.Candidate.Coverage.Serves(host) }) {
		return true
	}
	var reasons []fault.Reason
	for _, f := range served.Faults {
		reasons = append(reasons, f.Reason)
	}
	return candidate.WorksBut(reasons...) && len(in.Candidate.LostHosts(in.Served.Pair.Leaf(), &in.Demands)) == 0
}

// unusable returns why the candidate must never be served.
func (in *Inputs) unusable() *fault.Fault {
	if in.Candidate == nil {
		return in.Files.Fault
	}
	leaf := in.Files.Leaf
	if in.Role == status.RoleServer && len(leaf.DNSNames) == 0 && len(certfile.Names(leaf)) == 0 {
		return fault.New(fault.Malformed, in.Files.Certificate, "the certificate has no name to be served under").
			Fix("issue it with a subject alternative name")
	}
	for _, name := range in.Names {
		if !in.Candidate.Coverage.Covers(name) {
			return fault.New(fault.MissingName, in.Files.Certificate, "the certificate does not cover %s; it has %s", name, Abridge(in.Candidate.Coverage)).
				Fix("issue it with that subject alternative name, or change the names option")
		}
	}
	return nil
}

// blame names the candidate's file in one of its faults.
func (in *Inputs) blame(f *fault.Fault) *fault.Fault {
	f.File = in.Files.Certificate
	return f
}

// report gives the outcome the fault and the warnings of what is served. A fault
// of the files comes first, unless what is served is revoked.
func (d *Decision) report(in *Inputs, now time.Time) {
	if d.State == status.Current {
		d.Warnings = slices.Clone(in.Files.Repairs)
	}
	if !d.Verdict.Works() {
		own := d.Verdict.Faults[0]
		if d.State == status.Current {
			d.Fault = in.blame(own)
		} else if own.Reason == fault.Revoked {
			d.Warnings, d.Fault = append(d.Warnings, d.Fault.Message(in.Path)), own
		}
		if own.Reason != fault.Expired {
			d.Warnings = append(d.Warnings, "served for lack of a better pair: "+own.Message(in.Path))
		}
	}
	d.warnOfChain(d.Serve)
	d.warnOfDates(now)
}
