package trust

import (
	"crypto/x509"
	"fmt"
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
}

// ParseBundleFile reads every CA of a file, or none.
func ParseBundleFile(file certfile.File) BundleFile {
	bundle, f := certfile.ParseBundle(file)
	return BundleFile{Name: file.Name, Bundle: bundle, Fault: f}
}

// A Candidate is what the files of a mount last parsed into. A glob that
// matches nothing, or cannot be listed, is one file with that fault.
type Candidate struct {
	Bundles []BundleFile
	Lists   []ListFile
	// Strays are lists beside the bundle that the mount is not told to enforce.
	// One with a fault is too large to look into.
	Strays []ListFile
}

// Content returns what the files offer.
func (c Candidate) Content() (cas []*x509.Certificate, lists []*CRL) {
	files := make(bundles)
	for _, file := range c.Bundles {
		if file.Bundle != nil {
			files[file.Name] = file.Bundle.CAs
		}
	}
	for _, file := range c.Lists {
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
	// OptionalLists lets the file of lists be absent until it has held one.
	OptionalLists bool
	// RequireCRL makes a fault of what locks peers out under that rule.
	RequireCRL bool
	// OwnDirectory is set if no other bundle is likely to share the directory,
	// so that any list in it is meant for this one.
	OwnDirectory bool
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
// Each file is validated alone, so that none holds another back.
//
// A mount that starts also keeps the lists of earlier in force, which is what
// the previous configuration made of the same bundle.
func Decide(c Candidate, served *Trust, earlier []*Trust, o Options, now time.Time) Decision {
	var (
		files bundles
		held  []edition
	)
	if served != nil {
		files, held = served.files, served.lists
	} else {
		held = adopt(earlier)
	}
	files, faults := chooseCAs(c.Bundles, files, o.OptionalBundle, now)
	next := served
	if served == nil || !files.equal(served.files) {
		next = newTrust(files)
	}

	m := mergeLists(next, held, c.Lists, now)
	shortfall := m.shortfall(c.Lists)
	unusable := len(faults) > 0 && len(files) == 0
	var listFaults []*fault.Fault
	for _, file := range c.Lists {
		switch f := file.Fault; {
		case f == nil:
		case f.Reason != fault.Missing || !o.OptionalLists:
			listFaults = append(listFaults, f)
		case shortfall != nil: // an optional file is missed only by the lists that it used to hold
			shortfall = f
		}
	}
	listFaults = append(listFaults, m.damage()...)
	unusable = unusable || len(listFaults) > 0
	if len(listFaults) == 0 && shortfall != nil {
		listFaults = append(listFaults, shortfall)
	}
	faults = append(faults, listFaults...)
	if served == nil && unusable {
		if len(files) > 0 {
			return Decision{Fault: listFaults[0]}
		}
		return Decision{Fault: faults[0]}
	}

	d := Decision{Serve: next.withLists(m.lists), ListsDue: m.due()}
	if o.RequireCRL {
		if len(m.lists) == 0 && len(listFaults) == 0 {
			faults = append(faults, fault.New(fault.Missing, "", "has no revocation list, so require_crl refuses every peer").
				Fix("supply ca.crl, or name the file with the crl option"))
		} else if f := m.requireCRLFault(); f != nil {
			faults = append(faults, f)
		}
	}
	for i, f := range faults {
		if i == 0 {
			d.Fault = f
		} else {
			d.Warnings = append(d.Warnings, f.Message(o.Path))
		}
	}
	d.warn(c, now)
	d.Warnings = append(d.Warnings, m.warnings()...)
	d.warnOfStrays(c, o.OwnDirectory)
	if o.RequireCRL && len(m.lists) > 0 {
		d.warnOfUnlistedCAs(now)
	}
	return d
}

func adopt(earlier []*Trust) (lists []edition) {
	for _, t := range earlier {
		for _, list := range t.lists {
			if list.adopted = true; !slices.ContainsFunc(lists, func(other edition) bool { return other.id == list.id }) {
				lists = append(lists, list)
			}
		}
	}
	return lists
}

// chooseCAs keeps the served CAs of each file unless the file can replace them.
func chooseCAs(files []BundleFile, served bundles, optional bool, now time.Time) (bundles, []*fault.Fault) {
	var faults []*fault.Fault
	chosen := make(bundles, len(files))
	for _, file := range files {
		cas, f := file.choose(served[file.Name], now)
		if len(cas) > 0 {
			chosen[file.Name] = cas
		}
		if f != nil && (!file.Foreign || len(cas) > 0) && (!optional || len(served) > 0 || !f.Absent()) {
			faults = append(faults, f)
		}
	}
	if len(chosen) == 0 {
		return served, faults // removing the last file is taken for an accident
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
func (d *Decision) warn(c Candidate, now time.Time) {
	d.Next = certfile.NextDate(d.Serve.CAs, now)
	switch {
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
		if file.Bundle.HasCRLs && !slices.ContainsFunc(c.Lists, func(lists ListFile) bool { return lists.Name == file.Name }) {
			d.Warnings = append(d.Warnings, unenforcedIn(file.Name))
		}
	}
	for _, file := range c.Lists {
		d.Warnings = append(d.Warnings, file.Repairs...)
	}
	d.Next = certfile.Soonest(now, d.Next, d.Serve.nextListDate(now))
}

func (d *Decision) warnOfStrays(c Candidate, ownDirectory bool) {
	t := d.Serve
	unenforced := func(crl *CRL) bool {
		stray := edition{CRL: crl}
		return (ownDirectory || len(t.bySubject[crl.issuer]) > 0) &&
			!slices.ContainsFunc(t.byIssuer[crl.issuer], func(list edition) bool { return list.id == crl.id || list.replaces(stray) })
	}
	for _, file := range c.Strays {
		warning := unenforcedIn(file.Name)
		if (file.Fault != nil && ownDirectory || slices.ContainsFunc(file.Lists, unenforced)) && !slices.Contains(d.Warnings, warning) {
			d.Warnings = append(d.Warnings, warning)
		}
	}
}

func unenforcedIn(file string) string {
	return "the revocation lists in " + file + " are not enforced; name the file with the crl option too"
}

func (d *Decision) warnOfUnlistedCAs(now time.Time) {
	unlisted := slices.DeleteFunc(slices.Clone(d.Serve.CAs), func(ca *x509.Certificate) bool {
		return !certfile.InDate(ca, now) || len(d.Serve.byIssuer[certfile.NameOf(ca.RawSubject)]) > 0
	})
	if len(unlisted) == 0 {
		return
	}
	who := unlisted[0].Subject.String()
	if len(unlisted) > 1 {
		who += fmt.Sprintf(" and %d more", len(unlisted)-1)
	}
	d.Warnings = append(d.Warnings, "there is no revocation list of "+who+", so require_crl refuses what they issued")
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
