package trust

import (
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	cbasn1 "golang.org/x/crypto/cryptobyte/asn1"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Peers are patterns for the subject alternative names that may connect.
type Peers []pattern

// A pattern matches names of one type, so that a DNS name never passes for a URI.
type pattern struct {
	tag   cbasn1.Tag
	match func(name string) bool
}

var (
	oidSubjectAltName = asn1.ObjectIdentifier{2, 5, 29, 17}

	tagEmail, tagDNS, tagURI, tagIP = tagged(1), tagged(2), tagged(6), tagged(7)

	// A last label of digits is a mistyped address.
	dnsName = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]*[A-Za-z_-][\w-]*$`)
	// notURI is what parses as a URI and was not meant as one: OpenSSL's DNS:name,
	// host:port, and an IPv6 network.
	notURI = regexp.MustCompile(`(?i)^(dns|ip|email|uri):[^/]|^[^:]*:\d*$|^[[:xdigit:]:]+/\d+$`)

	errWildcard = errors.New(`a wildcard is "*." before a DNS name, or "/*" after a URI`)
)

// ParsePeers refuses a pattern that could match nothing.
func ParsePeers(patterns []string) (Peers, error) {
	peers := make(Peers, len(patterns))
	for i, text := range patterns {
		var err error
		if peers[i], err = parsePattern(text); err != nil {
			return nil, fmt.Errorf("peers: %q can match no certificate: %w", text, err)
		}
	}
	return peers, nil
}

// match reads the names as they were signed, since crypto/x509 normalizes URIs.
func (p Peers) match(leaf *x509.Certificate) bool {
	for tag, name := range elements(extension(leaf, oidSubjectAltName)) {
		if slices.ContainsFunc(p, func(p pattern) bool { return p.tag == tag && p.match(string(name)) }) {
			return true
		}
	}
	return false
}

func parsePattern(text string) (pattern, error) {
	if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return pattern{}, errors.New("names in certificates are ASCII, without spaces")
	}
	if ip, err := netip.ParseAddr(text); err == nil {
		if ip.Zone() != "" {
			return pattern{}, errors.New("an address in a certificate has no zone")
		}
		return pattern{tagIP, func(name string) bool {
			other, _ := netip.AddrFromSlice([]byte(name))
			return other.Unmap() == ip.Unmap()
		}}, nil
	}
	switch {
	case strings.Contains(text, ":"):
		return parseURI(text)
	case strings.Contains(text, "@"):
		return parseEmail(text)
	}
	return parseDNS(text)
}

func parseDNS(text string) (pattern, error) {
	domain, wildcard := strings.CutPrefix(text, "*.")
	switch {
	case strings.Contains(domain, "*"):
		return pattern{}, errWildcard
	case !dnsName.MatchString(domain):
		return pattern{}, errors.New("it is no DNS name, IP address, e-mail address or URI")
	}
	return pattern{tagDNS, func(name string) bool {
		if !wildcard {
			return strings.EqualFold(name, domain)
		}
		label, rest, _ := strings.Cut(name, ".")
		return label != "" && strings.EqualFold(rest, domain)
	}}, nil
}

func parseEmail(text string) (pattern, error) {
	user, domain, _ := strings.Cut(text, "@")
	switch {
	case strings.Contains(text, "*"):
		return pattern{}, errWildcard
	case user == "" || strings.ContainsAny(user, `<>,;`) || !dnsName.MatchString(domain):
		return pattern{}, errors.New("it is no e-mail address")
	}
	return pattern{tagEmail, func(name string) bool {
		rest, ok := strings.CutPrefix(name, user+"@")
		return ok && strings.EqualFold(rest, domain)
	}}, nil
}

func parseURI(text string) (pattern, error) {
	base, wildcard := strings.CutSuffix(text, "/*")
	if strings.Contains(base, "*") {
		return pattern{}, errWildcard
	}
	uri, err := url.Parse(base)
	if err != nil || uri.Scheme == "" || notURI.MatchString(base) {
		return pattern{}, errors.New("it is no URI; write a name with no port, and no prefix such as DNS")
	}
	sound := isPlainPath
	if uri.Scheme == "spiffe" {
		if _, err := spiffeid.FromString(base); err != nil {
			return pattern{}, fmt.Errorf("it is no SPIFFE ID: %w", err)
		}
		sound = isSPIFFEID
	}
	if !wildcard {
		return pattern{tagURI, func(name string) bool { return name == base }}, nil
	}
	if uri.Host == "" && uri.Opaque == "" || !sound(base+"/x") {
		return pattern{}, errors.New(`"/*" must follow a host or a plain path`)
	}
	return pattern{tagURI, func(name string) bool {
		below, ok := strings.CutPrefix(name, base+"/")
		return ok && below != "" && sound(name)
	}}, nil
}

func isSPIFFEID(uri string) bool {
	_, err := spiffeid.FromString(uri)
	return err == nil
}

// isPlainPath reports whether a URI has no way to climb out of a prefix.
func isPlainPath(uri string) bool {
	decoded, err := url.PathUnescape(uri)
	return err == nil && !strings.ContainsAny(decoded, `?#\`) &&
		!slices.ContainsFunc(strings.Split(decoded, "/"), func(segment string) bool { return segment == "." || segment == ".." })
}

// namesOf returns the names of a leaf for a message. The common name is marked, since it
// looks like a DNS name and no DNS pattern matches it.
func namesOf(leaf *x509.Certificate) []string {
	names := certfile.Names(&x509.Certificate{DNSNames: leaf.DNSNames, IPAddresses: leaf.IPAddresses, URIs: leaf.URIs, EmailAddresses: leaf.EmailAddresses})
	if name := leaf.Subject.CommonName; name != "" {
		names = append(names, "cn:"+name)
	}
	return names
}
