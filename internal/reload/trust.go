package reload

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/snapshot"
	"github.com/certmount/caddy-certmount/internal/trust"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// A Trust is a mount of CAs and revocation lists.
type Trust = Mount[trust.Trust]

// TrustOptions configure a Trust.
type TrustOptions struct {
	TrustIdentity
	Timing
	// Optional lets the mount serve no CAs until its first good bundle.
	Optional bool
}

// A TrustIdentity is the options that make a trust mount the same mount.
type TrustIdentity struct{ Path, Bundle, CRL string }

// NewTrust returns a mount that is yet to start. It takes over from old, which
// may be nil and otherwise has the same identity.
func NewTrust(env Env, options TrustOptions, old *Trust) *Trust {
	first := &trustReading{
		options:     &options,
		plan:        snapshot.TrustPlan{Bundle: options.Bundle, CRL: options.CRL},
		bundleFault: fault.New(fault.Missing, "", "has not been read"),
	}
	l := label{path: options.Path, file: options.Bundle, role: RoleTrust}
	m := newMount(env, watch.NewLane(1), newFeed[trust.Trust](), l, options.Timing, reading[trust.Trust](first))
	if old == nil {
		return m
	}
	if served, _ := old.Served(); served != nil && (len(served.CAs) > 0 || options.Optional) {
		m.inherit(old, func(previous reading[trust.Trust]) reading[trust.Trust] {
			next := *previous.(*trustReading)
			next.options = &options
			return &next
		})
	}
	return m
}

type trustReading struct {
	options *TrustOptions
	plan    snapshot.TrustPlan

	bundle      *certfile.Bundle
	bundleFault *fault.Fault

	crlFile    string
	crls       []*trust.CRL
	crlRepairs []string
	crlFault   *fault.Fault
}

func (r *trustReading) read(s *snapshot.Snapshot) func() reading[trust.Trust] {
	files := r.plan.Read(s)
	return func() reading[trust.Trust] {
		bundle, crl, plan := files()
		next := &trustReading{options: r.options, plan: plan, crlFile: crl.Name}
		next.bundle, next.bundleFault = certfile.ParseBundle(bundle)
		next.crls, next.crlRepairs, next.crlFault = trust.ParseCRLs(crl)
		return next
	}
}

// judge takes the bundle and the lists apart, so that neither holds the other back.
func (r *trustReading) judge(served *trust.Trust, now time.Time) verdict[trust.Trust] {
	var (
		cas  []*x509.Certificate
		held []*trust.CRL
	)
	if served != nil {
		cas, held = served.CAs, served.CRLs
	}
	cas, bundleFault := r.chooseCAs(cas, now)
	lists, crlFault := trust.MergeCRLs(r.crlFile, held, r.crls, cas)
	// An optional file is missed only by the lists that it used to hold.
	if f := r.crlFault; f != nil && (f.Reason != fault.Missing || r.plan.CRL != "" || crlFault != nil) {
		crlFault = f
	}

	v := verdict[trust.Trust]{serve: served, state: Current}
	if bundleFault != nil || crlFault != nil {
		f := bundleFault
		if f == nil {
			f = crlFault
		} else if crlFault != nil {
			v.warnings = append(v.warnings, crlFault.Message(r.options.Path))
		}
		kept := keep(served, f)
		if served == nil {
			return kept
		}
		v.state, v.fault = kept.state, f
	}
	if served == nil || !served.Is(cas, lists) {
		v.serve = trust.New(cas, lists)
	}
	r.warn(&v, now)
	return v
}

// chooseCAs keeps the served CAs unless the bundle on disk can replace them.
func (r *trustReading) chooseCAs(served []*x509.Certificate, now time.Time) ([]*x509.Certificate, *fault.Fault) {
	inDate := func(ca *x509.Certificate) bool { return certfile.InDate(ca, now) }
	switch {
	case r.options.Optional && len(served) == 0 && r.bundleFault.Absent():
		return nil, nil
	case r.bundle == nil:
		return served, r.bundleFault
	case slices.ContainsFunc(r.bundle.CAs, inDate), !slices.ContainsFunc(served, inDate):
		return r.bundle.CAs, nil
	case certfile.NextDate(r.bundle.CAs, now).IsZero():
		return served, fault.New(fault.Expired, r.plan.Bundle, "every CA has expired").Fix("deliver the current CAs")
	default:
		return served, fault.New(fault.NotYetValid, r.plan.Bundle, "no CA is valid yet").Fix("wait, or check the clocks")
	}
}

func (r *trustReading) warn(v *verdict[trust.Trust], now time.Time) {
	cas := v.serve.CAs
	v.next = certfile.NextDate(cas, now)
	switch {
	case len(cas) == 0:
		v.warnings = append(v.warnings, "there is no bundle yet, so only the system's CAs are trusted")
	case v.next.IsZero():
		v.lapse = "every trusted CA has expired; deliver the current ones"
	}
	if r.bundle != nil {
		v.next = certfile.Soonest(now, v.next, certfile.NextDate(r.bundle.CAs, now))
		v.warnings = append(v.warnings, r.bundle.Repairs...)
		if r.bundle.HasCRLs && r.crlFile != r.plan.Bundle {
			v.warnings = append(v.warnings, "the revocation lists in "+r.plan.Bundle+" are not enforced; name the file with the crl option too")
		}
	}
	v.warnings = append(v.warnings, r.crlRepairs...)
	for _, list := range trust.Newest(v.serve.CRLs) {
		v.next = certfile.Soonest(now, v.next, list.NextUpdate)
		if !list.NextUpdate.IsZero() && !now.Before(list.NextUpdate) && !list.Retired(cas) {
			v.warnings = append(v.warnings, "the revocation list of "+list.Issuer+" was due to be replaced at "+date(list.NextUpdate)+", and is still enforced")
		}
	}
}

func (r *trustReading) describe(served *trust.Trust, s *Status) {
	if served != nil {
		s.Served = summarizeTrust(served.CAs, trust.Newest(served.CRLs))
	}
	if r.bundle != nil {
		s.OnDisk = summarizeTrust(r.bundle.CAs, r.crls)
	}
	if r.plan.Bundle != "" {
		s.Files = append(s.Files, fault.Printable(r.plan.Bundle))
	}
	if len(r.crls) > 0 {
		s.Files = append(s.Files, fault.Printable(r.crlFile))
	}
}

func summarizeTrust(cas []*x509.Certificate, lists []*trust.CRL) *Summary {
	s := new(Summary)
	for i, ca := range cas {
		s.CAs = append(s.CAs, summarize(ca))
		if i == 0 || ca.NotBefore.Before(s.NotBefore) {
			s.NotBefore = ca.NotBefore
		}
		if ca.NotAfter.After(s.NotAfter) {
			s.NotAfter = ca.NotAfter
		}
	}
	for _, list := range lists {
		c := CRLSummary{Issuer: fault.Printable(list.Issuer), ThisUpdate: list.ThisUpdate, NextUpdate: list.NextUpdate, Revoked: list.Len()}
		if list.Number != nil {
			c.Number = list.Number.String()
		}
		s.CRLs = append(s.CRLs, c)
	}
	return s
}
