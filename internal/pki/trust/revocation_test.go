package trust

import (
	"crypto/x509"
	"encoding/asn1"
	"fmt"
	"math/big"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestWhichListsRevoke(t *testing.T) {
	nextKey, namesake, other := upper.Intermediate("issuer"), pki.NewCA("issuer"), pki.NewCA("other")
	nextRoot := pki.NewCA("root")
	for name, c := range map[string]struct {
		cas  []*pki.Cert
		list []byte
		want Reason
	}{
		"of an intermediate outside the bundle":   {cas(root), issuer.CRL(1, leaf), Revoked},
		"naming an intermediate":                  {cas(root), root.CRL(1, upper), Revoked},
		"naming an intermediate in the bundle":    {cas(root, upper), root.CRL(1, upper), Revoked},
		"naming the only CA in the bundle":        {cas(upper), root.CRL(1, upper), Revoked},
		"naming another certificate":              {cas(root), issuer.CRL(1, issuer.Leaf()), accepted},
		"of another issuer, with the same serial": {cas(root), root.CRL(1, leaf), accepted},
		"with the issuer spelt differently":       {cas(root), issuer.List(1, pki.Revoking(leaf), pki.IssuedAs(" ISSUER ")), Revoked},
		"of the issuer's next key":                {cas(root), nextKey.CRL(1, leaf), Revoked},
		"of its next key, in the bundle":          {cas(root, upper, nextKey), nextKey.CRL(1, leaf), Revoked},
		"of the root's next key":                  {cas(root, nextRoot), nextRoot.CRL(1, upper), Revoked},
		"of an unknown namesake":                  {cas(root), namesake.CRL(1, leaf), Revoked},
		"of a namesake proven unrelated":          {cas(root, namesake), namesake.CRL(1, leaf), accepted},
		"indirect":                                {cas(root), other.List(1, pki.Indirect, pki.RevokingFor(leaf)), Revoked},
		"indirect, in a later entry":              {cas(root, other), other.List(1, pki.Indirect, pki.RevokingFor(issuer.Leaf()), pki.Revoking(leaf)), Revoked},
		"indirect, in an earlier entry":           {cas(root), other.List(1, pki.Indirect, pki.Revoking(leaf), pki.RevokingFor(issuer.Leaf())), accepted},
		"a shard":                                 {cas(root), pki.Join(issuer.List(1, pki.Shard("a:1"), pki.Revoking(leaf)), issuer.List(2, pki.Shard("a:2"))), Revoked},
		"overdue":                                 {cas(root), issuer.List(1, pki.Revoking(leaf), pki.Dated(-2*time.Hour, -time.Hour)), Revoked},
		"with a damaged signature":                {cas(root), pki.Damaged(issuer.CRL(1, leaf)), Revoked},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig().deliver(secret(c.cas, c.list))
			r.wantFault(t, "")
			r.wantPeer(t, leaf, c.want)
		})
	}
}

// inAndOutOfTheBundle runs a test with an issuer whose lists can be proven when
// they are read, and with one whose key only a peer brings.
func inAndOutOfTheBundle(t *testing.T, test func(t *testing.T, bundle []*pki.Cert, inside bool)) {
	t.Run("inside", func(t *testing.T) { test(t, cas(root, issuer), true) })
	t.Run("outside", func(t *testing.T) { test(t, cas(root), false) })
}

