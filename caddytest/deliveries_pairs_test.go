package caddytest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A delivery is the content of a Secret.
type delivery struct {
	slot *slot
	leaf *pki.Cert
	// cas are delivered beside the leaf.
	cas []*pki.Cert
	// number counts the deliveries of its case.
	number int
	// unusable is set for a key that is not the leaf's, or that TLS cannot use.
	unusable bool
	// public is set if the chain leads to the system's root, and wasGood once it
	// has had no fault and no doubt.
	public, wasGood bool
	// These have the results of keyFits, anchorRoots and verifies. The turn clears verified.
	fits     map[*drawnSite]bool
	anchors  map[int]*x509.CertPool
	verified map[*x509.CertPool]bool
}

// newDelivery dates each leaf a second after the one before, so that it does not
// depend on the machine's speed which was issued last.
func (s *scenario) newDelivery(to *slot, issuer *pki.Cert, options ...pki.Option) *delivery {
	d := &delivery{
		slot: to, number: len(s.deliveries),
		fits: make(map[*drawnSite]bool), anchors: make(map[int]*x509.CertPool), verified: make(map[*x509.CertPool]bool),
	}
	issued := func(c *pki.Cert) { c.NotBefore = s.began.Add(time.Duration(d.number)*time.Second - time.Hour) }
	d.leaf = issuer.Leaf(append([]pki.Option{issued}, options...)...)
	return d
}

func (d *delivery) certificates() []*pki.Cert { return append([]*pki.Cert{d.leaf}, d.cas...) }

// publish swaps the files in as kubelet does, so that Caddy does not wait for them to settle.
func (s *scenario) publish(d *delivery, files pki.Files, what string) {
	to := d.slot
	files.Publish(to.dir)
	d.public = d.leadsToSystemRoot()
	to.onDisk, to.history, s.deliveries[serialOf(d.leaf)] = d, append(to.history, d), d
	s.note("  %s gets %v for %v from %q: %s", to.dir, d, d.leaf.DNSNames, d.leaf.Issuer.CommonName, what)
}

func (s *scenario) nextCAName() string {
	s.cas++
	return fmt.Sprint("CA ", s.cas)
}

// An edit is one change to a certificate. Nothing says whether it does harm:
// that is for a handshake to find.
type edit struct {
	name  string
	apply pki.Option
}

var sharedRSAKey = sync.OnceValue(func() crypto.Signer { return pki.Must(rsa.GenerateKey(rand.Reader, 2048)) })

func onCurve(curve elliptic.Curve) pki.Option {
	return func(c *pki.Cert) { c.Key = pki.Must(ecdsa.GenerateKey(curve, rand.Reader)) }
}

// commonEdits fit leaves and intermediates alike.
var commonEdits = []edit{
	{"expired", pki.Expired},
	{"starts tomorrow", pki.Valid(24*time.Hour, 48*time.Hour)},
	{"for clients", pki.Usage(x509.ExtKeyUsageClientAuth)},
	{"for servers", pki.Usage(x509.ExtKeyUsageServerAuth)},
	{"for any usage", pki.Usage(x509.ExtKeyUsageAny)},
	{"P-384", onCurve(elliptic.P384())},
	{"Ed25519", func(c *pki.Cert) { _, c.Key, _ = ed25519.GenerateKey(nil) }},
	{"an unknown critical extension", func(c *pki.Cert) {
		c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{2, 999, 1}, Critical: true, Value: asn1.NullBytes}}
	}},
}

var leafEdits = slices.Concat(commonEdits, []edit{
	{"no usages", pki.Usage()},
	{"RSA", func(c *pki.Cert) { c.Key = sharedRSAKey() }},
	{"P-256", onCurve(elliptic.P256())},
	{"in capitals", func(c *pki.Cert) { c.DNSNames = strings.Fields(strings.ToUpper(strings.Join(c.DNSNames, " "))) }},
})

func (s *scenario) issuerEdits() []edit {
	return slices.Concat(commonEdits, []edit{
		{"no CA", func(c *pki.Cert) { c.IsCA = false }},
		{"may not sign certificates", func(c *pki.Cert) { c.KeyUsage = x509.KeyUsageDigitalSignature }},
		{"path length 0", func(c *pki.Cert) { c.MaxPathLenZero = c.IsCA }},
		{"permits only app", func(c *pki.Cert) { c.PermittedDNSDomains = []string{"app" + s.domain} }},
		{"excludes b.app and t1.shop", func(c *pki.Cert) { c.ExcludedDNSDomains = []string{"b.app" + s.domain, "t1.shop" + s.domain} }},
	})
}

