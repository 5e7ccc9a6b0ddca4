package trust

import (
	"crypto/x509"
	"encoding/asn1"
	"iter"
	"slices"

	"golang.org/x/crypto/cryptobyte"
	cbasn1 "golang.org/x/crypto/cryptobyte/asn1"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// A scope says for which certificates a CRL is complete (RFC 5280 §5.2.5). It matters to
// require_crl, and decides which CRLs replace each other. A certificate that a CRL lists is revoked
// even if it is outside the scope.
type scope struct {
	// key differs between the shards of a partitioned CRL.
	key string
	// unknown is set if the CRL has a critical extension that we cannot read.
	unknown bool

	point                                        distributionPoint
	onlyLeaves, onlyCAs, onlyAttribute, indirect bool
}

// A distributionPoint is where a CRL is published.
type distributionPoint struct {
	names []string
	// omitted are the reasons for revocation that this CRL leaves to other CRLs.
	omitted reasons
	// issuer is who signs the CRL.
	issuer certfile.Name
}

// reasons has the bits of ReasonFlags (RFC 5280 §4.2.1.13), the first one highest.
type reasons uint16

const allReasons reasons = 0x7f80

var (
	oidDistributionPoints = asn1.ObjectIdentifier{2, 5, 29, 31}
	tagDirectoryName      = tagged(4).Constructed()
)

// read takes an issuing distribution point.
func (s *scope) read(der cryptobyte.String, rawIssuer []byte) {
	s.key += string(der)
	var fields cryptobyte.String
	ok := der.ReadASN1(&fields, cbasn1.SEQUENCE) && s.point.readNames(&fields, rawIssuer) &&
		readFlag(&fields, 1, &s.onlyLeaves) && readFlag(&fields, 2, &s.onlyCAs) && s.point.readReasons(&fields, 3) &&
		readFlag(&fields, 4, &s.indirect) && readFlag(&fields, 5, &s.onlyAttribute) && fields.Empty()
	s.unknown = s.unknown || !ok
}

// covers returns the reasons of revocation for which the CRL covers a certificate that has this
// distribution point (RFC 5280 §6.3.3).
func (s *scope) covers(cert *x509.Certificate, point distributionPoint) reasons {
	named := func(name string) bool { return slices.Contains(point.names, name) }
	isForOtherKind := s.onlyLeaves && cert.IsCA || s.onlyCAs && !cert.IsCA
	isForOtherPoint := len(s.point.names) > 0 && !slices.ContainsFunc(s.point.names, named)
	if s.onlyAttribute || isForOtherKind || isForOtherPoint {
		return 0
	}
	return allReasons &^ s.point.omitted &^ point.omitted
}

// distributionPoints returns the points that a certificate names. It adds a point for the issuer
// itself, whose CRLs count without being named.
func distributionPoints(cert *x509.Certificate, issuer certfile.Name) []distributionPoint {
	points := []distributionPoint{{names: []string{string(issuer[:])}, issuer: issuer}}
	for _, der := range elements(extension(cert, oidDistributionPoints)) {
		var signers cryptobyte.String
		point := distributionPoint{issuer: issuer}
		if !point.readNames(&der, cert.RawIssuer) || !point.readReasons(&der, 1) ||
			!der.ReadOptionalASN1(&signers, nil, tagged(2).Constructed()) {
			continue
		}
		if signer, ok := directoryName(signers); ok {
			point.issuer = signer
		}
		if len(point.names) == 0 {
			point.names = generalNames(signers)
		}
		points = append(points, point)
	}
	return points
}

func (p *distributionPoint) readNames(der *cryptobyte.String, rawIssuer cryptobyte.String) bool {
	var choice, full, relative, issuer cryptobyte.String
	if !der.ReadOptionalASN1(&choice, nil, tagged(0).Constructed()) ||
		!choice.ReadOptionalASN1(&full, nil, tagged(0).Constructed()) ||
		!choice.ReadOptionalASN1(&relative, nil, tagged(1).Constructed()) || !choice.Empty() {
		return false
	}
	if p.names = generalNames(full); relative.Empty() {
		return true
	}
	if !rawIssuer.ReadASN1(&issuer, cbasn1.SEQUENCE) {
		return false
	}
	var b cryptobyte.Builder
	b.AddASN1(cbasn1.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddBytes(issuer)
		b.AddASN1(cbasn1.SET, func(b *cryptobyte.Builder) { b.AddBytes(relative) })
	})
	whole, err := b.Bytes()
	directory := certfile.NameOf(whole)
	p.names = []string{string(directory[:])}
	return err == nil
}

func (p *distributionPoint) readReasons(der *cryptobyte.String, tag cbasn1.Tag) bool {
	var (
		bits    cryptobyte.String
		present bool
	)
	if !der.ReadOptionalASN1(&bits, &present, tagged(tag)) {
		return false
	}
	if present {
		var padded [3]byte // the count of unused bits comes first
		copy(padded[:], bits)
		p.omitted = ^(reasons(padded[1])<<8 | reasons(padded[2]))
	}
	return true
}

func readFlag(der *cryptobyte.String, tag cbasn1.Tag, flag *bool) bool {
	var value cryptobyte.String
	ok := der.ReadOptionalASN1(&value, nil, tagged(tag))
	*flag = len(value) > 0 && value[0] != 0
	return ok
}

// generalNames returns the names in a form that compares with ==.
func generalNames(der cryptobyte.String) []string {
	var names []string
	for tag, value := range elements(der) {
		if tag == tagDirectoryName {
			directory := certfile.NameOf(value)
			names = append(names, string(directory[:]))
		} else {
			names = append(names, string(rune(tag))+string(value))
		}
	}
	return names
}

// directoryName returns the first distinguished name among general names.
func directoryName(der cryptobyte.String) (certfile.Name, bool) {
	for tag, value := range elements(der) {
		if tag == tagDirectoryName {
			return certfile.NameOf(value), true
		}
	}
	return certfile.Name{}, false
}

// extension returns the content of an extension that is a SEQUENCE, or nothing.
func extension(cert *x509.Certificate, id asn1.ObjectIdentifier) (content cryptobyte.String) {
	for _, extension := range cert.Extensions {
		if value := cryptobyte.String(extension.Value); extension.Id.Equal(id) && value.ReadASN1(&content, cbasn1.SEQUENCE) {
			return content
		}
	}
	return nil
}

// elements yields the tag and content of DER objects that stand one after another.
func elements(der cryptobyte.String) iter.Seq2[cbasn1.Tag, cryptobyte.String] {
	return func(yield func(cbasn1.Tag, cryptobyte.String) bool) {
		var (
			tag   cbasn1.Tag
			value cryptobyte.String
		)
		for der.ReadAnyASN1(&value, &tag) {
			if !yield(tag, value) {
				return
			}
		}
	}
}
