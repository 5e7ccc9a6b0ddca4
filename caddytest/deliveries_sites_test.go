package caddytest

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A scenario is one random case: a few sites with a port and a domain of their own.
type scenario struct {
	generator
	seed   uint64
	domain string
	// port has the sites with their mounts, and stockPort has them in stock Caddy.
	port, stockPort string
	sites           []*drawnSite
	slots           []*slot
	hosts           []*drawnHost
	// glob is the status of the glob's own row, if there is a glob.
	glob Status

	began      time.Time
	deliveries map[string]*delivery // by the leaf's serial
	cas        int                  // how many intermediates it has named

	story    strings.Builder
	failures []string
	batch    *batch
}

// mounted leaves out a tenant that has not arrived yet.
func (s *scenario) mounted() []*slot {
	return slices.DeleteFunc(slices.Clone(s.slots), func(m *slot) bool { return m.onDisk == nil })
}

func (s *scenario) globPattern() string { return s.dir + "/tenants/*" }

// A drawnHost is a name that clients ask for: under a site's address, or a tenant's.
type drawnHost struct {
	site *drawnSite
	// address differs from name where it is a wildcard.
	address, name string
	// tenant is the one whose name it is, or nil.
	tenant *slot
	// last is the last handshake, and connected says whether its client took the chain.
	last      sighting
	connected bool
	// changed is set if the last handshake ended otherwise than the one before it.
	changed bool
	// holder is the tenant's pair that served the name before the last restart, or nil.
	holder *delivery
}

// unlistedLabel is in no certificate, so only a wildcard covers a name that starts with it.
const unlistedLabel = "any"

// A drawnSite has listed mounts, or a glob and no address, or else is managed.
type drawnSite struct {
	addresses []string
	options   siteTLS
	// directives give it certificates, and its mounts have the tag.
	directives []string
	tag        string
	slots      []*slot
	// Only listed mounts persist, and only a glob has exclusive names.
	glob, persist, exclusive bool
	// root issues most of its deliveries. If the mounts have it as their trust, trust is not nil.
	root  *pki.Cert
	trust *x509.CertPool
}

func (site *drawnSite) managed() bool { return len(site.slots) == 0 }

// siteTLS has the same options for a Caddyfile and for crypto/tls.
type siteTLS struct {
	text     string
	min, max uint16
	suites   []uint16
	curves   []tls.CurveID
}

func (o siteTLS) prefersRSA() bool { return strings.Contains(o.text, "_RSA_") }

func tls12With(suite uint16) siteTLS {
	return siteTLS{text: "protocols tls1.2 tls1.2\nciphers " + tls.CipherSuiteName(suite), max: tls.VersionTLS12, suites: []uint16{suite}}
}