func TestWhatLiftsARevocation(t *testing.T) {
	first := issuer.List(50, pki.Revoking(leaf))
	for name, c := range map[string]struct {
		next [][]byte
		want Reason
		// These are the faults with the signer in the bundle, and while no peer has presented it.
		inside, outside fault.Reason
	}{
		"a later list":                {[][]byte{issuer.List(51)}, accepted, "", ""},
		"a later list beside it":      {[][]byte{first, issuer.List(51)}, accepted, "", ""},
		"an older list":               {[][]byte{issuer.List(49)}, Revoked, fault.OlderCRL, ""},
		"a twin":                      {[][]byte{issuer.List(50)}, Revoked, "", ""},
		"a lower number, dated later": {[][]byte{issuer.List(7, pki.Dated(0, time.Hour))}, Revoked, fault.OlderCRL, ""},
		"a higher one, dated earlier": {[][]byte{issuer.List(51, pki.Dated(-2*time.Hour, time.Hour))}, Revoked, fault.OlderCRL, ""},
		"a damaged list":              {[][]byte{pki.Damaged(issuer.List(51))}, Revoked, fault.Malformed, ""},
		"a file cut short":            {[][]byte{issuer.List(51)[:90]}, Revoked, fault.Malformed, fault.Malformed},
		"another issuer's list":       {[][]byte{root.List(51)}, Revoked, fault.Missing, ""},
		"no file":                     {nil, Revoked, fault.Missing, ""},
		"another shard":               {[][]byte{issuer.List(51, pki.Shard("a:1"))}, Revoked, fault.Missing, ""},
		"another key's list":          {[][]byte{upper.Intermediate("issuer").List(51)}, Revoked, fault.Missing, ""},
		"another key's, taking over":  {[][]byte{upper.Intermediate("issuer").List(51, pki.Revoking(leaf))}, Revoked, "", ""},
		"an empty delta":              {[][]byte{first, issuer.List(51, pki.DeltaOf(50))}, Revoked, "", ""},
		"a delta that releases it":    {[][]byte{first, issuer.List(51, pki.DeltaOf(50), pki.Releasing(leaf))}, accepted, "", ""},
		"a damaged delta":             {[][]byte{first, pki.Damaged(issuer.List(51, pki.DeltaOf(50), pki.Releasing(leaf)))}, Revoked, fault.Malformed, ""},
		"a delta to a later list":     {[][]byte{first, issuer.List(53, pki.DeltaOf(52), pki.Releasing(leaf))}, Revoked, "", ""},
		"a delta from before it":      {[][]byte{first, issuer.List(49, pki.DeltaOf(48), pki.Releasing(leaf))}, Revoked, "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			inAndOutOfTheBundle(t, func(t *testing.T, bundle []*pki.Cert, inside bool) {
				r := newRig().deliver(secret(bundle, first)).deliver(secret(bundle, c.next...))
				r.wantPeer(t, leaf, c.want)
				r.wantFault(t, map[bool]fault.Reason{true: c.inside, false: c.outside}[inside])

				r.note(secret(bundle, c.next...), upper, issuer)
				r.wantPeer(t, leaf, c.want)
				r.wantFault(t, c.inside)
			})
		})
	}
}

func TestListsThatDisagreeAreBothEnforced(t *testing.T) {
	inAndOutOfTheBundle(t, func(t *testing.T, bundle []*pki.Cert, _ bool) {
		second := issuer.Leaf()
		r := newRig().deliver(secret(bundle, issuer.List(50, pki.Revoking(leaf))))
		r.deliver(secret(bundle, issuer.List(7, pki.Dated(-time.Minute, time.Hour), pki.Revoking(second))))
		r.wantPeer(t, leaf, Revoked)
		r.wantPeer(t, second, Revoked)

		r.deliver(secret(bundle, issuer.List(51, pki.Dated(-time.Second, time.Hour))))
		r.wantFault(t, "")
		r.wantPeer(t, leaf, accepted)
		r.wantPeer(t, second, accepted)
	})
}

func TestDeltas(t *testing.T) {
	inAndOutOfTheBundle(t, func(t *testing.T, bundle []*pki.Cert, _ bool) {
		base := issuer.List(1)
		r := newRig().deliver(secret(bundle, base, issuer.List(2, pki.DeltaOf(1), pki.Revoking(leaf))))
		r.wantPeer(t, leaf, Revoked)

		// List 3 has taken the entry in, and has not arrived.
		r.deliver(secret(bundle, base, issuer.List(4, pki.DeltaOf(3))))
		r.wantPeer(t, leaf, Revoked)
		r.wantWarning(t, "is a delta to CRL 3, which is missing")

		r.deliver(secret(bundle, issuer.List(5)))
		r.wantFault(t, "")
		r.wantWarning(t, "")
		r.wantPeer(t, leaf, accepted)
	})
}

func TestEditionsDoNotPileUp(t *testing.T) {
	for name, c := range map[string]struct {
		bundle  []*pki.Cert
		revoked func() *pki.Cert
		want    int
	}{
		"inside":                  {cas(issuer), func() *pki.Cert { return issuer.Leaf() }, 1},
		"outside, growing":        {cas(root), func() *pki.Cert { return leaf }, maxUnproven},
		"outside, ever different": {cas(root), func() *pki.Cert { return issuer.Leaf() }, maxUnproven},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig()
			for number := range int64(3 * maxUnproven) {
				r.deliver(secret(c.bundle, issuer.List(number, pki.Revoking(c.revoked()))))
			}
			r.wantLists(t, c.want)
			if shown := r.Serve.CRLs(); len(shown) != 1 {
				t.Errorf("%d lists are shown, want the latest", len(shown))
			}
			r.note(secret(c.bundle), upper, issuer).wantLists(t, 1)
		})
	}
}

