package policy

import (
	"crypto/x509"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/net/idna"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Coverage is the subject alternative names that a client can match, in normal form and sorted.
// Lookups use binary search, where VerifyHostname would go through every name. It must not be
// modified.
type Coverage []string

// CoverageOf returns the names that a leaf covers. It leaves out the common name, which clients
// ignore.
func CoverageOf(leaf *x509.Certificate) Coverage {
	names := leaf.DNSNames
	hasOneName := len(names) == 1 && len(leaf.IPAddresses)+len(leaf.URIs)+len(leaf.EmailAddresses) == 0
	if hasOneName && names[0] == strings.ToLower(names[0]) && IsHostName(names[0]) {
		return names // the usual case needs no copy
	}
	return certfile.Names(&x509.Certificate{
		DNSNames:    slices.DeleteFunc(slices.Clone(leaf.DNSNames), func(name string) bool { return !IsHostName(name) }),
		IPAddresses: leaf.IPAddresses, URIs: leaf.URIs, EmailAddresses: leaf.EmailAddresses,
	})
}

// IsHostName reports whether clients can match a DNS name. CertMagic is laxer than clients: it
// matches an IP address that is written as a DNS name, and matches *.*.* to any name of three
// labels.
func IsHostName(name string) bool {
	return name != "" && !strings.ContainsAny(strings.TrimPrefix(name, "*."), "* @/") && !isAddress(name)
}

func isAddress(name string) bool {
	// The cheap first test spares most names the cost of a failed parse.
	return (strings.Trim(name, "0123456789.") == "" || strings.Contains(name, ":")) && net.ParseIP(name) != nil
}

// Normal returns the one form in which names are compared: ASCII in lower case
// with no trailing dot, or an address as Go prints it. A URI stays as it is.
func Normal(name string) string {
	if ip, err := netip.ParseAddr(strings.Trim(name, "[]")); err == nil {
		return ip.Unmap().WithZone("").String()
	}
	if strings.Contains(name, ":") {
		return name
	}
	if ascii, err := lookupProfile.ToASCII(name); err == nil && !strings.Contains(name, "@") {
		name = ascii
	}
	return strings.ToLower(strings.TrimSuffix(name, "."))
}

// lookupProfile maps names as browsers do, but lets wildcards and underscores pass.
var lookupProfile = idna.New(idna.MapForLookup(), idna.StrictDomainName(false))

// Has reports whether the certificate has exactly this name.
func (c Coverage) Has(name string) bool {
	_, found := slices.BinarySearch(c, name)
	return found
}

// Covers reports whether c has the name, or a wildcard for the name.
func (c Coverage) Covers(name string) bool { return c.Has(name) || c.Has(Wildcard(name)) }

// Serves reports whether c covers a site's host. If the host is a wildcard, any name under the
// wildcard is enough.
func (c Coverage) Serves(host string) bool {
	return c.Covers(host) || strings.Contains(host, "*") && slices.ContainsFunc(c, func(name string) bool { return Matches(host, name) })
}

// Without returns the names in c that other does not cover.
func (c Coverage) Without(other Coverage) []string {
	return slices.DeleteFunc(slices.Clone(c), other.Covers)
}

// Matches reports whether a name fits a site's host, in which any label may be a star.
func Matches(host, name string) bool {
	return slices.EqualFunc(strings.Split(host, "."), strings.Split(name, "."), func(a, b string) bool { return a == "*" || a == b })
}

// Wildcard returns the wildcard that covers a name, or "" if none can.
func Wildcard(name string) string {
	if dot := strings.IndexByte(name, '.'); dot > 0 && !strings.ContainsAny(name, "@/") && !isAddress(name) {
		return "*" + name[dot:]
	}
	return ""
}

// CoversAll reports whether c covers each of the names.
func (c Coverage) CoversAll(names []string) bool {
	return !slices.ContainsFunc(names, func(name string) bool { return !c.Covers(name) })
}

// Count returns how many of the hosts c serves.
func (c Coverage) Count(hosts []string) (n int) {
	for _, host := range hosts {
		if c.Serves(host) {
			n++
		}
	}
	return n
}

// Overlaps reports whether two certificates cover any name in common.
func (c Coverage) Overlaps(other Coverage) bool {
	return slices.ContainsFunc(c, other.Covers) || slices.ContainsFunc(other, c.Covers)
}

// Abridge joins the first few names for a message. A certificate may have thousands.
func Abridge(names []string) string {
	const shown = 10
	if len(names) == 0 {
		return "no name"
	}
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}
