package trust

import (
	"cmp"
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A BundleFile is what a file of CAs parsed into: a bundle or a fault.
type BundleFile struct {
	Name string
	// Path is the index of the mount's path that the file is in.
	Path   int
	Bundle *certfile.Bundle
	Fault  *fault.Fault
	// Foreign is set if a glob found the file, and the file holds something other than CAs. That is a
	// fault only if the file used to hold CAs.
	Foreign bool
	// Required is set if a fault in this file fails a start, whatever the other files hold.
	Required bool
	// Listed is set if a glob found the file, so that the glob's other files are known too.
	Listed bool
	// Withdrawn is set for a glob whose directory is there, and has no match.
	Withdrawn bool
	// Lists are the CRLs inside the file.
	Lists ListFile
}

func (file BundleFile) key() bundleKey { return bundleKey{file.Path, file.Name} }

// ParseBundleFile reads every CA of a file, or none.
func ParseBundleFile(file certfile.File) BundleFile {
	bundle, f := certfile.ParseBundle(file)
	parsed := BundleFile{Name: file.Name, Bundle: bundle, Fault: f}
	if bundle != nil && bundle.HasCRLs {
		parsed.Lists = ParseListFile(file)
		parsed.Lists.Repairs = nil // bundle.Repairs has them already
	}
	return parsed
}

// A Candidate is what the files of a mount last parsed into. A glob that
// matches nothing, or cannot be listed, is one file with that fault.
type Candidate struct {
	Bundles []BundleFile
	Lists   []ListFile
	// AtRestart are the files that a restart would use in place of the current bundles.
	AtRestart []BundleFile
	Patterns  PatternFiles
}

// ListFiles returns the files of CRLs, and the CRLs inside the bundles.
func (c Candidate) ListFiles() []ListFile {
	files := slices.Clone(c.Lists)
	for _, file := range c.Bundles {
		if file.Lists.Name != "" && !slices.ContainsFunc(c.Lists, func(other ListFile) bool { return other.Name == file.Name }) {
			files = append(files, file.Lists)
		}
	}
	return files
}

// Content returns what the files offer.
func (c Candidate) Content() (cas []*x509.Certificate, lists []*CRL) {
	files := make(bundles)
	for _, file := range c.Bundles {
		if file.Bundle != nil {
			files[file.key()] = file.Bundle.CAs
		}
	}
	for _, file := range c.ListFiles() {
		lists = append(lists, file.Lists...)
	}
	return files.union(), lists
}

// Restarted returns the candidate as a new mount would have read it.
func (c Candidate) Restarted() Candidate {
	c.Bundles = slices.DeleteFunc(slices.Clone(c.Bundles), func(file BundleFile) bool {
		return slices.ContainsFunc(c.AtRestart, func(other BundleFile) bool { return other.Path == file.Path })
	})
	c.Bundles, c.AtRestart = append(c.Bundles, c.AtRestart...), nil
	return c
}

// Options are the parts of the configuration that bear on a decision.
type Options struct {
	// Path is the mount's, for messages.
	Path string
	// OptionalBundle lets the mount serve no CAs until its first good bundle.
	OptionalBundle bool
	// RequireCRL reports a fault for anything that makes require_crl refuse peers.
	RequireCRL bool
	// KeepRemovedCAs is how long a CA stays trusted once a file has dropped it.
	KeepRemovedCAs time.Duration
}

// A Decision says what a mount serves, and what it reports.
type Decision struct {
	// Serve is the same pointer as before if nothing changed, and nil if the mount cannot start.
	Serve *Trust
	// Fault is the first thing that is wrong. Any others are among the warnings.
	Fault    *fault.Fault
	Warnings []string
	// ExpiredWarning is the warning that every CA has expired.
	ExpiredWarning string
	// LocksOut is set while a missing, expired or damaged CRL refuses all peers of some CA.
	LocksOut bool
	// ListsDue is the earliest next update of the CRLs that are still published, or zero.
	ListsDue time.Time
	// Next is when the decision may change by the clock alone, or zero.
	Next time.Time
}

// News is what a mount has been told since its last decision.
type News struct {
	// Stored are CRLs that come into force.
	Stored Stored
	// Presented are CAs that verified peers have sent.
	Presented []*x509.Certificate
}

// Decide returns what to serve in place of served, which is nil at the start. Each file is
// validated by itself, so that a bad file does not hold back a good one.
func Decide(c Candidate, served *Trust, news News, o Options, now time.Time) Decision {
	last := cmp.Or(served, new(Trust))
	files, faults := chooseCAs(c.Bundles, last.files, o.OptionalBundle, now)
	isFatal := func(file BundleFile) bool { return file.Required && slices.Contains(faults, file.Fault) }
	lacksNeededCAs := len(files) == 0 || slices.ContainsFunc(c.Bundles, isFatal)
	if served == nil && len(faults) > 0 && lacksNeededCAs {
		return Decision{Fault: faults[0]}
	}
	if f := c.Patterns.Fatal(); f != nil {
		return Decision{Fault: f}
	}
	next := last
	kept := keep(files, last.files, slices.Concat(last.kept, news.Stored.kept), o.KeepRemovedCAs, now)
	if served == nil || !files.equal(last.files) || !slices.EqualFunc(kept, last.kept, keptCA.equal) {
		next = newTrust(files, kept)
	}
	held, listFiles := slices.Concat(last.lists, news.Stored.lists), c.ListFiles()
	next = next.withNoted(last, news.Presented, now).settle(offer(held, listFiles), now)
	next.markStrays(now)

	r := report{Trust: next, path: o.Path, files: listFiles, now: now}
	unusable, fatal := r.unusable()
	if served == nil && fatal != nil && !slices.ContainsFunc(held, func(l list) bool { return !l.adopted }) {
		return Decision{Fault: fatal}
	}
	faults = slices.Concat(faults, []*fault.Fault{c.Patterns.Deny.Fault, c.Patterns.Peers.Fault}, unusable)
	if len(unusable) == 0 {
		faults = append(faults, r.shortfall())
	}
	if o.RequireCRL {
		faults = append(faults, r.requireCRLFault())
	}

	for _, file := range c.AtRestart {
		faults = append(faults, file.restartFault(o.Path))
	}

	d := Decision{Serve: next, ListsDue: r.due(), LocksOut: r.locksOut(o.RequireCRL)}
	if served != nil && next.SameAs(served) && slices.Equal(next.noted, served.noted) {
		d.Serve = served
	}
	for _, f := range faults {
		if d.Fault == nil {
			d.Fault = f
		} else if f != nil {
			d.Warnings = append(d.Warnings, f.Message(o.Path))
		}
	}
	d.warn(c, o, now)
	d.warnOfKept(o, now)
	d.Warnings = append(d.Warnings, r.warnings()...)
	return d
}

// warn adds the warnings about the files, and the next date.
func (d *Decision) warn(c Candidate, o Options, now time.Time) {
	d.Next = certfile.NextDate(d.Serve.CAs, now)
	switch {
	case len(d.Serve.CAs) == 0 && !o.OptionalBundle:
		d.Warnings = append(d.Warnings, "no CA is left, so every peer is refused")
	case len(d.Serve.CAs) == 0:
		d.Warnings = append(d.Warnings, "there is no bundle yet, so none of its CAs are trusted")
	case d.Next.IsZero():
		d.ExpiredWarning = "every trusted CA has expired; deliver the current CAs"
	}
	for _, file := range c.Bundles {
		if file.Bundle == nil {
			continue
		}
		d.Next = certfile.Soonest(now, d.Next, certfile.NextDate(file.Bundle.CAs, now))
		d.Warnings = append(d.Warnings, file.Bundle.Repairs...)
	}
	for _, file := range c.Lists {
		d.Warnings = append(d.Warnings, file.Repairs...)
	}
	d.Next = certfile.Soonest(now, d.Next, d.Serve.nextListDate(now), certfile.NextDate(d.Serve.noted, now))
}

// nextListDate returns the next time at which a CRL becomes valid or expires, or its signer
// expires.
func (t *Trust) nextListDate(now time.Time) (next time.Time) {
	for _, list := range t.lists {
		next = certfile.Soonest(now, next, list.ThisUpdate, list.NextUpdate)
		if list.signer != nil {
			next = certfile.Soonest(now, next, list.signer.NotAfter.Add(time.Nanosecond))
		}
	}
	return next
}