func TestListOfACAThatHasLeftIsKeptAndNotShown(t *testing.T) {
	for name, c := range map[string]struct {
		old   *pki.Cert
		later time.Duration
		kept  int
	}{
		"a root":                     {pki.NewCA("old"), 0, 2},
		"a root that keeps its name": {pki.NewCA("root"), 0, 2},
		"an intermediate":            {upper, 0, 2},
		"until it expires":           {root.Intermediate("short", pki.Valid(-time.Hour, time.Hour)), 2 * time.Hour, 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig().deliver(secret(cas(c.old, root), c.old.List(9, pki.Revoking(c.old.Leaf())), root.List(1)))
			r.now = r.now.Add(c.later)
			r.deliver(secret(cas(root), root.List(2)))
			r.wantFault(t, "")
			r.wantLists(t, c.kept)
			if shown := r.Serve.CRLs(); len(shown) != 1 {
				t.Errorf("%d lists are shown, want that of the root", len(shown))
			}
		})
	}
}

// Peers can bring a CA that has left the bundle, or a cross-signed copy of it.
func TestListOutlivesItsCAInTheBundle(t *testing.T) {
	old := pki.NewCA("old")
	crossSigned := root.Intermediate("old", pki.Key(old.Key))
	for name, c := range map[string]struct {
		ca, client *pki.Cert
		next       []byte
	}{
		"an intermediate's vanishes":       {issuer, leaf, nil},
		"an intermediate's is cut short":   {issuer, leaf, issuer.List(51)[:90]},
		"an intermediate's goes back":      {issuer, leaf, issuer.List(49)},
		"a cross-signed root's is cut":     {old, crossSigned.Leaf(), old.List(51)[:90]},
		"a cross-signed root's is damaged": {old, crossSigned.Leaf(), pki.Damaged(old.List(51))},
		"a cross-signed root's goes back":  {old, crossSigned.Leaf(), old.List(49)},
	} {
		t.Run(name, func(t *testing.T) {
			list, files := c.ca.List(50, pki.Revoking(c.client)), secret(cas(root))
			r := newRig().deliver(secret(cas(root, c.ca), list)).deliver(files.With("ca.crl", list))
			if c.next != nil {
				files = files.With("ca.crl", c.next)
			}
			r.deliver(files).wantPeer(t, c.client, Revoked)
			r.deliver(files.With("ca.crl", c.ca.List(52))).wantPeer(t, c.client, accepted)
		})
	}
}

// Outside the bundle, nothing tells the good edition from the damaged ones that follow it.
func TestIssuerJoinsTheBundleAfterDamagedEditions(t *testing.T) {
	r := newRig().deliver(secret(cas(root), issuer.List(1, pki.Revoking(leaf))))
	r.deliver(secret(cas(root), pki.Damaged(issuer.List(2, pki.Revoking(leaf)))))
	damaged := pki.Damaged(issuer.List(3))
	r.deliver(secret(cas(root), damaged)).deliver(secret(cas(root, issuer), damaged))
	r.wantFault(t, fault.Malformed)
	r.wantPeer(t, leaf, Revoked)

	r.deliver(secret(cas(root, issuer), issuer.List(4)))
	r.wantFault(t, "")
	r.wantPeer(t, leaf, accepted)
	r.wantLists(t, 1)
}

func TestVanishedListIsAFaultUntilItWasDue(t *testing.T) {
	inAndOutOfTheBundle(t, func(t *testing.T, bundle []*pki.Cert, inside bool) {
		r := newRig().deliver(secret(bundle, issuer.CRL(1, leaf))).note(secret(bundle), upper, issuer)
		r.wantFault(t, fault.Missing)
		r.now = r.Next
		r.deliver(secret(bundle))
		r.wantFault(t, map[bool]fault.Reason{true: fault.Missing}[inside])
		r.wantPeer(t, leaf, Revoked)
		if r.ListsDue.IsZero() == inside {
			t.Errorf("the lists are due at %v", r.ListsDue)
		}
	})
}

