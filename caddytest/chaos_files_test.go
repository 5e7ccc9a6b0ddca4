package caddytest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A chaosSite has a pair and a trust mount, and asks clients for a certificate.
type chaosSite struct {
	host, pairDir, trustDir string
	// inPlace has its files overwritten. Otherwise they are swapped as kubelet does.
	inPlace bool

	// pair is the last valid delivery, and pairBroken says that another came after it.
	pair       *pki.Cert
	pairBroken bool
	// guests come and go in the bundle, beside Root, which stays.
	guests    []*chaosCA
	crlNumber int64
	// barred are the clients that Caddy is known to refuse by now. A nil client has no certificate.
	barred atomic.Pointer[[]*pki.Cert]
}

type chaosCA struct {
	*pki.Cert
	bundled bool
	// client is never revoked.
	client  *pki.Cert
	revoked []*pki.Cert
}

func newChaosSite(t *testing.T, host string, inPlace bool) *chaosSite {
	s := &chaosSite{host: host, pairDir: t.TempDir(), trustDir: t.TempDir(), inPlace: inPlace}
	for i := range 4 {
		ca := pki.NewCA(fmt.Sprint("guest ", i, " of ", host))
		s.guests = append(s.guests, &chaosCA{Cert: ca, bundled: i < 2, client: ca.Leaf()})
	}
	s.barred.Store(&[]*pki.Cert{nil})
	return s
}

func (s *chaosSite) put(dir string, files pki.Files) {
	if s.inPlace {
		files.Write(dir)
	} else {
		files.Publish(dir)
	}
}

func (s *chaosSite) renew(ocsp pki.Option) {
	s.pair, s.pairBroken = Issuer.Leaf(pki.Names(s.host), ocsp), false
	s.put(s.pairDir, s.pair.Secret())
}

func (s *chaosSite) trustFiles() pki.Files {
	s.crlNumber++
	cas, crls := []*pki.Cert{Root}, Root.CRL(s.crlNumber)
	for _, ca := range s.guests {
		if ca.bundled {
			cas, crls = append(cas, ca.Cert), pki.Join(crls, ca.CRL(s.crlNumber, ca.revoked...))
		}
	}
	return trust(cas...).With("ca.crl", crls)
}

// putTrust delivers the bundle and its CRLs. First it takes the clients that these
// will admit off the barred ones.
func (s *chaosSite) putTrust() {
	unwanted := s.unwanted()
	barred := slices.DeleteFunc(slices.Clone(*s.barred.Load()), func(client *pki.Cert) bool { return !slices.Contains(unwanted, client) })
	s.barred.Store(&barred)
	s.put(s.trustDir, s.trustFiles())
}

// unwanted returns the clients that the last valid trust files refuse.
func (s *chaosSite) unwanted() []*pki.Cert {
	clients := []*pki.Cert{nil}
	for _, ca := range s.guests {
		clients = append(clients, ca.revoked...)
		if !ca.bundled {
			clients = append(clients, ca.client)
		}
	}
	return clients
}

// revoke drops the oldest entry of a full CRL, so that a long run does not slow down.
func (ca *chaosCA) revoke(client *pki.Cert) {
	const kept = 3
	ca.revoked = append(ca.revoked[max(0, len(ca.revoked)-kept+1):], client)
}

// The first tenants of a fleet are never removed.
const lastingTenants = 3

// A chaosFleet is the tenants of a glob. Each has a directory with one file.
type chaosFleet struct {
	name, dir string
	// tenants has nil for a tenant that was removed.
	tenants []*pki.Cert
	// unchecked are the tenants that have changed since the last check.
	unchecked []int
}

func newChaosFleet(t *testing.T, name string, size int) *chaosFleet {
	f := &chaosFleet{name: name, dir: t.TempDir(), tenants: make([]*pki.Cert, size)}
	for i := range size {
		f.deliver(i)
	}
	return f
}

func (f *chaosFleet) host(i int) string { return fmt.Sprintf("%s%d.test", f.name, i) }

// deliver adds or renews a tenant. Every other tenant is written in place.
func (f *chaosFleet) deliver(i int) {
	cert := leafOf(f.host(i))
	files, dir := pki.Files{"pair.pem": pki.Join(cert.ChainPEM(), cert.KeyPEM())}, filepath.Join(f.dir, f.host(i))
	if i%2 == 0 {
		files.Publish(dir)
	} else {
		files.Write(dir)
	}
	f.tenants[i], f.unchecked = cert, append(f.unchecked, i)
}

func (f *chaosFleet) remove(i int) {
	pki.Check(os.RemoveAll(filepath.Join(f.dir, f.host(i))))
	f.tenants[i], f.unchecked = nil, append(f.unchecked, i)
}

// rivalCount directories of a fleet may contest one name, or hold junk.
const rivalCount = 3

func (f *chaosFleet) rival(i int) string { return filepath.Join(f.dir, fmt.Sprint("rival", i)) }
