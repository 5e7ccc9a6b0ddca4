package policy

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	clientOnly = pki.Usage(x509.ExtKeyUsageClientAuth)
	early      = pki.Valid(time.Hour, 48*time.Hour)
)

func withMustStaple(c *pki.Cert) {
	c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 1, 24}, Value: pki.Must(asn1.Marshal([]int{5}))}}
}

func stapling(m *mount) { m.rules.Stapling.On = true }

// trustWithCRL sets the trust option to the public root, with a CRL of its issuer.
func trustWithCRL(crl []byte) func(*mount) {
	files := trust.Candidate{
		Bundles: []trust.BundleFile{trust.ParseBundleFile(certfile.File{Name: "ca.crt", Data: pki.Bundle(root)})},
		Lists:   []trust.ListFile{trust.ParseListFile(certfile.File{Name: "ca.crl", Data: crl})},
	}
	return func(m *mount) {
		m.roots, m.rules.HasTrust = NewRoots(nil, trust.Decide(files, nil, trust.News{}, trust.Options{}, time.Now()).Serve), true
	}
}

// pairOf returns a certificate with its chain, or with exactly these issuers.
func pairOf(cert *pki.Cert, issuers ...*pki.Cert) *certfile.Pair {
	if len(issuers) == 0 {
		return parse(cert).Pair
	}
	return parse(cert, append([]*pki.Cert{cert}, issuers...)...).Pair
}

func bare(cert *pki.Cert) *certfile.Pair { return parse(cert, cert).Pair }

func reasonOf(f *fault.Fault) fault.Reason {
	if f == nil {
		return ""
	}
	return f.Reason
}

func wantFaults(t *testing.T, e *Entry, want []fault.Reason) {
	t.Helper()
	var got []fault.Reason
	for _, f := range e.Faults {
		got = append(got, f.Reason)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the faults are %q, want %q", got, want)
	}
}

func TestCheckFindsFaults(t *testing.T) {
	type reasons = []fault.Reason
	listed := issuer.Leaf()
	serverOnly := pki.Usage(x509.ExtKeyUsageServerAuth)
	noNames := func(c *pki.Cert) { c.DNSNames, c.Subject.CommonName = nil, "a.app.test" }
	for name, test := range map[string]struct {
		cert *pki.Cert
		edit func(*mount)
		ocsp *OCSP
		want reasons
	}{
		"a public chain":             {cert: issuer.Leaf()},
		"a private chain":            {cert: private.Leaf()},
		"none of the mount's hosts":  {cert: issuer.Leaf(pki.Names("other.test"))},
		"only a SPIFFE ID":           {cert: private.Leaf(pki.Names("spiffe://prod/web"))},
		"expired":                    {cert: issuer.Leaf(pki.Expired), want: reasons{fault.Expired}},
		"an expired issuer":          {cert: root.Intermediate("old", pki.Expired).Leaf(), want: reasons{fault.Expired}},
		"not yet valid":              {cert: issuer.Leaf(early), want: reasons{fault.NotYetValid}},
		"an issuer not yet valid":    {cert: root.Intermediate("next", early).Leaf(), want: reasons{fault.NotYetValid}},
		"cert-manager's placeholder": {cert: pki.NewCA("cert-manager.local").Leaf(), want: reasons{fault.Temporary}},

		"a server with a client's usage":    {cert: issuer.Leaf(clientOnly), want: reasons{fault.WrongUsage}},
		"an issuer with a client's usage":   {cert: root.Intermediate("clients", clientOnly).Leaf(), want: reasons{fault.WrongUsage}},
		"an identity with a client's usage": {cert: issuer.Leaf(clientOnly), edit: asIdentity},
		"an identity with a server's usage": {cert: issuer.Leaf(serverOnly), edit: asIdentity, want: reasons{fault.WrongUsage}},

		"a server with only a common name":    {cert: issuer.Leaf(noNames), want: reasons{fault.LostName}},
		"an identity with only a common name": {cert: issuer.Leaf(noNames), edit: asIdentity},

		"inside the trust option":  {cert: private.Leaf(), edit: trustPrivate},
		"outside the trust option": {cert: issuer.Leaf(), edit: trustPrivate, want: reasons{fault.Untrusted}},
		"an issuer that is no CA":  {cert: private.Intermediate("no CA", func(c *pki.Cert) { c.IsCA = false }).Leaf(), want: reasons{fault.Untrusted}},

		"revoked by its responder": {cert: issuer.Leaf(), ocsp: &OCSP{Revoked: true}, want: reasons{fault.Revoked}},
		"revoked by a CRL":         {cert: listed, edit: trustWithCRL(issuer.CRL(1, listed)), want: reasons{fault.Revoked}},
		"not on the CRL":           {cert: issuer.Leaf(), edit: trustWithCRL(issuer.CRL(1, listed))},

		"Must-Staple with no staple":    {cert: issuer.Leaf(withMustStaple), edit: stapling, want: reasons{fault.NoStaple}},
		"Must-Staple with a staple":     {cert: issuer.Leaf(withMustStaple), edit: stapling, ocsp: &OCSP{Staple: []byte("good")}},
		"Must-Staple with stapling off": {cert: issuer.Leaf(withMustStaple)},

		"the gravest fault comes first": {
			cert: issuer.Leaf(pki.Expired, clientOnly), ocsp: &OCSP{Revoked: true},
			want: reasons{fault.Revoked, fault.Expired, fault.WrongUsage},
		},
		"faults that pass by waiting come last": {
			cert: issuer.Leaf(early, clientOnly, withMustStaple), edit: stapling,
			want: reasons{fault.WrongUsage, fault.NotYetValid, fault.NoStaple},
		},
	} {
		check := func(edit func(*mount)) *Entry {
			m, e := newMount(test.edit, edit), NewEntry(pairOf(test.cert))
			e.OCSP = test.ocsp
			return Check(e, m.rules, m.roots, Chain{}, time.Now())
		}
		t.Run(name, func(t *testing.T) { wantFaults(t, check(nil), test.want) })
		for i, allowed := range test.want {
			t.Run(name+" with allow "+string(allowed), func(t *testing.T) {
				wantFaults(t, check(allowing(allowed)), slices.Delete(slices.Clone(test.want), i, i+1))
			})
		}
	}
}

