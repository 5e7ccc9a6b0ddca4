package trust

import (
	"bytes"
	"crypto/x509"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// bundles are the CAs that each file contributes.
type bundles map[bundleKey][]*x509.Certificate

// A bundleKey is a file, and the index of the mount's path that it is in.
type bundleKey struct {
	path int
	name string
}

// union returns the CAs, sorted and distinct. If one file rejects a CA for clients or for servers,
// that restriction wins over the other files.
func (b bundles) union() []*x509.Certificate {
	cas := slices.Concat(slices.Collect(maps.Values(b))...)
	restricted := slices.DeleteFunc(slices.Clone(cas), func(ca *x509.Certificate) bool { return !isRestricted(ca) })
	cas = slices.DeleteFunc(cas, func(ca *x509.Certificate) bool {
		return slices.ContainsFunc(restricted, func(other *x509.Certificate) bool { return ca.Equal(other) && !sameCA(ca, other) })
	})
	slices.SortFunc(cas, func(a, b *x509.Certificate) int { return bytes.Compare(a.Raw, b.Raw) })
	return slices.CompactFunc(cas, sameCA)
}

func (b bundles) equal(other bundles) bool {
	return maps.EqualFunc(b, other, func(a, b []*x509.Certificate) bool { return slices.EqualFunc(a, b, sameCA) })
}

// sameCA also compares the usage, which a file's trust settings can narrow.
func sameCA(a, b *x509.Certificate) bool {
	return a.Equal(b) && slices.Equal(a.ExtKeyUsage, b.ExtKeyUsage)
}

// isRestricted reports whether a CA's file rejects it for servers or for clients.
func isRestricted(ca *x509.Certificate) bool {
	if len(ca.ExtKeyUsage) != 1 {
		return false
	}
	signed, err := x509.ParseCertificate(ca.Raw)
	return err != nil || !sameCA(ca, signed)
}

func rejectsClients(ca *x509.Certificate) bool {
	return isRestricted(ca) && ca.ExtKeyUsage[0] != x509.ExtKeyUsageClientAuth
}

// spiffeBundle matches the names that SPIFFE gives to the bundle of a trust domain.
var spiffeBundle = regexp.MustCompile(`^(.+)\.spiffe-trust-bundle(\.x509)?\.pem$`)

// domainOf returns the trust domain that a file is for, or "".
func domainOf(file string) string {
	if match := spiffeBundle.FindStringSubmatch(filepath.Base(file)); match != nil {
		return strings.ToLower(match[1])
	}
	return ""
}

// domains returns the SPIFFE trust domains of each CA, by its DER. It leaves out a CA that is also
// in an ordinary bundle, since that CA is not limited to any domain.
func (b bundles) domains() map[string][]string {
	domains := make(map[string][]string)
	for file, cas := range b {
		domain := domainOf(file.name)
		for _, ca := range cas {
			domains[string(ca.Raw)] = append(domains[string(ca.Raw)], domain)
		}
	}
	maps.DeleteFunc(domains, func(_ string, of []string) bool { return slices.Contains(of, "") })
	return domains
}
