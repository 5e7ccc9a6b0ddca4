package certfile

import (
	"crypto/sha256"
	"crypto/x509/pkix"
	"encoding/asn1"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// A Name is the digest of a distinguished name in a normal form. Two names are
// equal if RFC 5280 §7.1 says that they match.
type Name [sha256.Size]byte

// NameOf returns the Name of a distinguished name in DER. A name that cannot be decoded matches
// only the same bytes.
func NameOf(der []byte) Name {
	var rdns pkix.RDNSequence
	if _, err := asn1.Unmarshal(der, &rdns); err != nil {
		return sha256.Sum256(der)
	}
	var normal []byte
	for _, rdn := range rdns {
		attributes := make([]string, len(rdn))
		for i, attribute := range rdn {
			value, ok := attribute.Value.(string)
			if !ok {
				return sha256.Sum256(der)
			}
			attributes[i] = attribute.Type.String() + strconv.Quote(prepare(value))
		}
		slices.Sort(attributes)
		normal = append(normal, "/"+strings.Join(attributes, "+")...)
	}
	return sha256.Sum256(normal)
}

// prepare is the string preparation of RFC 4518: it drops invisible
// characters, and evens out case, composition and white space.
func prepare(value string) string {
	value = strings.Map(func(r rune) rune {
		if !unicode.IsSpace(r) && unicode.In(r, unicode.Cc, unicode.Cf, unicode.Variation_Selector) {
			return -1
		}
		return r
	}, value)
	value = norm.NFKC.String(cases.Fold().String(norm.NFKC.String(value)))
	return strings.Join(strings.Fields(value), " ")
}
