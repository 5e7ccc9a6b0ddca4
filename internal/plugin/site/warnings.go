package site

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// UncoveredWarning is that of a host which no certificate covers.
func UncoveredWarning(host string) string {
	return "no certificate of the site covers its host " + fault.Printable(host) + "; issue one for that name, or take the name out of the site"
}

// warnings names the hosts that a pair leaves uncovered, and the first name for
// which another certificate is served.
func (x *index) warnings(own *mount.Served) (warnings []string) {
	names, g := []string(own.Coverage), own.Mount.Group()
	if o := g.Options(); !o.Glob && len(o.Hosts) > 0 {
		names = nil
		for _, host := range o.Hosts {
			if own.Coverage.Covers(host) {
				names = append(names, host)
			} else if !x.covered(host, g, own.Mount) && !x.besideGlob(host, g) && !policy.IsOnlySPIFFE(own.Pair.Leaf()) {
				warnings = append(warnings, UncoveredWarning(host))
			}
		}
	}
	isOwn := certfile.CopyOf(own.Pair.Leaf())
	for _, name := range names {
		if other := x.shadowing(own, name, isOwn); other != nil {
			return append(warnings, fmt.Sprintf("another certificate, with serial %x, is served for %s; remove one of the two, or put this one first", other.SerialNumber, name))
		}
	}
	return warnings
}

// besideGlob reports whether a group shares a host's site with a glob, which answers for the host.
func (x *index) besideGlob(host string, g *mount.Group) bool {
	for _, server := range x.servers {
		if s := server.closest(host); s != nil && s.hasGlob && s.has(g) {
			return true
		}
	}
	return false
}

// shadowing returns the certificate that is served for a name in place of a mount's
// own, to the clients that support its type of key. It returns nil if none is.
func (x *index) shadowing(own *mount.Served, name string, isOwn func(*x509.Certificate) bool) (shadowing *x509.Certificate) {
	leaf, source := own.Pair.Leaf(), x.sourceOf(own)
	sameType := func(cert *tls.Certificate) bool { return cert.Leaf.PublicKeyAlgorithm == leaf.PublicKeyAlgorithm }
	fromCache := func() *x509.Certificate {
		for _, e := range x.cached(name) {
			if sameType(&e.Certificate) && certfile.InDate(e.Leaf, time.Now()) {
				return e.Leaf
			}
		}
		return leaf
	}
	if len(source.Tags) == 0 { // with tags and no site, only the connection policies know
		shadowing = fromCache()
	}
	for _, server := range x.servers {
		if !slices.ContainsFunc(append(server.sitesFor(nil, name), server.byHost[""]), func(s *site) bool { return s != nil && s.has(source.Group()) }) {
			continue
		}
		if served, givesWay := server.closest(name).choose(name, sameType); served == nil || givesWay {
			shadowing = fromCache()
		} else {
			shadowing = served.Pair.Leaf()
		}
		if isOwn(shadowing) {
			break
		}
	}
	if isOwn(shadowing) {
		return nil
	}
	return shadowing
}
