package trust

import (
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// chooseCAs returns the CAs of each file, and the faults. A file that is unusable keeps the CAs
// that were served from it.
func chooseCAs(files []BundleFile, served bundles, optional bool, now time.Time) (chosen bundles, faults []*fault.Fault) {
	var emptied *fault.Fault
	chosen = make(bundles, len(files))
	for _, file := range files {
		switch {
		case file.Withdrawn:
			if !optional {
				faults = append(faults, file.Fault)
			}
			continue
		case file.endsDomain():
			emptied = file.Fault
			continue
		}
		cas, f := file.choose(served[file.key()], now)
		if len(cas) > 0 {
			chosen[file.key()] = cas
		} else if !file.Listed && file.isAloneIn(files) {
			// The path cannot be listed or has lost its volume. That does not mean that its files were
			// removed.
			served.copyPath(chosen, file.Path)
		}
		neverHadCAs := file.Foreign && len(cas) == 0
		awaitsFirstBundle := optional && len(served) == 0 && f.Absent()
		if f != nil && !neverHadCAs && !awaitsFirstBundle {
			faults = append(faults, f)
		}
	}
	if len(chosen) == 0 && emptied != nil && !optional {
		faults = append(faults, emptied)
	}
	return chosen, faults
}

// endsDomain reports whether the file is a SPIFFE trust domain's, and has been emptied.
func (file BundleFile) endsDomain() bool {
	return domainOf(file.Name) != "" && file.Fault != nil && file.Fault.Reason == fault.Empty
}

func (file BundleFile) isAloneIn(files []BundleFile) bool {
	return !slices.ContainsFunc(files, func(other BundleFile) bool { return other.Path == file.Path && other.Name != file.Name })
}

func (b bundles) copyPath(to bundles, path int) {
	for key, cas := range b {
		if key.path == path {
			to[key] = cas
		}
	}
}

// choose returns the file's CAs. It returns the served CAs instead if the file is unusable, or if
// only the served CAs are valid now.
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

// restartFault warns of a file that a restart would use in place of the current bundle.
func (file BundleFile) restartFault(path string) *fault.Fault {
	outcome := "fail on it"
	if file.Bundle != nil {
		outcome = "trust its CAs: " + strings.Join(labels(file.Bundle.CAs[:min(len(file.Bundle.CAs), 10)], nil), ", ")
	}
	return fault.New(fault.Ambiguous, file.Name, "is not the bundle that Caddy started with, and a restart would %s", outcome).
		Fix("remove it, name the bundle with the bundle option, or move to it with " + acceptCommand(path))
}

func acceptCommand(path string) string { return "caddy certmount accept --role trust --path " + path }