func TestCheckFindsDoubts(t *testing.T) {
	public, unverified := pairOf(issuer.Leaf()), pairOf(private.Leaf())
	for name, test := range map[string]struct {
		lastGood, next *certfile.Pair
		edit           func(*mount)
		want           fault.Reason
	}{
		"a private chain with no history":     {next: unverified},
		"a bare leaf with no history":         {next: bare(issuer.Leaf())},
		"a renewal":                           {lastGood: public, next: pairOf(issuer.Leaf())},
		"another public issuer":               {lastGood: public, next: pairOf(root.Intermediate("next").Leaf())},
		"from private to public":              {lastGood: unverified, next: public},
		"from one private CA to another":      {lastGood: unverified, next: pairOf(pki.NewCA("other").Leaf())},
		"other names":                         {lastGood: public, next: pairOf(issuer.Leaf(pki.Names("other.test")))},
		"from public to private":              {lastGood: public, next: unverified, want: fault.Untrusted},
		"from public to self-signed":          {lastGood: public, next: pairOf(pki.NewCA("self", pki.Names(pki.Name))), want: fault.Untrusted},
		"an identity, from public to private": {lastGood: public, next: unverified, edit: asIdentity},

		"a public chain loses its intermediate":  {lastGood: public, next: bare(issuer.Leaf()), want: fault.LostIntermediate},
		"a private chain loses its intermediate": {lastGood: unverified, next: bare(private.Leaf()), want: fault.LostIntermediate},
		"an identity loses its intermediate":     {lastGood: unverified, next: bare(private.Leaf()), edit: asIdentity, want: fault.LostIntermediate},
		"a private chain loses only its root":    {lastGood: pairOf(private.Leaf(), private, private.Parent), next: unverified},
	} {
		check := func(edit func(*mount)) *Entry {
			m := newMount(test.edit, edit)
			m.Pairs = Decide(Pairs{}, test.lastGood, m.rules, m.roots, time.Now())
			return m.check(test.next)
		}
		t.Run(name, func(t *testing.T) {
			e := check(nil)
			wantFaults(t, e, nil)
			if got := reasonOf(e.Doubt); got != test.want {
				t.Errorf("the doubt is %q, want %q", got, test.want)
			}
		})
		if test.want != "" {
			t.Run(name+" with allow", func(t *testing.T) {
				if doubt := check(allowing(test.want)).Doubt; doubt != nil {
					t.Errorf("there is the doubt %+v", doubt)
				}
			})
		}
	}
}

func TestTrustMakesAFaultOfTheDoubtUntrusted(t *testing.T) {
	m := newMount()
	m.deliver(parse(issuer.Leaf()), time.Now())
	m.rules.HasTrust = true
	e := m.check(pairOf(private.Leaf()))
	wantFaults(t, e, []fault.Reason{fault.Untrusted})
	if e.Doubt != nil {
		t.Errorf("there is also the doubt %+v", e.Doubt)
	}
}

func TestChainExpiresWithItsFirstCertificate(t *testing.T) {
	m, shortLived := newMount(), root.Intermediate("short", pki.Valid(-time.Hour, time.Hour))
	e := m.check(pairOf(shortLived.Leaf()))
	if !e.NotAfter.Equal(shortLived.NotAfter) {
		t.Errorf("the chain ends at %v, want its issuer's %v", e.NotAfter, shortLived.NotAfter)
	}
	wantFaults(t, Check(e, m.rules, m.roots, Chain{}, e.Next), []fault.Reason{fault.Expired})
	if !e.Sound() {
		t.Error("the second check changed the entry that it was given")
	}
}
