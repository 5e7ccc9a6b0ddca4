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
	Name   string
	Bundle *certfile.Bundle
	Fault  *fault.Fault
	// Foreign is set if a glob found the file, and it holds other things than
	// CAs. That is a fault only if it used to hold some.
	Foreign bool
	// Required is set for a file whose fault fails a start, whatever the others hold.
	Required bool
	// Withdrawn is set for a glob whose directory is there, and has no match.
	Withdrawn bool
	// Lists are those inside the file.
	Lists ListFile
}

// ParseBundleFile reads every CA of a file, or none.
func ParseBundleFile(file certfile.File) BundleFile {
	bundle, f := certfile.ParseBundle(file)
	parsed := BundleFile{Name: file.Name, Bundle: bundle, Fault: f}
	if bundle != nil && bundle.HasCRLs {
		parsed.Lists = ParseListFile(file)
		parsed.Lists.Repairs = nil // the bundle has them
	}
	return parsed
}

// A Candidate is what the files of a mount last parsed into. A glob that
// matches nothing, or cannot be listed, is one file with that fault.
type Candidate struct {
	Bundles []BundleFile
	Lists   []ListFile
}

// ListFiles returns the files of lists, and the lists inside the bundles.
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
			files[file.Name] = file.Bundle.CAs
		}
	}
	for _, file := range c.ListFiles() {
		lists = append(lists, file.Lists...)
	}
	return files.union(), lists
}

// Options are the parts of the configuration that bear on a decision.
type Options struct {
	// Path is the mount's, for messages.
	Path string
	// OptionalBundle lets the mount serve no CAs until its first good bundle.
	OptionalBundle bool
	// RequireCRL makes a fault of what locks peers out under that rule.
	RequireCRL bool
}

// A Decision says what a mount serves, and what it reports.
type Decision struct {
	// Serve is the served value itself if nothing changed, and nil if the mount cannot start.
	Serve *Trust
	// Fault is the first thing that is wrong. Any others are among the warnings.
	Fault    *fault.Fault
	Warnings []string
	// ExpiredWarning is the warning that every CA has expired.
	ExpiredWarning string
	// ListsDue is the earliest next update of the lists that are still published, or zero.
	ListsDue time.Time
	// Next is when the decision may change by the clock alone, or zero.
	Next time.Time
}

// Decide returns what to serve in place of served, which is nil at the start.
// Each file is validated alone, so that none holds another back. The stored lists
// are in force too.
func Decide(c Candidate, served *Trust, stored Stored, o Options, now time.Time) Decision {
	last := cmp.Or(served, new(Trust))
	files, faults := chooseCAs(c.Bundles, last.files, o.OptionalBundle, now)
	isFatal := func(file BundleFile) bool { return file.Required && slices.Contains(faults, file.Fault) }
	if served == nil && len(faults) > 0 && (len(files) == 0 || slices.ContainsFunc(c.Bundles, isFatal)) {
		return Decision{Fault: faults[0]}
	}
	next, held := last, slices.Concat(last.lists, stored.lists)
	if served == nil || !files.equal(last.files) || anyExpired(last.taught, now) {
		next = newTrust(files)
		held = next.forget(last.taught, held, now)
	}
	listFiles := c.ListFiles()
	next = next.settle(offer(held, listFiles), now)

	r := report{Trust: next, files: listFiles, now: now}
	unusable, fatal := r.unusable()
	if served == nil && fatal != nil && !slices.ContainsFunc(held, func(l list) bool { return !l.adopted }) {
		return Decision{Fault: fatal}
	}
	faults = append(faults, unusable...)
	if len(unusable) == 0 {
		faults = append(faults, r.shortfall())
	}
	if o.RequireCRL {
		faults = append(faults, r.requireCRLFault())
	}

	d := Decision{Serve: next, ListsDue: r.due()}
	if served != nil && next.pool == served.pool && slices.EqualFunc(next.lists, served.lists, list.equal) {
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
	d.Warnings = append(d.Warnings, r.warnings()...)
	return d
}

func anyExpired(certs []*x509.Certificate, now time.Time) bool {
	return slices.ContainsFunc(certs, func(cert *x509.Certificate) bool { return now.After(cert.NotAfter) })
}

// chooseCAs keeps the served CAs of each file unless the file can replace them.
func chooseCAs(files []BundleFile, served bundles, optional bool, now time.Time) (chosen bundles, faults []*fault.Fault) {
	var withdrawal *fault.Fault
	chosen = make(bundles, len(files))
	for _, file := range files {
		if file.Withdrawn || domainOf(file.Name) != "" && file.Fault != nil && file.Fault.Reason == fault.Empty {
			withdrawal = file.Fault
			continue
		}
		cas, f := file.choose(served[file.Name], now)
		if len(cas) > 0 {
			chosen[file.Name] = cas
		}
		if f != nil && (!file.Foreign || len(cas) > 0) && (!optional || len(served) > 0 || !f.Absent()) {
			faults = append(faults, f)
		}
	}
	switch {
	case len(chosen) > 0:
	case withdrawal == nil: // the directory cannot be listed, or has lost its volume
		return served, faults
	case !optional:
		faults = append(faults, withdrawal)
	}
	return chosen, faults
}

func (file BundleFile) choose(served []*x509.Certificate, now time.Time) ([]*x509.Certificate, *fault.Fault) {
	valid := func(ca *x509.Certificate) bool { return certfile.InDate(ca, now) }
	switch {
	case file.Bundle == nil:
		return served, file.Fault
	case slices.ContainsFunc(file.Bundle.CAs, valid), !slices.ContainsFunc(served, valid):
		return file.Bundle.CAs, nil
	case certfile.NextDate(file.Bundle.CAs, now).IsZero():
		return served, fault.New(fault.Expired, file.Name, "every CA has expired").Fix("deliver the current CAs")
	default:
		return served, fault.New(fault.NotYetValid, file.Name, "no CA is valid yet").Fix("wait, or check the clocks")
	}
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
		d.ExpiredWarning = "every trusted CA has expired; deliver the current ones"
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
	d.Next = certfile.Soonest(now, d.Next, d.Serve.nextListDate(now), certfile.NextDate(d.Serve.taught, now))
}

// nextListDate returns when a list next comes into or goes out of date, or its signer does.
func (t *Trust) nextListDate(now time.Time) (next time.Time) {
	for _, list := range t.lists {
		next = certfile.Soonest(now, next, list.ThisUpdate, list.NextUpdate)
		if list.signer != nil {
			next = certfile.Soonest(now, next, list.signer.NotAfter.Add(time.Nanosecond))
		}
	}
	return next
}