func TestRequireCRL(t *testing.T) {
	const url = "http://crl.test/1"
	var (
		sharded   = upper.Leaf(func(c *pki.Cert) { c.CRLDistributionPoints = []string{url} })
		client    = upper.Leaf()
		signer    = root.Intermediate("upper", func(c *pki.Cert) { c.KeyUsage = x509.KeyUsageCRLSign })
		noSigning = root.Intermediate("upper", func(c *pki.Cert) { c.KeyUsage = x509.KeyUsageCertSign })
		rootList  = root.List(1)
	)
	for name, c := range map[string]struct {
		chain [][]byte
		lists [][]byte
		want  Reason
		fault fault.Reason
	}{
		"covered":                   {client.Chain(), [][]byte{rootList, upper.List(1)}, accepted, ""},
		"no list at all":            {client.Chain(), nil, NoCRL, fault.Missing},
		"none for the leaf":         {client.Chain(), [][]byte{rootList}, NoCRL, ""},
		"none for the intermediate": {client.Chain(), [][]byte{upper.List(1)}, NoCRL, fault.Missing},
		"overdue":                   {client.Chain(), [][]byte{rootList, upper.List(1, pki.Dated(-2*time.Hour, -time.Hour))}, NoCRL, fault.Expired},
		"dated ahead":               {client.Chain(), [][]byte{rootList, upper.List(1, pki.Dated(time.Hour, 2*time.Hour))}, NoCRL, fault.NotYetValid},
		"its successor dated ahead": {client.Chain(), [][]byte{rootList, root.List(2, pki.Dated(time.Hour, 2*time.Hour)), upper.List(1)}, accepted, ""},
		"damaged":                   {client.Chain(), [][]byte{rootList, pki.Damaged(upper.List(1))}, NoCRL, ""},
		"only a delta":              {client.Chain(), [][]byte{rootList, upper.List(2, pki.DeltaOf(1))}, NoCRL, ""},
		"an unknown extension":      {client.Chain(), [][]byte{rootList, upper.List(1, pki.Critical(asn1.ObjectIdentifier{1, 2, 3}, nil))}, NoCRL, fault.Malformed},
		"its shard":                 {sharded.Chain(), [][]byte{rootList, upper.List(1, pki.Shard(url))}, accepted, ""},
		"another shard":             {sharded.Chain(), [][]byte{rootList, upper.List(1, pki.Shard(url+"0"))}, NoCRL, ""},
		"for CAs only":              {client.Chain(), [][]byte{rootList, upper.List(1, pki.Scope("\x82\x01\xff"))}, NoCRL, ""},
		"for some reasons":          {client.Chain(), [][]byte{rootList, upper.List(1, pki.Scope("\x83\x02\x05\x60"))}, NoCRL, ""},
		"for all, in two lists":     {client.Chain(), [][]byte{rootList, upper.List(1, pki.Scope("\x83\x02\x05\x60")), upper.List(1, pki.Scope("\x83\x03\x07\x1f\x80"))}, accepted, ""},
		"a separate signing key":    {append(client.Chain(), signer.Raw), [][]byte{rootList, signer.List(1)}, accepted, ""},
		"a signing key not shown":   {client.Chain(), [][]byte{rootList, signer.List(1)}, NoCRL, ""},
		"a revoked signing key":     {append(client.Chain(), signer.Raw), [][]byte{root.CRL(1, signer), signer.List(1)}, NoCRL, ""},
		"a CA that may sign none":   {noSigning.Leaf().Chain(), [][]byte{rootList, noSigning.List(1)}, NoCRL, ""},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig()
			r.options.RequireCRL = true
			r.deliver(secret(cas(root), c.lists...))
			r.wantFault(t, c.fault)
			if got := r.verify(c.chain); got != c.want {
				t.Errorf("refused for %q, want %q", got, c.want)
			}
		})
	}
}

// A peer that could vouch for a list could lift its own revocation.
func TestPeerCannotVouchForAList(t *testing.T) {
	forger := pki.NewCA("issuer", func(c *pki.Cert) { c.SubjectKeyId = issuer.SubjectKeyId })
	r := newRig().deliver(secret(cas(root), issuer.List(1, pki.Revoking(leaf)), forger.List(2)))
	if got := r.verify(append(leaf.Chain(), forger.Raw)); got != Revoked {
		t.Errorf("refused for %q, want %q", got, Revoked)
	}
}

