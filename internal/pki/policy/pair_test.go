package policy

import (
	"crypto/x509"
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

func inputs() Inputs {
	system := pki.Pool(root)
	return Inputs{Role: status.RoleServer, Hosts: []string{"a.app.test"}, SystemRoots: func() *x509.CertPool { return system }}
}

func TestWhatIsHeldBack(t *testing.T) {
	own := pki.Names("a.app.test")
	stray := root.Intermediate("next issuer").Leaf(own)
	constrained := root.Intermediate("constrained", func(c *pki.Cert) { c.PermittedDNSDomains = []string{"app.test"} })
	trustPrivate := func(in *Inputs) { in.Roots = pki.Pool(private.Parent) }
	for name, test := range map[string]struct {
		served    *pki.Cert
		candidate certfile.Parsed
		edit      func(*Inputs)
		want      fault.Reason
	}{
		"a renewal":                    {issuer.Leaf(own), parse(issuer.Leaf(own)), nil, ""},
		"a new intermediate":           {issuer.Leaf(own), parse(stray), nil, ""},
		"a wildcard takes over":        {issuer.Leaf(own), parse(issuer.Leaf(pki.Names("*.app.test"))), nil, ""},
		"a name that no site uses":     {issuer.Leaf(pki.Names("a.app.test", "b.test")), parse(issuer.Leaf(own)), nil, ""},
		"within a private PKI":         {private.Leaf(own), parse(pki.NewCA("other").Leaf(own)), nil, ""},
		"with no system roots":         {issuer.Leaf(own), parse(private.Leaf(own)), func(in *Inputs) { in.SystemRoots = x509.NewCertPool }, ""},
		"another host":                 {issuer.Leaf(own), parse(issuer.Leaf(pki.Names("b.test"))), nil, fault.LostName},
		"a host in the common name":    {issuer.Leaf(own), parse(issuer.Leaf(func(c *pki.Cert) { c.Subject.CommonName = "a.app.test" })), nil, fault.LostName},
		"a staging CA":                 {issuer.Leaf(own), parse(private.Leaf(own)), nil, fault.Untrusted},
		"the old intermediate":         {issuer.Leaf(own), parse(stray, stray, issuer), nil, fault.Untrusted},
		"a name outside a constraint":  {constrained.Leaf(own), parse(constrained.Leaf(pki.Names("a.app.test", "b.test"))), nil, fault.Untrusted},
		"outside the trust option":     {private.Leaf(own), parse(issuer.Leaf(own)), trustPrivate, fault.Untrusted},
		"into the trust option":        {issuer.Leaf(own), parse(private.Leaf(own)), trustPrivate, ""},
		"early, and no more than that": {issuer.Leaf(own), parse(stray.Parent.Leaf(own, pki.Valid(time.Hour, 2*time.Hour))), nil, fault.NotYetValid},
	} {
		t.Run(name, func(t *testing.T) {
			in, served := inputs(), parse(test.served).Pair
			if test.edit != nil {
				test.edit(&in)
			}
			d := Decide(test.candidate, served, in, time.Now())
			if test.want == "" {
				if d.Serve != test.candidate.Pair || d.Fault != nil {
					t.Fatalf("it was not served cleanly: %+v", d.Fault)
				}
				return
			}
			if d.Serve != served || d.Fault.Reason != test.want {
				t.Fatalf("got %s with %+v, want it held as %s", d.State, d.Fault, test.want)
			}
			if test.want != fault.NotYetValid && !strings.Contains(d.Fault.Remedy, "allow "+string(test.want)) {
				t.Errorf("the remedy does not name the override: %s", d.Fault.Remedy)
			}
			in.Allow = []fault.Reason{test.want}
			if d := Decide(test.candidate, served, in, time.Now()); d.Serve != test.candidate.Pair {
				t.Errorf("allow has no effect: %+v", d.Fault)
			}
		})
	}
}

func TestRenewalNeedsNoRoots(t *testing.T) {
	in := inputs()
	in.SystemRoots = func() *x509.CertPool {
		t.Fatal("the system's roots were loaded")
		return nil
	}
	first := Decide(parse(issuer.Leaf()), nil, in, time.Now())
	Decide(parse(issuer.Leaf()), first.Serve, in, time.Now())
}

func TestRenewalUnderTrustChecksNoSignature(t *testing.T) {
	in := inputs()
	in.Roots = pki.Pool(root)
	first := Decide(parse(issuer.Leaf()), nil, in, time.Now())
	*in.Roots, in.Verified = *x509.NewCertPool(), first.Verified // so any check would fail
	if d := Decide(parse(issuer.Leaf()), first.Serve, in, time.Now()); d.Fault != nil {
		t.Fatalf("the chain was verified again: %+v", d.Fault)
	}
	in.Roots = x509.NewCertPool()
	if d := Decide(parse(issuer.Leaf()), first.Serve, in, time.Now()); d.Fault == nil {
		t.Fatal("the chain was not verified against another bundle")
	}
}

func TestPairThatTakesOverAtExpiryKeepsItsReason(t *testing.T) {
	in, served, staging := inputs(), parse(issuer.Leaf(pki.Valid(-time.Hour, time.Hour))).Pair, parse(private.Leaf())
	in.Verified = Decide(staging, served, in, time.Now()).Verified
	later := time.Now().Add(2 * time.Hour)
	for _, candidate := range []certfile.Parsed{staging, parse(private.Leaf())} {
		d := Decide(candidate, served, in, later)
		if d.Serve != candidate.Pair || d.Fault == nil || d.Fault.Reason != fault.Untrusted {
			t.Fatalf("got %s with %+v, want it served as untrusted", d.State, d.Fault)
		}
		served, in.Verified = d.Serve, d.Verified
	}
}
