package trust

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"time"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A CRL is one CRL. What it says never changes. Beside its DER, it takes
// 16 bytes for each certificate that it lists.
type CRL struct {
	Issuer                 string
	Number                 *big.Int // nil if the CRL has none
	ThisUpdate, NextUpdate time.Time

	raw       rawCRL
	id        ListID
	issuer    certfile.Name
	rawIssuer []byte
	keyID     []byte
	signature signature
	scope     scope
	// base is set for a delta CRL. It is the number of the complete CRL that the delta adds to.
	base *big.Int
	entries
}

// Len returns how many certificates the CRL revokes.
func (l *CRL) Len() int { return len(l.revoked) }

// A ListFile is what a file of CRLs parsed into.
type ListFile struct {
	Name    string
	Lists   []*CRL
	Repairs []string
	Fault   *fault.Fault
	// Required is set for a file whose fault fails a start.
	Required bool
}

// ParseListFile reads every CRL of a file, or none.
func ParseListFile(file certfile.File) ListFile {
	encoded, repairs, f := certfile.SplitCRLs(file)
	if f != nil {
		return ListFile{Name: file.Name, Fault: f}
	}
	lists := make([]*CRL, len(encoded))
	for i, der := range encoded {
		var err error
		if lists[i], err = parseCRL(der); err != nil {
			err = fmt.Errorf("block %d is not a valid CRL: %w", i+1, err)
			return ListFile{Name: file.Name, Fault: certfile.Malformed(file.Name, err)}
		}
	}
	return ListFile{Name: file.Name, Lists: lists, Repairs: repairs}
}

func parseCRL(der []byte) (*CRL, error) {
	signed, revoked, outline, err := splitCRL(der)
	if err != nil {
		return nil, err
	}
	head, err := x509.ParseRevocationList(outline)
	if err != nil {
		return nil, err
	}
	list := &CRL{
		Issuer: head.Issuer.String(), Number: head.Number, ThisUpdate: head.ThisUpdate, NextUpdate: head.NextUpdate,
		raw: rawCRL{der: der, isLarge: len(der) > largeCRLSize},
		id:  sha256.Sum256(der), issuer: certfile.NameOf(head.RawIssuer), rawIssuer: head.RawIssuer, keyID: head.AuthorityKeyId,
		signature: newSignature(head.SignatureAlgorithm, signed, head.Signature),
	}
	for _, extension := range head.Extensions {
		switch id, value := extension.Id.String(), cryptobyte.String(extension.Value); id {
		case "2.5.29.20", "2.5.29.35": // the number and the key ID, which crypto/x509 has read
		case "2.5.29.27": // delta CRL indicator
			if list.base = new(big.Int); !value.ReadASN1Integer(list.base) {
				return nil, errors.New("malformed delta indicator")
			}
		case "2.5.29.28": // issuing distribution point
			list.scope.read(value, head.RawIssuer)
		default:
			if extension.Critical {
				list.scope.key += id
				list.scope.unknown = true
			}
		}
	}
	list.entries, err = parseEntries(revoked, list.issuer)
	return list, err
}

// splitCRL takes the entries out of a CRL, since crypto/x509 would spend hundreds of bytes on each
// entry. outline is a copy of the CRL without its entries. It always claims version 2, because
// crypto/x509 reads no other version, and "openssl ca -gencrl" writes version 1 when it has no
// crlnumber file.
func splitCRL(der cryptobyte.String) (signed, revoked cryptobyte.String, outline []byte, err error) {
	var list, fields, algorithm, issuer cryptobyte.String
	version := 1
	if !der.ReadASN1(&list, asn1.SEQUENCE) || !list.ReadASN1Element(&signed, asn1.SEQUENCE) ||
		!new(signed).ReadASN1(&fields, asn1.SEQUENCE) ||
		fields.PeekASN1Tag(asn1.INTEGER) && !fields.ReadASN1Integer(&version) ||
		!fields.ReadASN1Element(&algorithm, asn1.SEQUENCE) || !fields.ReadASN1Element(&issuer, asn1.SEQUENCE) {
		return nil, nil, nil, errors.New("malformed header")
	}
	if version != 0 && version != 1 {
		return nil, nil, nil, fmt.Errorf("unsupported version %d", version+1)
	}
	dates := fields
	if skipTime(&fields) {
		skipTime(&fields)
	}
	dates = dates[:len(dates)-len(fields)]
	if !fields.ReadOptionalASN1(&revoked, nil, asn1.SEQUENCE) {
		return nil, nil, nil, errMalformedEntry
	}
	// crypto/x509 ignores unexpected fields here. They might be misplaced entries, so they are an
	// error.
	if rest := fields; !rest.SkipOptionalASN1(tagged(0).Constructed()) || !rest.Empty() {
		return nil, nil, nil, errMalformedEntry
	}

	var b cryptobyte.Builder
	b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
		b.AddASN1(asn1.SEQUENCE, func(b *cryptobyte.Builder) {
			b.AddASN1Int64(1)
			for _, field := range [][]byte{algorithm, issuer, dates, fields} {
				b.AddBytes(field)
			}
		})
		b.AddBytes(list) // the signature
	})
	outline, err = b.Bytes()
	return signed, revoked, outline, err
}

func skipTime(s *cryptobyte.String) bool {
	if s.PeekASN1Tag(asn1.UTCTime) {
		return s.SkipASN1(asn1.UTCTime)
	}
	return s.PeekASN1Tag(asn1.GeneralizedTime) && s.SkipASN1(asn1.GeneralizedTime)
}

func tagged(n asn1.Tag) asn1.Tag { return n.ContextSpecific() }

// overdue reports whether the CRL has expired, which means that its next update is in the past.
func (l *CRL) overdue(now time.Time) bool { return !l.NextUpdate.IsZero() && !now.Before(l.NextUpdate) }
