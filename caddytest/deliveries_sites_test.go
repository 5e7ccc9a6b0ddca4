package caddytest

import (
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A scenario is one random case: a few sites with a port and a domain of their own.
type scenario struct {
	generator
	seed         uint64
	domain, port string
	sites        []*drawnSite
	slots        []*slot
	hosts        []*drawnHost
	deliveries   map[string]*delivery // by the leaf's serial
	story        strings.Builder
	// judged is when the last verdict was reached, before any wait for a managed certificate.
	judged time.Time
}

// A drawnSite has listed mounts, or a glob and no address, or else is managed.
type drawnSite struct {
	addresses []string
	options   siteTLS
	// mounts has the directives that give it certificates.
	mounts []string
	slots  []*slot
	// Only listed mounts persist.
	glob, persist bool
	// root issues most of its deliveries. With trusted, it is the mounts' trust.
	root    *pki.Cert
	trusted bool
}

func (site *drawnSite) managed() bool { return len(site.slots) == 0 }

// A slot is the directory of a mount or of a tenant.
type slot struct {
	site  *drawnSite
	dir   string
	names []string // those of a sound delivery
	// status and served are as Caddy last told them. history has all that was served,
	// and lastGood is the last of that whose status was serving.
	status                   Status
	onDisk, served, lastGood *delivery
	history                  []*delivery
	// verified says that a good one worked with the trust or the system's CAs.
	verified bool
}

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

func drawScenario(seed uint64, dir string) *scenario {
	s := &scenario{seed: seed, domain: fmt.Sprintf(".s%d.test", seed), port: FreePort(), deliveries: make(map[string]*delivery)}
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
	site := &drawnSite{mounts: []string{"tls internal"}}
	if other := s.sites[len(s.sites)-1]; other.glob && other.options.prefersRSA() {
		site.mounts = []string{"tls internal {\nprotocols tls1.2 tls1.3\n}"}
	} else if other.glob {
		site.options = other.options
		site.options.text = ""
	}
	s.addSite(site, host)
}

func (s *scenario) addSite(site *drawnSite, hosts ...string) {
	for _, host := range hosts {
		s.hosts = append(s.hosts, &drawnHost{site: site, address: host + s.domain, name: strings.Replace(host, "*", "www", 1) + s.domain})
		if !site.glob {
			site.addresses = append(site.addresses, host+s.domain)
		}
	}
	s.sites, s.slots = append(s.sites, site), append(s.slots, site.slots...)
}

// mountedSite draws TLS options and a PKI: the system's, or a private one with
// or without trust. It also returns the options of the site's mounts.
func (s *scenario) mountedSite() (*drawnSite, []string) {
	site := &drawnSite{options: siteTLSChoices[s.IntN(len(siteTLSChoices))], root: Root}
	options := []string{"poll_only", "poll_interval 1h"} // Recheck alone delivers
	if !s.oneIn(3) {
		site.root, site.trusted = pki.NewCA(fmt.Sprint("private root ", len(s.sites))), s.oneIn(2)
	}
	if site.trusted {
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
		site.slots, site.mounts = append(site.slots, &slot{site: site, dir: dir, names: hosts}), append(site.mounts, mount(dir, options...))
	}
	s.addSite(site, hosts...)
}

func (s *scenario) addGlob() {
	site, options := s.mountedSite()
	if s.oneIn(4) {
		options = append(options, "exclusive_names")
	}
	site.glob, site.addresses, site.mounts = true, []string{""}, []string{mount(s.dir+"/tenants/*", options...)}
	names := []string{"t0.shop", "t1.shop", "t2.shop"}
	for i := range names {
		site.slots = append(site.slots, &slot{site: site, dir: fmt.Sprint(s.dir, "/tenants/t", i), names: names[i : i+1]})
	}
	s.addSite(site, names...)
}

func (s *scenario) caddyfile() (text string) {
	for _, site := range s.sites {
		body := strings.Join(site.mounts, "\n")
		if site.options.text != "" {
			body += "\ntls {\n" + site.options.text + "\n}"
		}
		text += fmt.Sprintf("%s:%s {\n%s\n}\n", strings.Join(site.addresses, ":"+s.port+", "), s.port, body)
	}
	return text
}

// note adds a line to the story that a failure prints.
func (s *scenario) note(format string, args ...any) {
	fmt.Fprintln(&s.story, strings.NewReplacer(s.dir+"/", "", s.domain, "").Replace(fmt.Sprintf(format, args...)))
}
