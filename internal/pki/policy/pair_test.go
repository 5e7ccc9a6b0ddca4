package policy

import (
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	root    = pki.NewCA("public root")
	issuer  = root.Intermediate("issuer")
	private = pki.NewCA("private root").Intermediate("private issuer")
)

func parse(cert *pki.Cert, chain ...*pki.Cert) certfile.Parsed {
	text := cert.ChainPEM()
	if len(chain) > 0 {
		text = pki.Bundle(chain...)
	}
	return certfile.ParsePair(certfile.File{Name: "tls.crt", Data: text}, certfile.File{Name: "tls.key", Data: cert.KeyPEM()}, nil)
}

// A mount has what a real one keeps between decisions.
type mount struct {
	Pairs
	rules Rules
	roots *Roots
}

func newMount(edits ...func(*mount)) *mount {
	m := &mount{roots: NewRoots(pki.Pool(root), nil), rules: Rules{Role: status.RoleServer, Hosts: []string{"a.app.test"}}}
	for _, edit := range edits {
		if edit != nil {
			edit(m)
		}
	}
	return m
}

func (m *mount) deliver(files certfile.Parsed, now time.Time) Outcome {
	m.Pairs = Decide(m.Pairs, files.Pair, m.rules, m.roots, now)
	return m.Outcome("/m", files, files.Fault, now)
}

func (m *mount) check(pair *certfile.Pair) *Entry {
	return Check(NewEntry(pair), m.rules, m.roots, m.LastGood, time.Now())
}

// These edit a new mount.

func trustPrivate(m *mount) {
	m.roots, m.rules.HasTrust = NewRoots(pki.Pool(private.Parent), nil), true
}
func asIdentity(m *mount) { m.rules.Role, m.rules.Hosts = status.RoleClient, nil }

func allowing(reason fault.Reason) func(*mount) {
	return func(m *mount) { m.rules.Allow = append(m.rules.Allow, reason) }
}

func TestWhatIsHeldBack(t *testing.T) {
	own := pki.Names("a.app.test")
	stray := root.Intermediate("next issuer").Leaf(own)
	constrained := root.Intermediate("constrained", func(c *pki.Cert) { c.PermittedDNSDomains = []string{"app.test"} })
	for name, test := range map[string]struct {
		served    *pki.Cert
		candidate certfile.Parsed
		edit      func(*mount)
		want      fault.Reason
	}{
		"a renewal":                      {issuer.Leaf(own), parse(issuer.Leaf(own)), nil, ""},
		"a new intermediate":             {issuer.Leaf(own), parse(stray), nil, ""},
		"a wildcard takes over":          {issuer.Leaf(own), parse(issuer.Leaf(pki.Names("*.app.test"))), nil, ""},
		"a name that no site uses":       {issuer.Leaf(pki.Names("a.app.test", "b.test")), parse(issuer.Leaf(own)), nil, ""},
		"within a private PKI":           {private.Leaf(own), parse(pki.NewCA("other").Leaf(own)), nil, ""},
		"with no system roots":           {issuer.Leaf(own), parse(private.Leaf(own)), func(m *mount) { m.roots = NewRoots(nil, nil) }, ""},
		"a staging CA":                   {issuer.Leaf(own), parse(private.Leaf(own)), nil, fault.Untrusted},
		"the old intermediate":           {issuer.Leaf(own), parse(stray, stray, issuer), nil, fault.Untrusted},
		"a name outside a constraint":    {constrained.Leaf(own), parse(constrained.Leaf(pki.Names("a.app.test", "b.test"))), nil, fault.Untrusted},
		"outside the trust option":       {private.Leaf(own), parse(issuer.Leaf(own)), trustPrivate, fault.Untrusted},
		"into the trust option":          {issuer.Leaf(own), parse(private.Leaf(own)), trustPrivate, ""},
		"early, and no more than that":   {issuer.Leaf(own), parse(stray.Parent.Leaf(own, pki.Valid(time.Hour, 2*time.Hour))), nil, fault.NotYetValid},
		"a private issuer that is no CA": {private.Leaf(own), parse(private.Parent.Intermediate("no CA", func(c *pki.Cert) { c.IsCA = false }).Leaf(own)), nil, fault.Untrusted},
	} {
		t.Run(name, func(t *testing.T) {
			deliver := func(edit func(*mount)) (*certfile.Pair, Outcome) {
				m := newMount(test.edit, edit)
				m.deliver(parse(test.served), time.Now())
				outcome := m.deliver(test.candidate, time.Now())
				return m.Main().Pair, outcome
			}
			if test.want != "" {
				served, outcome := deliver(nil)
				if served == test.candidate.Pair {
					t.Error("the new pair is served")
				}
				if got := reasonOf(outcome.Fault); got != test.want {
					t.Fatalf("the reason is %q, want %q", got, test.want)
				}
				for _, override := range []string{"allow " + string(test.want), "accept --path /m"} {
					if !strings.Contains(outcome.Fault.Remedy, override) {
						t.Errorf("the remedy does not name %q: %s", override, outcome.Fault.Remedy)
					}
				}
			}
			served, outcome := deliver(allowing(test.want))
			if served != test.candidate.Pair {
				t.Error("with nothing against it, the new pair is not served")
			}
			if outcome.Fault != nil {
				t.Errorf("with nothing against the new pair, there is the fault %+v", outcome.Fault)
			}
		})
	}
}

func TestFleetUnderOneIssuerIsVerifiedOnce(t *testing.T) {
	roots := NewRoots(pki.Pool(root), nil)
	if first := roots.PathsOf(parse(issuer.Leaf()).Pair); !first.Verified(time.Now()) || roots.PathsOf(parse(issuer.Leaf()).Pair) != first {
		t.Fatal("the second leaf does not share the paths of the first")
	}
}

func TestLeafThatOnlyNamesItsIssuerSharesNoPaths(t *testing.T) {
	roots := NewRoots(pki.Pool(root), nil)
	roots.PathsOf(parse(issuer.Leaf()).Pair)
	namesake := pki.NewCA("issuer")
	namesake.SubjectKeyId = nil
	forged := namesake.Leaf()
	if roots.PathsOf(parse(forged, forged, issuer).Pair).Verified(time.Now()) {
		t.Fatal("it counts as verified")
	}
}

func TestPairThatTakesOverAtExpiryKeepsItsReason(t *testing.T) {
	m := newMount()
	m.deliver(parse(issuer.Leaf(pki.Valid(-time.Hour, time.Hour))), time.Now())
	for range 2 {
		staging := parse(private.Leaf())
		d := m.deliver(staging, time.Now().Add(2*time.Hour))
		if m.Main().Pair != staging.Pair || d.Fault == nil || d.Fault.Reason != fault.Untrusted {
			t.Fatalf("got %s with %+v, want it served as untrusted", d.State, d.Fault)
		}
	}
}
