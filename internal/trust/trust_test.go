package trust

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	root   = pki.NewCA("root")
	upper  = root.Intermediate("upper")
	issuer = upper.Intermediate("issuer")
	leaf   = issuer.Leaf()
)

func crls(t *testing.T, texts ...[]byte) []*CRL {
	t.Helper()
	lists, _, f := ParseCRLs(certfile.File{Data: pki.Join(texts...)})
	if f != nil {
		t.Fatal(f.Message(""))
	}
	return lists
}

func TestRevocationFollowsTheSigner(t *testing.T) {
	impostor := pki.NewCA("issuer")
	for name, c := range map[string]struct {
		cas     []*pki.Cert
		list    []byte
		revoked bool
	}{
		"by an intermediate outside the bundle": {[]*pki.Cert{root}, issuer.CRL(1, leaf), true},
		"an intermediate":                       {[]*pki.Cert{root}, root.CRL(1, upper), true},
		"an intermediate in the bundle":         {[]*pki.Cert{root, upper}, root.CRL(1, upper), true},
		"another certificate":                   {[]*pki.Cert{root}, issuer.CRL(1, issuer.Leaf()), false},
		"the serial, by another issuer":         {[]*pki.Cert{root}, root.CRL(1, leaf), false},
		"by a namesake of the issuer":           {[]*pki.Cert{root}, impostor.CRL(1, leaf), false},
	} {
		t.Run(name, func(t *testing.T) {
			bundle, _ := certfile.ParseBundle(certfile.File{Data: pki.Bundle(c.cas...)})
			lists, _ := MergeCRLs("ca.crl", nil, crls(t, c.list), bundle.CAs)
			if err := New(bundle.CAs, lists).VerifyClient(leaf.Chain(), time.Now()); (err != nil) != c.revoked {
				t.Fatalf("got %v", err)
			}
		})
	}
}

func TestOnlyALaterListUnrevokes(t *testing.T) {
	cas := []*x509.Certificate{root.Certificate}
	block, _ := pem.Decode(issuer.CRL(9))
	block.Bytes[len(block.Bytes)-3] ^= 1
	for name, c := range map[string]struct {
		offered []byte
		reason  fault.Reason
		revoked bool
	}{
		"later":    {issuer.CRL(6), "", false},
		"older":    {issuer.CRL(4), fault.OlderCRL, true},
		"left out": {root.CRL(1), fault.Missing, true},
		"forged":   {pem.EncodeToMemory(block), fault.Malformed, true},
	} {
		for _, seen := range []bool{true, false} {
			held := crls(t, issuer.CRL(5, leaf))
			if seen && New(cas, held).VerifyClient(leaf.Chain(), time.Now()) == nil {
				t.Fatal("the leaf was not revoked to begin with")
			}
			lists, f := MergeCRLs("ca.crl", held, crls(t, c.offered), cas)
			if err := New(cas, lists).VerifyClient(leaf.Chain(), time.Now()); (err != nil) != c.revoked {
				t.Errorf("%s, issuer seen %t: got %v", name, seen, err)
			}
			if seen && (f == nil && c.reason != "" || f != nil && f.Reason != c.reason) {
				t.Errorf("%s: got %+v, want %q", name, f, c.reason)
			}
		}
	}
}

func TestRememberedVerdictEndsWithItsDatesAndChain(t *testing.T) {
	trust, now := New([]*x509.Certificate{root.Certificate}, nil), time.Now()
	for _, step := range []struct {
		chain [][]byte
		at    time.Time
		ok    bool
	}{
		{leaf.Chain(), now, true},
		{leaf.Chain()[:1], now, false},
		{leaf.Chain(), now, true},
		{leaf.Chain(), leaf.NotAfter.Add(time.Second), false},
		{leaf.Chain(), leaf.NotBefore.Add(-time.Second), false},
		{leaf.Chain(), leaf.NotBefore, true},
		{nil, now, false},
	} {
		if err := trust.VerifyClient(step.chain, step.at); (err == nil) != step.ok {
			t.Fatalf("%d certificates at %v: got %v", len(step.chain), step.at, err)
		}
	}
	chain := leaf.Chain()
	if allocs := testing.AllocsPerRun(10, func() { _ = trust.VerifyClient(chain, now) }); allocs > 0 {
		t.Fatalf("a known chain was verified again, with %v allocations", allocs)
	}
}

func TestNoCAsTrustNoOne(t *testing.T) {
	if New(nil, nil).VerifyClient(leaf.Chain(), time.Now()) == nil {
		t.Fatal("a client was let in")
	}
}

func TestBundleOrderMeansNothing(t *testing.T) {
	a, _ := certfile.ParseBundle(certfile.File{Data: pki.Bundle(root, upper, root)})
	b, _ := certfile.ParseBundle(certfile.File{Data: bytes.TrimSpace(pki.Bundle(upper, root))})
	if !New(a.CAs, nil).Is(b.CAs, nil) {
		t.Fatal("the bundles differ")
	}
}

func FuzzLists(f *testing.F) {
	f.Add(pki.Join(issuer.CRL(2, leaf), root.CRL(1)))
	revoked := issuer.Leaf()
	held, _, _ := ParseCRLs(certfile.File{Data: issuer.CRL(5, revoked)})
	cas := []*x509.Certificate{root.Certificate}
	f.Fuzz(func(t *testing.T, data []byte) {
		offered, _, _ := ParseCRLs(certfile.File{Data: data})
		lists, _ := MergeCRLs("ca.crl", held, offered, cas)
		if New(cas, lists).VerifyClient(revoked.Chain(), revoked.NotBefore) == nil {
			t.Fatal("a file that the issuer did not sign un-revoked a certificate")
		}
	})
}
