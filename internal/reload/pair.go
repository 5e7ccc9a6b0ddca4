package reload

import (
	"crypto/x509"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/snapshot"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// A Pair is a mount of a certificate and its key.
type Pair = Mount[certfile.Pair]

// PairOptions configure a Pair, or a glob of them.
type PairOptions struct {
	PairIdentity
	Timing
	Allow []fault.Reason
	// Bootstrap lets the mount inherit a stand-in.
	Bootstrap bool

	// For a glob.
	RemoveAfter    time.Duration
	ExclusiveNames bool
}

// A PairIdentity is the options that make a mount the same mount. The last
// good pair outlives a change of any other.
type PairIdentity struct {
	Role                           Role
	Path                           string
	Certificate, Key, PasswordFile string
	Names                          []string
}

// NewPair returns a mount that is yet to start. It takes over from old, which
// may be nil and otherwise has the same identity.
func NewPair(env Env, options PairOptions, old *Pair) *Pair {
	l := label{path: options.Path, file: options.Certificate, role: options.Role}
	return newPair(env, watch.NewLane(1), newFeed[certfile.Pair](), l, &pairReading{options: &options}, old)
}

func newPair(env Env, lane *watch.Lane, out *feed[certfile.Pair], l label, first *pairReading, old *Pair) *Pair {
	o := first.options
	first.path = l.path
	first.plan = snapshot.PairPlan{Named: snapshot.PairFiles{Certificate: o.Certificate, Key: o.Key}, Password: o.PasswordFile}
	first.Fault = fault.New(fault.Missing, "", "has not been read")
	m := newMount(env, lane, out, l, o.Timing, reading[certfile.Pair](first))
	if old == nil {
		return m
	}
	if _, standIn := old.Served(); !standIn || o.Bootstrap {
		m.inherit(old, func(previous reading[certfile.Pair]) reading[certfile.Pair] {
			next := *previous.(*pairReading)
			next.options, next.claims = o, first.claims
			return &next
		})
	}
	return m
}

type pairReading struct {
	certfile.Parsed
	path    string
	options *PairOptions
	claims  *claims // nil outside a glob
	plan    snapshot.PairPlan
}

func (r *pairReading) read(s *snapshot.Snapshot) func() reading[certfile.Pair] {
	parse := r.plan.Read(s)
	return func() reading[certfile.Pair] {
		next := *r
		next.Parsed, next.plan = parse()
		if next.Pair == nil {
			return &next
		}
		if next.Fault = next.unfit(); next.Fault != nil {
			next.Pair = nil
		} else if next.Pair.Equal(r.Pair) {
			next.Pair, next.Leaf = r.Pair, r.Leaf // one copy in memory will do
		}
		return &next
	}
}

// unfit returns what makes a whole pair unusable for this mount.
func (r *pairReading) unfit() *fault.Fault {
	if r.options.Role == RoleServer && len(certfile.Names(r.Leaf)) == 0 {
		return fault.New(fault.Malformed, r.Certificate, "the certificate has no name to be served under").
			Fix("issue it with a subject alternative name")
	}
	for _, name := range r.options.Names {
		if !certfile.Covers(r.Leaf, name) {
			return fault.New(fault.MissingName, r.Certificate, "the certificate does not cover %s", name).
				Fix("issue it with that subject alternative name, or change the names option")
		}
	}
	return nil
}

func (r *pairReading) judge(served *certfile.Pair, now time.Time) verdict[certfile.Pair] {
	v := r.choose(served, now)
	if r.claims != nil && v.serve != served {
		if f := r.claims.claim(r.path, served, v.serve, now); f != nil {
			f.File = r.Certificate
			v = keep(served, f)
		}
	}
	if r.Pair != nil {
		v.next = certfile.NextDate([]*x509.Certificate{r.Leaf}, now)
	}
	if v.serve == nil {
		return v
	}

	if v.state == Current {
		v.warnings = slices.Clone(r.Repairs)
		if v.fault != nil && v.fault.Reason != fault.Expired {
			v.warnings = append(v.warnings, "served for lack of a better pair: "+v.fault.Message(r.path))
		}
	}
	if served != nil && v.serve != served {
		v.notes = droppedNames(served.Leaf(), v.serve.Leaf())
	}
	if r.claims != nil {
		if twin := r.claims.twin(r.path, v.serve); twin != "" {
			v.warnings, v.volatile = append(v.warnings, twin), true
		}
	}
	warnOfDates(&v, now)
	return v
}

// choose is the rule for what replaces what.
func (r *pairReading) choose(served *certfile.Pair, now time.Time) verdict[certfile.Pair] {
	if r.Pair == nil {
		return keep(served, r.Fault)
	}
	if r.Pair.Equal(served) {
		return verdict[certfile.Pair]{serve: served, state: Current, fault: r.worse(nil, now)}
	}
	f := r.worse(served, now)
	if f != nil && served != nil && (certfile.InDate(served.Leaf(), now) || !certfile.InDate(r.Leaf, now)) {
		return keep(served, f)
	}
	return verdict[certfile.Pair]{serve: r.Pair, state: Current, fault: r.worse(nil, now)}
}

// worse returns the first reason, not allowed, to prefer a pair in date to the
// one on disk. The start date comes last: the others will not pass by waiting.
func (r *pairReading) worse(served *certfile.Pair, now time.Time) *fault.Fault {
	counts := func(reason fault.Reason) bool { return !slices.Contains(r.options.Allow, reason) }
	leaf, file := r.Leaf, r.Certificate
	if counts(fault.Expired) && now.After(leaf.NotAfter) {
		return fault.New(fault.Expired, file, "the certificate expired at %s", date(leaf.NotAfter)).Fix("renew it")
	}
	if counts(fault.Temporary) && isTemporary(leaf) && (served == nil || !isTemporary(served.Leaf())) {
		return fault.New(fault.Temporary, file, "the certificate is cert-manager's placeholder").
			Fix("see why the Certificate is not ready")
	}
	if counts(fault.WrongUsage) && !permits(leaf, r.options.Role) {
		return fault.New(fault.WrongUsage, file, "the certificate's extended key usage rules out a TLS %s", r.options.Role).
			Fix("issue it with the usage " + string(r.options.Role) + " auth")
	}
	if counts(fault.LostIntermediate) && served != nil {
		if lost := r.Pair.LostIssuer(served); lost != nil {
			return fault.New(fault.LostIntermediate, file, "the chain lacks its issuer %q, which the served one has", lost.Subject).
				Fix("deliver the full chain")
		}
	}
	if counts(fault.NotYetValid) && now.Before(leaf.NotBefore) {
		return fault.New(fault.NotYetValid, file, "the certificate is not valid before %s", date(leaf.NotBefore)).
			Fix("wait, or check the clocks")
	}
	return nil
}

func isTemporary(cert *x509.Certificate) bool { return cert.Issuer.CommonName == "cert-manager.local" }

func permits(cert *x509.Certificate, role Role) bool {
	usage := x509.ExtKeyUsageServerAuth
	if role == RoleClient {
		usage = x509.ExtKeyUsageClientAuth
	}
	return len(cert.ExtKeyUsage)+len(cert.UnknownExtKeyUsage) == 0 ||
		slices.Contains(cert.ExtKeyUsage, usage) || slices.Contains(cert.ExtKeyUsage, x509.ExtKeyUsageAny)
}

func droppedNames(old, leaf *x509.Certificate) []string {
	names := certfile.Names(leaf)
	dropped := slices.DeleteFunc(certfile.Names(old), func(name string) bool {
		_, kept := slices.BinarySearch(names, name)
		// A common name is a label, unless it is also an alternative name.
		return kept || certfile.Covers(leaf, name) || !certfile.Covers(old, name)
	})
	if len(dropped) == 0 {
		return nil
	}
	return []string{"the certificate no longer covers " + strings.Join(dropped, ", ")}
}

func warnOfDates(v *verdict[certfile.Pair], now time.Time) {
	leaf, extras := v.serve.Leaf(), v.serve.ExtrasExpire()
	lastTenth := leaf.NotAfter.Add(-leaf.NotAfter.Sub(leaf.NotBefore) / 10)
	switch {
	case now.After(leaf.NotAfter):
		v.lapse = "the served certificate expired at " + date(leaf.NotAfter) + "; renew it"
	case !now.Before(lastTenth):
		v.warnings = append(v.warnings, "the served certificate is in the last tenth of its life, and expires at "+date(leaf.NotAfter))
	}
	if !extras.IsZero() && now.After(extras) {
		v.warnings = append(v.warnings, "a certificate in the chain expired at "+date(extras))
	}
	v.next = certfile.Soonest(now, v.next, leaf.NotBefore, lastTenth, leaf.NotAfter.Add(time.Nanosecond), extras.Add(time.Nanosecond))
}

func (r *pairReading) describe(served *certfile.Pair, s *Status) {
	if r.Certificate != "" {
		s.Files = printable(slices.Compact([]string{r.Certificate, r.Key}))
	}
	s.Served = summarizePair(served)
	switch {
	case r.Pair == nil:
		s.OnDisk = summarize(r.Leaf)
	case r.Pair.Equal(served):
		s.OnDisk = s.Served
	default:
		s.OnDisk = summarizePair(r.Pair)
	}
}

func summarizePair(pair *certfile.Pair) *Summary {
	if pair == nil {
		return nil
	}
	s := summarize(pair.Leaf())
	s.Chain = printable(pair.ExtraSubjects())
	return s
}
