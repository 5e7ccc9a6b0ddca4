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
	Inputs
	roots *Roots
}

func newMount() *mount {
	return &mount{roots: NewRoots(pki.Pool(root), nil), Inputs: Inputs{
		Demands:  Demands{Role: status.RoleServer, Hosts: []string{"a.app.test"}, Covered: func(string) bool { return false }},
		Conflict: func(bool) *fault.Fault { return nil },
	}}
}

func (m *mount) deliver(files certfile.Parsed, now time.Time) Decision {
	m.Files, m.Candidate = files, NewOffer(files.Pair, m.roots)
	d := Decide(m.Inputs, now)
	m.Served, m.LastGood = d.Serve, d.LastGood
	return d
}

func TestWhatIsHeldBack(t *testing.T) {
	own := pki.Names("a.app.test")
	stray := root.Intermediate("next issuer").Leaf(own)
	constrained := root.Intermediate("constrained", func(c *pki.Cert) { c.PermittedDNSDomains = []string{"app.test"} })
	trustPrivate := func(m *mount) { m.roots, m.HasTrust = NewRoots(pki.Pool(private.Parent), nil), true }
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
		"another host":                   {issuer.Leaf(own), parse(issuer.Leaf(pki.Names("b.test"))), nil, fault.LostName},
		"a host in the common name":      {issuer.Leaf(own), parse(issuer.Leaf(func(c *pki.Cert) { c.Subject.CommonName = "a.app.test" })), nil, fault.LostName},
		"a staging CA":                   {issuer.Leaf(own), parse(private.Leaf(own)), nil, fault.Untrusted},
		"the old intermediate":           {issuer.Leaf(own), parse(stray, stray, issuer), nil, fault.Untrusted},
		"a name outside a constraint":    {constrained.Leaf(own), parse(constrained.Leaf(pki.Names("a.app.test", "b.test"))), nil, fault.Untrusted},
		"outside the trust option":       {private.Leaf(own), parse(issuer.Leaf(own)), trustPrivate, fault.Untrusted},
		"into the trust option":          {issuer.Leaf(own), parse(private.Leaf(own)), trustPrivate, ""},
		"early, and no more than that":   {issuer.Leaf(own), parse(stray.Parent.Leaf(own, pki.Valid(time.Hour, 2*time.Hour))), nil, fault.NotYetValid},
		"a private issuer that is no CA": {private.Leaf(own), parse(private.Parent.Intermediate("no CA", func(c *pki.Cert) { c.IsCA = false }).Leaf(own)), nil, fault.Untrusted},
	} {
		t.Run(name, func(t *testing.T) {
			deliver := func(allow ...fault.Reason) Decision {
				m := newMount()
				if test.edit != nil {
					test.edit(m)
				}
				m.Allow = allow
				m.deliver(parse(test.served), time.Now())
				return m.deliver(test.candidate, time.Now())
			}
			if test.want != "" {
				d := deliver()
				if d.Serve.Pair == test.candidate.Pair || d.Fault.Reason != test.want {
					t.Fatalf("got %s with %+v, want it held as %s", d.State, d.Fault, test.want)
				}
				if test.want != fault.NotYetValid && !strings.Contains(d.Fault.Remedy, "allow "+string(test.want)) {
					t.Errorf("the remedy does not name the override: %s", d.Fault.Remedy)
				}
			}
			if d := deliver(test.want); d.Serve.Pair != test.candidate.Pair || d.Fault != nil {
				t.Errorf("it was not served cleanly: %+v", d.Fault)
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
		if d.Serve.Pair != staging.Pair || d.Fault == nil || d.Fault.Reason != fault.Untrusted {
			t.Fatalf("got %s with %+v, want it served as untrusted", d.State, d.Fault)
		}
	}
}