var siteTLSChoices = []siteTLS{
	{}, {}, {},
	{text: "protocols tls1.3", min: tls.VersionTLS13},
	{text: "protocols tls1.2 tls1.2", max: tls.VersionTLS12},
	{text: "protocols tls1.2 tls1.2\ncurves x25519", max: tls.VersionTLS12, curves: []tls.CurveID{tls.X25519}},
	{text: "ciphers TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", suites: []uint16{tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256}},
	tls12With(tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
	tls12With(tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
}

func drawScenario(seed uint64, dir string, b *batch) *scenario {
	s := &scenario{
		seed: seed, domain: fmt.Sprintf(".s%d.test", seed), port: FreePort(), stockPort: FreePort(),
		began: time.Now(), deliveries: make(map[string]*delivery), batch: b,
	}
	s.Rand, s.dir = rand.New(rand.NewPCG(seed, 0)), fmt.Sprint(dir, "/", seed)
	s.addListed([]string{"a.app", "b.app"}[:1+s.IntN(2)]...)
	if s.oneIn(3) {
		s.addListed(s.oneOf([]string{"c.app", "*.wild"}))
	}
	if s.oneIn(2) {
		s.addGlob()
	}
	if s.oneIn(2) {
		s.addManaged(s.oneOf([]string{"m.app", "*.auto"}))
	}
	return s
}

// addManaged follows addGlob. As in stock Caddy, a site with no TLS options has
// those of the site with no address, so it needs some if those demand RSA.
func (s *scenario) addManaged(host string) {
	site := &drawnSite{directives: []string{"tls internal"}}
	if other := s.sites[len(s.sites)-1]; other.glob && other.options.prefersRSA() {
		site.directives = []string{"tls internal {\nprotocols tls1.2 tls1.3\n}"}
	} else if other.glob {
		site.options = other.options
		site.options.text = ""
	}
	s.addSite(site, host)
}

// addSite gives a wildcard two names, since a certificate may list one of them.
func (s *scenario) addSite(site *drawnSite, hosts ...string) {
	for i, address := range s.inDomain(hosts) {
		h := &drawnHost{site: site, address: address, name: strings.Replace(address, "*", "www", 1)}
		s.hosts = append(s.hosts, h)
		if h.name != address {
			s.hosts = append(s.hosts, &drawnHost{site: site, address: address, name: strings.Replace(address, "*", unlistedLabel, 1)})
		}
		if site.glob {
			h.tenant = site.slots[i]
		} else {
			site.addresses = append(site.addresses, address)
		}
	}
	s.sites, s.slots = append(s.sites, site), append(s.slots, site.slots...)
}

// mountedSite draws TLS options and a PKI: the system's, or a private one with
// or without trust. It also returns the options of the site's mounts.
func (s *scenario) mountedSite() (*drawnSite, []string) {
	site := &drawnSite{options: siteTLSChoices[s.IntN(len(siteTLSChoices))], root: Root}
	site.tag = fmt.Sprintf("s%d-site%d", s.seed, len(s.sites))
	options := []string{"tags " + site.tag, "poll_only", "poll_interval 1h"} // Recheck alone delivers
	if !s.oneIn(3) {
		site.root = pki.NewCA(fmt.Sprint("private root ", len(s.sites)))
	}
	if site.root != Root && s.oneIn(2) {
		site.trust = pki.Pool(site.root)
		dir := fmt.Sprint(s.dir, "/trust", len(s.sites))
		trust(site.root).Publish(dir)
		options = append(options, block("trust", dir, "poll_only"))
	}
	return site, options
}

func (s *scenario) addListed(hosts ...string) {
	site, options := s.mountedSite()
	if site.persist = s.oneIn(2); site.persist {
		options = append(options, "persist")
	}
	for i := range 1 + s.IntN(4)/3 {
		dir := fmt.Sprintf("%s/site%d-%d", s.dir, len(s.sites), i)
		site.slots, site.directives = append(site.slots, &slot{site: site, dir: dir, names: hosts}), append(site.directives, mount(dir, options...))
	}
	s.addSite(site, hosts...)
}

func (s *scenario) addGlob() {
	site, options := s.mountedSite()
	if site.exclusive = s.oneIn(4); site.exclusive {
		options = append(options, "exclusive_names")
	}
	site.glob, site.addresses, site.directives = true, []string{""}, []string{mount(s.globPattern(), options...)}
	s.batch.catchAlls = append(s.batch.catchAlls, site)
	names := []string{"t0.shop", "t1.shop", "t2.shop"}
	for i := range names {
		site.slots = append(site.slots, &slot{site: site, dir: fmt.Sprint(s.dir, "/tenants/t", i), names: names[i : i+1]})
	}
	s.addSite(site, names...)
}

func (s *scenario) caddyfile() (text string) {
	for _, site := range s.sites {
		text += site.block(s.port, site.directives)
	}
	return text
}

// block is the site in a Caddyfile, with these directives for its certificates.
func (site *drawnSite) block(port string, directives []string) string {
	body := strings.Join(directives, "\n")
	if site.options.text != "" {
		body += "\ntls {\n" + site.options.text + "\n}"
	}
	return fmt.Sprintf("%s:%s {\n%s\n}\n", strings.Join(site.addresses, ":"+port+", "), port, body)
}