// drawEdits takes each edit with a small chance, and a date at the turn with a larger one.
func (s *scenario) drawEdits(edits []edit, odds int, turn time.Time) (options []pki.Option, names []string) {
	edits = slices.DeleteFunc(slices.Clone(edits), func(edit) bool { return !s.oneIn(odds) })
	switch draw := s.IntN(odds / 3); {
	case turn.IsZero():
	case draw == 0:
		edits = append(edits, edit{"starts at the turn", func(c *pki.Cert) { c.NotBefore = turn }})
	case draw <= 2:
		edits = append(edits, edit{"ends at the turn", func(c *pki.Cert) { c.NotAfter = turn }})
	}
	for _, e := range edits {
		options, names = append(options, e.apply), append(names, e.name)
	}
	return options, names
}

// drawIssuer returns nil for a self-signed leaf.
func (s *scenario) drawIssuer(to *slot, turn time.Time) *pki.Cert {
	issuer := to.site.root
	switch draw := s.IntN(20); {
	case draw == 0:
		return nil
	case draw == 1:
		issuer = Root
	case draw == 2 || draw == 3 && to.site.glob:
		issuer = pki.NewCA("a stranger's root")
	case draw == 3:
		issuer = pki.NewCA(issuer.Subject.CommonName)
		s.note("    a namesake of %q", issuer.Subject.CommonName)
	case draw < 12 && to.onDisk != nil:
		return to.onDisk.leaf.Parent
	}
	for range []int{0, 1, 1, 2}[s.IntN(4)] {
		options, edits := s.drawEdits(s.issuerEdits(), 45, turn)
		parent := issuer
		issuer = parent.Intermediate(s.nextCAName(), options...)
		s.note("    %q under %q %q", issuer.Subject.CommonName, parent.Subject.CommonName, edits)
	}
	return issuer
}

// strayNames belong to a site, to a tenant or to nobody.
var strayNames = []string{"a.app", "b.app", "c.app", "m.app", "*.app", "*.wild", "www.wild", "*.auto", "www.auto", "t0.shop", "t1.shop", "*.shop", "*.*", "no.body"}

func (s *scenario) drawNames(to *slot) (names []string) {
	for _, name := range to.names {
		switch _, parent, _ := strings.Cut(name, "."); s.IntN(12) {
		case 0:
		case 1, 2:
			names = append(names, "*."+parent+s.domain)
		default:
			names = append(names, name+s.domain)
		}
	}
	for len(names) == 0 || s.oneIn(4) {
		names = append(names, s.oneOf(strayNames)+s.domain)
	}
	return names
}

// drawCAs adds the leaf's intermediates, with links missing, replaced or doubled.
func (s *scenario) drawCAs(d *delivery) (names []string) {
	for ca := d.leaf.Parent; ca != nil; ca = ca.Parent {
		name := ca.Subject.CommonName
		add := func(cert *pki.Cert, what string) { d.cas, names = append(d.cas, cert), append(names, what+name) }
		switch draw := s.IntN(24); {
		case ca.Parent == nil && draw < 20, draw < 3:
		case ca.Parent == nil, draw > 5:
			add(ca, "")
		case draw == 3:
			add(ca.Parent.Intermediate(name), "a namesake of ")
		default:
			if add(ca.Parent.Intermediate(name, pki.Key(ca.Key), pki.Expired), "an expired copy of "); draw == 4 {
				add(ca, "")
			}
		}
	}
	return names
}

// deliverRandom delivers a pair that may be wrong in any number of ways.
func (s *scenario) deliverRandom(to *slot, turn time.Time) {
	issuer := s.drawIssuer(to, turn)
	options, edits := s.drawEdits(leafEdits, 24, turn)
	if to.site.options.prefersRSA() && !s.oneIn(4) {
		options, edits = append(options, pki.Key(sharedRSAKey())), append(edits, "RSA")
	}
	// Files that no server can use would fail the config, at a start with a listed mount that has never worked.
	unusable := (to.site.glob || to.lastGood != nil) && s.oneIn(12)
	wrongKey := unusable && s.oneIn(2)
	if unusable && !wrongKey {
		options, edits = append(options, onCurve(elliptic.P224())), append(edits, "P-224")
	}
	d := s.newDelivery(to, issuer, append([]pki.Option{pki.Names(s.drawNames(to)...)}, options...)...)
	d.unusable = unusable
	key := d.leaf.KeyPEM()
	if wrongKey {
		key, edits = Root.Leaf().KeyPEM(), append(edits, "the wrong key")
	}
	caNames := s.drawCAs(d)
	certs := d.certificates()
	if s.oneIn(6) {
		s.Shuffle(len(certs), func(i, j int) { certs[i], certs[j] = certs[j], certs[i] })
		edits = append(edits, "shuffled")
	}
	s.publish(d, pki.Files{"tls.crt": pki.Bundle(certs...), "tls.key": key}, fmt.Sprintf("%q with %q", edits, caNames))
}

// deliverFirst leaves the last tenant to arrive later.
func (s *scenario) deliverFirst() {
	for _, site := range s.sites {
		for _, to := range site.slots[:min(2, len(site.slots))] {
			s.deliverRandom(to, time.Time{})
		}
	}
}
