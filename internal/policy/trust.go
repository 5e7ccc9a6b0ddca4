package policy

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/trust"
)

// A TrustCandidate is what the files of a trust mount last parsed into.
type TrustCandidate struct {
	BundleFile, CRLFile   string
	Bundle                *certfile.Bundle
	CRLs                  []*trust.CRL
	CRLRepairs            []string
	BundleFault, CRLFault *fault.Fault
}

// TrustInputs are the options that bear on trust.
type TrustInputs struct {
	Path                  string
	Optional, CRLRequired bool
}

// DecideTrust treats the bundle and the lists apart, so that neither holds the other back.
func DecideTrust(c TrustCandidate, served *trust.Trust, in TrustInputs, now time.Time) Decision[trust.Trust] {
	var (
		cas  []*x509.Certificate
		held []*trust.CRL
	)
	if served != nil {
		cas, held = served.CAs, served.CRLs
	}
	cas, bundleFault := c.chooseCAs(cas, in.Optional, now)
	lists, crlFault := trust.MergeCRLs(c.CRLFile, held, c.CRLs, cas)
	// An optional file is missed only by the lists that it used to hold.
	if f := c.CRLFault; f != nil && (f.Reason != fault.Missing || in.CRLRequired || crlFault != nil) {
		crlFault = f
	}

	d := Decision[trust.Trust]{Serve: served, Outcome: Outcome{State: status.Current}}
	if bundleFault != nil || crlFault != nil {
		f := bundleFault
		if f == nil {
			f = crlFault
		} else if crlFault != nil {
			d.Warnings = append(d.Warnings, crlFault.Message(in.Path))
		}
		kept := Reject(served, f)
		if served == nil {
			return kept
		}
		d.State, d.Fault = kept.State, f
	}
	if served == nil || !served.Is(cas, lists) {
		d.Serve = trust.New(cas, lists)
	}
	c.warn(&d, now)
	return d
}

// chooseCAs keeps the served CAs unless the bundle on disk can replace them.
func (c TrustCandidate) chooseCAs(served []*x509.Certificate, optional bool, now time.Time) ([]*x509.Certificate, *fault.Fault) {
	inDate := func(ca *x509.Certificate) bool { return certfile.InDate(ca, now) }
	switch {
	case optional && len(served) == 0 && c.BundleFault.Absent():
		return nil, nil
	case c.Bundle == nil:
		return served, c.BundleFault
	case slices.ContainsFunc(c.Bundle.CAs, inDate), !slices.ContainsFunc(served, inDate):
		return c.Bundle.CAs, nil
	case certfile.NextDate(c.Bundle.CAs, now).IsZero():
		return served, fault.New(fault.Expired, c.BundleFile, "every CA has expired").Fix("deliver the current CAs")
	default:
		return served, fault.New(fault.NotYetValid, c.BundleFile, "no CA is valid yet").Fix("wait, or check the clocks")
	}
}

func (c TrustCandidate) warn(d *Decision[trust.Trust], now time.Time) {
	cas := d.Serve.CAs
	d.Next = certfile.NextDate(cas, now)
	switch {
	case len(cas) == 0:
		d.Warnings = append(d.Warnings, "there is no bundle yet, so only the system's CAs are trusted")
	case d.Next.IsZero():
		d.Lapse = "every trusted CA has expired; deliver the current ones"
	}
	if c.Bundle != nil {
		d.Next = certfile.Soonest(now, d.Next, certfile.NextDate(c.Bundle.CAs, now))
		d.Warnings = append(d.Warnings, c.Bundle.Repairs...)
		if c.Bundle.HasCRLs && c.CRLFile != c.BundleFile {
			d.Warnings = append(d.Warnings, "the revocation lists in "+c.BundleFile+" are not enforced; name the file with the crl option too")
		}
	}
	d.Warnings = append(d.Warnings, c.CRLRepairs...)
	for _, list := range trust.Newest(d.Serve.CRLs) {
		d.Next = certfile.Soonest(now, d.Next, list.NextUpdate)
		if !list.NextUpdate.IsZero() && !now.Before(list.NextUpdate) && !list.Retired(cas) {
			d.Warnings = append(d.Warnings, "the revocation list of "+list.Issuer+" was due to be replaced at "+date(list.NextUpdate)+", and is still enforced")
		}
	}
}
