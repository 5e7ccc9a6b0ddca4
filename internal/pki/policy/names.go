package policy

import (
	"crypto/x509"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Coverage is a certificate's subject alternative names, sorted. Unlike
// VerifyHostname, a lookup does not go through all of them. Nobody may change it.
type Coverage []string

// CoverageOf leaves out the common name, which clients ignore.
func CoverageOf(leaf *x509.Certificate) Coverage {
	if len(leaf.DNSNames) == 1 && len(leaf.IPAddresses)+len(leaf.URIs)+len(leaf.EmailAddresses) == 0 && leaf.DNSNames[0] == strings.ToLower(leaf.DNSNames[0]) {
		return leaf.DNSNames // the usual case needs no copy
	}
	withoutCommonName := *leaf
	withoutCommonName.Subject.CommonName = ""
	return certfile.Names(&withoutCommonName)
}

// Has reports whether the certificate has exactly this name, in lower case.
func (c Coverage) Has(name string) bool {
	_, found := slices.BinarySearch(c, name)
	return found
}

// Covers reports whether it has the name or a wildcard for it.
func (c Coverage) Covers(name string) bool { return c.Has(name) || c.Has(Wildcard(name)) }

// Wildcard returns the wildcard that covers a name, or "" if it has one label.
func Wildcard(name string) string {
	if dot := strings.IndexByte(name, '.'); dot > 0 {
		return "*" + name[dot:]
	}
	return ""
}

func droppedNames(old, leaf *x509.Certificate) []string {
	return slices.DeleteFunc(slices.Clone(CoverageOf(old)), CoverageOf(leaf).Covers)
}

// lostHosts returns the hosts that old covers and leaf does not.
func lostHosts(hosts []string, old, leaf *x509.Certificate) (lost []string) {
	if len(hosts) == 0 || len(droppedNames(old, leaf)) == 0 {
		return nil
	}
	had, has := CoverageOf(old), CoverageOf(leaf)
	for _, host := range hosts {
		if had.Covers(host) && !has.Covers(host) {
			lost = append(lost, host)
		}
	}
	return lost
}
