package trust

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"math/big"
	"slices"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// A certID stands for an issuer and a serial number: 128 bits of their digest.
type certID struct{ high, low uint64 }

func idOf(issuer certfile.Name, serial *big.Int) certID {
	data := append(make([]byte, 0, 64), issuer[:]...)
	data = append(data, byte(serial.Sign()))
	// FillBytes, unlike Bytes, allocates nothing for each entry of a large CRL.
	start := len(data)
	data = append(data, make([]byte, (serial.BitLen()+7)/8)...)
	serial.FillBytes(data[start:])
	sum := sha256.Sum256(data)
	return certID{binary.BigEndian.Uint64(sum[:]), binary.BigEndian.Uint64(sum[8:])}
}

func (a certID) compare(b certID) int {
	if a.high != b.high {
		return cmp.Compare(a.high, b.high)
	}
	return cmp.Compare(a.low, b.low)
}

// A certSet is sorted.
type certSet []certID

func (s certSet) has(id certID) bool {
	_, found := slices.BinarySearchFunc(s, id, certID.compare)
	return found
}

func (s certSet) includes(other certSet) bool {
	for _, id := range s {
		for len(other) > 0 && other[0] == id {
			other = other[1:]
		}
	}
	return len(other) == 0
}

// entries are the certificates that a CRL lists.
type entries struct {
	revoked certSet
	// released are the certificates whose revocation a delta CRL takes back.
	released certSet
	// speaksFor has the CRL's issuer, and the other issuers that an indirect CRL names.
	speaksFor map[certfile.Name]bool
	// unknownEntry is set if an entry has a critical extension that we do not know.
	unknownEntry bool
}

// The extensions of an entry, as the content of their OIDs.
const (
	oidReasonCode        = "\x55\x1d\x15"
	oidCertificateIssuer = "\x55\x1d\x1d"

	removeFromCRL = 8
)

var errMalformedEntry = errors.New("malformed entry")

func parseEntries(der cryptobyte.String, issuer certfile.Name) (entries, error) {
	count := 0
	for rest := der; rest.SkipASN1(asn1.SEQUENCE); {
		count++
	}
	e := entries{revoked: make(certSet, 0, count), speaksFor: map[certfile.Name]bool{issuer: true}}
	serial := new(big.Int)
	for !der.Empty() {
		var entry, extensions cryptobyte.String
		if !der.ReadASN1(&entry, asn1.SEQUENCE) || !entry.ReadASN1Integer(serial) || !skipTime(&entry) ||
			!entry.ReadOptionalASN1(&extensions, nil, asn1.SEQUENCE) {
			return entries{}, errMalformedEntry
		}
		// An entry's issuer also applies to the entries that follow it (RFC 5280 §5.3.3).
		switch reason, ok := e.readExtensions(extensions, &issuer); {
		case !ok:
			return entries{}, errMalformedEntry
		case reason == removeFromCRL:
			e.released = append(e.released, idOf(issuer, serial))
		default:
			e.revoked = append(e.revoked, idOf(issuer, serial))
		}
	}
	slices.SortFunc(e.released, certID.compare)
	slices.SortFunc(e.revoked, certID.compare)
	e.revoked = slices.Compact(e.revoked)
	return e, nil
}

// readExtensions returns the reason of one entry, and updates the issuer.
func (e *entries) readExtensions(der cryptobyte.String, issuer *certfile.Name) (reason int, ok bool) {
	for !der.Empty() {
		var (
			extension, id, value cryptobyte.String
			critical             bool
		)
		if !der.ReadASN1(&extension, asn1.SEQUENCE) || !extension.ReadASN1(&id, asn1.OBJECT_IDENTIFIER) ||
			extension.PeekASN1Tag(asn1.BOOLEAN) && !extension.ReadASN1Boolean(&critical) ||
			!extension.ReadASN1(&value, asn1.OCTET_STRING) {
			return 0, false
		}
		switch string(id) {
		case oidReasonCode:
			if !value.ReadASN1Enum(&reason) {
				return 0, false
			}
		case oidCertificateIssuer:
			var names cryptobyte.String
			if !value.ReadASN1(&names, asn1.SEQUENCE) {
				return 0, false
			}
			if directory, found := directoryName(names); found {
				*issuer, e.speaksFor[directory] = directory, true
			} else {
				e.unknownEntry = true
			}
		default:
			e.unknownEntry = e.unknownEntry || critical
		}
	}
	return reason, true
}
