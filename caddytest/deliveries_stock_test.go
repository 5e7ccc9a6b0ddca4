package caddytest

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// compareMountedHosts leaves out the managed sites, since Caddy takes up a host only when a config loads.
func (b *batch) compareMountedHosts() {
	b.compareWithStock(func(site *drawnSite) bool { return !site.managed() })
}

func (b *batch) compareAllHosts() { b.compareWithStock(func(*drawnSite) bool { return true }) }

// compareWithStock checks that each client connects which stock Caddy serves with the same files.
func (b *batch) compareWithStock(includes func(*drawnSite) bool) {
	b.startStock(includes)
	for _, s := range b.cases {
		trusted := s.allRoots()
		for _, h := range s.hosts {
			if includes(h.site) && h.site.loadsInStock() {
				s.compareHost(h, trusted)
			}
		}
	}
}

func (b *batch) startStock(includes func(*drawnSite) bool) {
	var config strings.Builder
	for _, s := range b.cases {
		for _, site := range s.sites {
			if includes(site) && site.loadsInStock() {
				config.WriteString(site.block(s.stockPort, s.stockDirectives(site)))
			}
		}
	}
	// After a reload a cached certificate also has its old tag, which may now be another site's.
	b.stock.Kill()
	b.stock.Start(config.String())
}

// loadsInStock is false for a site that has only unusable files.
func (site *drawnSite) loadsInStock() bool {
	return site.managed() || slices.ContainsFunc(site.slots, (*slot).hasUsableFiles)
}

func (m *slot) hasUsableFiles() bool { return m.onDisk != nil && !m.onDisk.unusable }

// stockDirectives copies the site's files with the leaf first, since stock Caddy loads no other order.
func (s *scenario) stockDirectives(site *drawnSite) (directives []string) {
	if site.managed() {
		return site.directives
	}
	for _, m := range site.slots {
		if m.hasUsableFiles() {
			dir := s.dir + "/stock/" + serialOf(m.onDisk.leaf)
			chained(m.onDisk.certificates()...).Write(dir)
			directives = append(directives, fmt.Sprintf("tls %q %q", dir+"/tls.crt", dir+"/tls.key"))
		}
	}
	return directives
}

// allRoots are those of a client that is ready for all the files on disk, whatever
// the mounts' trust says. So it also takes a stopgap.
func (s *scenario) allRoots() *x509.CertPool {
	cas := []*pki.Cert{Root}
	for _, m := range s.mounted() {
		cas = append(cas, m.site.root, m.onDisk.anchor(m.onDisk.reach()))
		for _, d := range m.remembered { // unusable files cannot be accepted, so their mount keeps these
			cas = append(cas, d.anchor(d.reach()))
		}
	}
	return pki.Pool(cas...)
}

func (s *scenario) compareHost(h *drawnHost, trusted *x509.CertPool) {
	connects := func(v sighting) bool { return v.verify(trusted) == nil }
	stock := s.visit(s.stockPort, h)
	if h.site.managed() && stock.err != nil && !s.mayLeaveUnmanaged(h) {
		stock = s.visitUntilConnected(s.stockPort, h, connects)
	}
	if !connects(stock) {
		return
	}
	s.batch.counts["handshakes that stock Caddy serves"]++
	v := h.last
	if h.site.managed() && v.err != nil {
		v = s.visitUntilConnected(s.port, h, connects)
	}
	// Between two mounts that both have a fault, no choice is right for every client.
	bothHaveFaults := stock.got != nil && v.got.covers(h.name) && v.got.slot != stock.got.slot && stock.got.hasFault()
	if err := v.verify(trusted); err != nil && !bothHaveFaults {
		s.fail("stock Caddy serves %s with %v, and after accept a client fails with %v: %v", h.name, stock, v, err)
	}
}

// mayLeaveUnmanaged reports whether stock Caddy may take some files for a certificate of the host.
func (s *scenario) mayLeaveUnmanaged(h *drawnHost) bool {
	return slices.ContainsFunc(s.mounted(), func(m *slot) bool {
		return m.onDisk.coversAddress(h.address) || slices.Contains(m.onDisk.leaf.DNSNames, "*.*"+s.domain)
	})
}