func TestDoubts(t *testing.T) {
	presented := []*x509.Certificate{leaf.Certificate, issuer.Certificate, upper.Certificate}
	for name, c := range map[string]struct {
		files pki.Files
		want  bool
	}{
		"another is revoked":  {secret(cas(root), issuer.CRL(1, issuer.Leaf())), false},
		"its CA is revoked":   {secret(cas(root), upper.CRL(1, issuer)), true},
		"its root is rekeyed": {secret(cas(pki.NewCA("root"))), true},
	} {
		t.Run(name, func(t *testing.T) {
			if got := NewVerifier(newRig().deliver(c.files).Serve, Rules{}).MayRefuse(presented); got != c.want {
				t.Errorf("got %t", got)
			}
		})
	}
}

// Anyone can certify a CA's key, and so offer a path around a revoked certificate.
func TestPeerCannotMakeUpACleanPath(t *testing.T) {
	forger := pki.NewCA("forger")
	r := newRig().deliver(secret(cas(root, upper, issuer), root.CRL(1, upper)))
	if got := r.verify([][]byte{leaf.Raw, forger.Intermediate("upper", pki.Key(upper.Key)).Raw, forger.Raw}); got != Revoked {
		t.Errorf("refused for %q, want %q", got, Revoked)
	}
}

// Nor may that make a namesake pass for a key of the peer's own CA.
func TestPeerCannotMakeUpADelegate(t *testing.T) {
	own, namesake := root.Intermediate("ca"), pki.NewCA("other").Intermediate("ca")
	forger := pki.NewCA("above").Intermediate("forger")
	r := newRig()
	r.options.RequireCRL = true
	r.deliver(secret(cas(root, own, namesake.Parent, namesake), namesake.List(1)))
	chain := [][]byte{own.Leaf().Raw, forger.Intermediate("ca", pki.Key(own.Key)).Raw, forger.Intermediate("ca", pki.Key(namesake.Key)).Raw, forger.Raw}
	if got := r.verify(chain); got != NoCRL {
		t.Errorf("refused for %q, want %q", got, NoCRL)
	}
}

func TestCAWithTwoRootsGoesByBoth(t *testing.T) {
	nextRoot, other := pki.NewCA("root"), pki.NewCA("other")
	nextKey := nextRoot.Intermediate("upper")
	for range 8 { // the bundle is sorted by its bytes
		serial := func(c *pki.Cert) { c.SerialNumber = big.NewInt(rand.Int64()) }
		own := root.Intermediate("upper", serial)
		client, crossSigned := own.Leaf(), other.Intermediate("upper", pki.Key(own.Key), serial)
		newRig().deliver(secret(cas(root, nextRoot, other, own, crossSigned, nextKey), nextKey.CRL(1, client))).wantPeer(t, client, Revoked)
	}
}

func TestManyNamesakesDoNotExhaustTheChecks(t *testing.T) {
	deep := root
	bundle := cas(root)
	for i := range 6 {
		deep = deep.Intermediate(fmt.Sprint("level ", i))
		bundle = append(bundle, deep)
	}
	client := deep.Leaf()
	var lists [][]byte
	for range 12 {
		namesake := pki.NewCA(deep.Subject.CommonName)
		bundle, lists = append(bundle, namesake), append(lists, namesake.CRL(1, client))
	}
	newRig().deliver(secret(bundle, lists...)).wantPeer(t, client, accepted)
}

func TestWhoIsOnlyLate(t *testing.T) {
	client, namesake, overdue := root.Leaf(), pki.NewCA("root"), pki.Dated(-2*time.Hour, -time.Hour)
	for name, c := range map[string]struct {
		lists [][]byte
		want  bool
	}{
		"its list is overdue":           {[][]byte{root.List(1, overdue)}, true},
		"and a namesake has its serial": {[][]byte{root.List(1, overdue), namesake.CRL(1, client)}, true},
		"and names it":                  {[][]byte{root.List(1, overdue, pki.Revoking(client))}, false},
		"it has no list":                {nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig().deliver(secret(cas(root, namesake), c.lists...))
			v := NewVerifier(r.Serve, Rules{RequireCRL: true})
			if got := v.IsOnlyLate([]*x509.Certificate{client.Certificate}, r.now, r.now); got != c.want {
				t.Errorf("got %t", got)
			}
		})
	}
}
