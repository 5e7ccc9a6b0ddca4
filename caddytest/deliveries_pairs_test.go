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
	// cas are delivered beside the leaf. The key may not be the leaf's.
	cas []*pki.Cert
	key *pki.Cert
	// falseLink says that one of cas has an issuer's name and another key.
	falseLink bool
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
		issuer = parent.Intermediate("CA "+rand.Text()[:6], options...)
		s.note("    %q under %q %q", issuer.Subject.CommonName, parent.Subject.CommonName, edits)
	}
	return issuer
}

// strayNames belong to a site, to a tenant or to nobody.
var strayNames = []string{"a.app", "b.app", "c.app", "m.app", "*.app", "*.wild", "*.auto", "www.auto", "t0.shop", "t1.shop", "*.shop", "*.*", "no.body"}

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
			d.falseLink = true
		default:
			if add(ca.Parent.Intermediate(name, pki.Key(ca.Key), pki.Expired), "an expired copy of "); draw == 4 {
				add(ca, "")
			}
		}
	}
	return names
}

func (s *scenario) deliverTo(to *slot, turn time.Time) {
	d, issuer := &delivery{slot: to}, s.drawIssuer(to, turn)
	options, edits := s.drawEdits(leafEdits, 24, turn)
	if to.site.options.prefersRSA() && !s.oneIn(4) {
		options, edits = append(options, pki.Key(sharedRSAKey())), append(edits, "RSA")
	}
	// Files that no server can use would fail the config, at a start with a listed mount that has never worked.
	unusable := (to.site.glob || to.lastGood != nil) && s.oneIn(12)
	if unusable && s.oneIn(2) {
		options, edits, unusable = append(options, onCurve(elliptic.P224())), append(edits, "P-224"), false
	}
	d.leaf = issuer.Leaf(append([]pki.Option{pki.Names(s.drawNames(to)...)}, options...)...)
	if d.key = d.leaf; unusable {
		d.key, edits = Root.Leaf(), append(edits, "the wrong key")
	}
	names := s.drawCAs(d)
	certs := append([]*pki.Cert{d.leaf}, d.cas...)
	if s.oneIn(6) {
		s.Shuffle(len(certs), func(i, j int) { certs[i], certs[j] = certs[j], certs[i] })
		edits = append(edits, "shuffled")
	}
	pki.Files{"tls.crt": pki.Bundle(certs...), "tls.key": d.key.KeyPEM()}.Publish(to.dir)
	to.onDisk, s.deliveries[serialOf(d.leaf)] = d, d
	s.note("  %s gets %s for %v %q from %q, with %q", to.dir, serialOf(d.leaf), d.leaf.DNSNames, edits, d.leaf.Issuer.CommonName, names)
}

// deliverFirst leaves the last tenant to arrive later.
func (s *scenario) deliverFirst() {
	for _, site := range s.sites {
		for _, to := range site.slots[:min(2, len(site.slots))] {
			s.deliverTo(to, time.Time{})
		}
	}
}
