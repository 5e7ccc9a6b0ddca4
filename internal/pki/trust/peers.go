package trust

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/asn1"
	"encoding/base64"
	"iter"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	cbasn1 "golang.org/x/crypto/cryptobyte/asn1"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Peers are lists of patterns, any of which may match a leaf. A list may be nil.
type Peers []*Patterns

// Patterns are a set, so that a leaf is matched in the same time however many there are.
// They never change once they are parsed.
type Patterns struct{ set map[pattern]struct{} }

// A pattern is a value in normal form. It matches only its own kind, so that a DNS name
// never passes for a URI.
type pattern struct {
	kind  kind
	value string
}

type kind uint8

const (
	dnsName     kind = iota
	dnsWildcard      // the value is the domain after "*."
	ipAddress
	emailAddress
	uri
	uriPrefix // the value is the URI before "/*"
	publicKey
	// A CA can put any value of the following kinds in anyone's certificate, so they do not identify
	// a host.
	commonName
	unit
	serial
)

var (
	oidSubjectAltName = asn1.ObjectIdentifier{2, 5, 29, 17}
	oidCommonName     = asn1.ObjectIdentifier{2, 5, 4, 3}

	tagEmail, tagDNS, tagURI, tagIP = tagged(1), tagged(2), tagged(6), tagged(7)
)

// Len returns the number of distinct patterns. The list may be nil.
func (p *Patterns) Len() int {
	if p == nil {
		return 0
	}
	return len(p.set)
}

func (p Peers) has(wanted pattern) bool {
	return slices.ContainsFunc(p, func(list *Patterns) bool {
		if list == nil {
			return false
		}
		_, ok := list.set[wanted]
		return ok
	})
}

// find returns the first pattern that matches a leaf.
func (p Peers) find(leaf *x509.Certificate, isDenial bool) (pattern, bool) {
	if len(p) == 0 {
		return pattern{}, false
	}
	for candidate := range patternsOf(leaf, isDenial) {
		if p.has(candidate) {
			return candidate, true
		}
	}
	return pattern{}, false
}

// match reports whether the patterns admit a leaf.
func (p Peers) match(leaf *x509.Certificate) bool {
	_, ok := p.find(leaf, false)
	return ok
}

// identifies reports whether the patterns match a leaf by a name or by its key, which
// replaces the check of an upstream's host name.
func (p Peers) identifies(leaf *x509.Certificate) bool {
	found, ok := p.find(leaf, false)
	return ok && found.kind < commonName
}

// patternsOf yields every pattern that would match a leaf, starting with its names and its key. It
// reads the names as they were signed, since crypto/x509 normalizes URIs. A URI that could escape a
// prefix, such as one with "..", matches no prefix in peers, but matches every prefix of it in
// deny.
func patternsOf(leaf *x509.Certificate, isDenial bool) iter.Seq[pattern] {
	return func(yield func(pattern) bool) {
		for tag, name := range elements(extension(leaf, oidSubjectAltName)) {
			if !yieldAll(yield, patternsOfName(tag, string(name), isDenial)) {
				return
			}
		}
		key := sha256.Sum256(leaf.RawSubjectPublicKeyInfo)
		rest := []pattern{{publicKey, string(key[:])}}
		for _, attribute := range leaf.Subject.Names {
			if value, ok := attribute.Value.(string); ok && attribute.Type.Equal(oidCommonName) {
				rest = append(rest, pattern{commonName, value})
			}
		}
		for _, value := range leaf.Subject.OrganizationalUnit {
			rest = append(rest, pattern{unit, value})
		}
		yieldAll(yield, append(rest, pattern{serial, leaf.SerialNumber.Text(16)}))
	}
}

func yieldAll(yield func(pattern) bool, patterns []pattern) bool {
	return !slices.ContainsFunc(patterns, func(p pattern) bool { return !yield(p) })
}

func patternsOfName(tag cbasn1.Tag, name string, isDenial bool) (patterns []pattern) {
	switch tag {
	case tagDNS:
		name = strings.ToLower(name) // crypto/x509 has made sure that it is ASCII
		patterns = []pattern{{dnsName, name}}
		if label, domain, _ := strings.Cut(name, "."); label != "" && domain != "" {
			patterns = append(patterns, pattern{dnsWildcard, domain})
		}
	case tagIP:
		ip, _ := netip.AddrFromSlice([]byte(name))
		patterns = []pattern{{ipAddress, ip.Unmap().String()}}
	case tagEmail:
		user, domain, _ := strings.Cut(name, "@")
		patterns = []pattern{{emailAddress, user + "@" + strings.ToLower(domain)}}
	case tagURI:
		patterns = []pattern{{uri, name}}
		if !isDenial && !isPlainURI(name) {
			break
		}
		for i := range min(len(name)-1, maxPattern) {
			if name[i] == '/' {
				patterns = append(patterns, pattern{uriPrefix, name[:i]})
			}
		}
	}
	return patterns
}

// isPlainURI reports whether a URI has nothing, such as "..", that could escape a prefix.
func isPlainURI(name string) bool {
	if scheme, _, _ := strings.Cut(name, ":"); strings.EqualFold(scheme, "spiffe") {
		_, err := spiffeid.FromString(name)
		return err == nil
	}
	decoded, err := url.PathUnescape(name)
	return err == nil && !strings.ContainsAny(decoded, `?#\`) &&
		!slices.ContainsFunc(strings.Split(decoded, "/"), func(segment string) bool { return segment == "." || segment == ".." })
}

// String returns the pattern as it is written.
func (p pattern) String() string {
	switch p.kind {
	case dnsWildcard:
		return "*." + p.value
	case uriPrefix:
		return p.value + "/*"
	case publicKey:
		return "spki:" + base64.StdEncoding.EncodeToString([]byte(p.value))
	case commonName:
		return "cn:" + p.value
	case unit:
		return "ou:" + p.value
	case serial:
		return "serial:" + p.value
	}
	return p.value
}

// These bound the output of PatternsFor, since anyone can make a certificate.
const (
	maxShownOfAKind = 10
	maxShownLength  = 300
)

// PatternsFor returns the patterns without a wildcard that would match a leaf. It gives the
// first few of each kind, and leaves out a long pattern, which would not match if it were cut.
func PatternsFor(leaf *x509.Certificate) (patterns []string) {
	shown := make(map[kind]int)
	for p := range patternsOf(leaf, false) {
		text := p.String()
		if p.kind == dnsWildcard || p.kind == uriPrefix {
			continue
		}
		if shown[p.kind] == maxShownOfAKind || len(text) > maxShownLength {
			continue
		}
		if parsed, err := parsePattern(text); err == nil && parsed == p {
			patterns = append(patterns, text)
			shown[p.kind]++
		}
	}
	return patterns
}

// namesOf returns the names of a leaf for a message. The common name is written as its
// pattern, since it looks like a DNS name and no DNS pattern matches it.
func namesOf(leaf *x509.Certificate) []string {
	names := certfile.Names(&x509.Certificate{DNSNames: leaf.DNSNames, IPAddresses: leaf.IPAddresses, URIs: leaf.URIs, EmailAddresses: leaf.EmailAddresses})
	if name := leaf.Subject.CommonName; name != "" {
		names = append(names, pattern{commonName, name}.String())
	}
	return names
}
