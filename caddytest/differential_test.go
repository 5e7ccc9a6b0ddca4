package caddytest

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	caseSeed    = flag.Uint64("case-seed", 1, "the seed of the first random case; the others count up from it")
	configCount = flag.Int("configs", 25, "how many random Caddyfiles to compare with stock Caddy")
)

var (
	siteHosts   = []string{"a.test", "b.test", "*.w.test", "x.w.test", "long-name.w.test", ""}
	serverNames = []string{"a.test", "b.test", "x.w.test", "long-name.w.test", "y.w.test", "unknown.test", ""}
)

// A siteAddress has the index of a port, since the two processes differ in theirs.
type siteAddress struct {
	host string
	port int
}

type randomSite struct {
	addresses []siteAddress
	dir       string
	cert      *pki.Cert
	// options is the block of its tls directive, if any.
	options                     string
	mountFirst, snippet, scheme bool
}

func (s randomSite) guarded() bool { return strings.Contains(s.options, "client_auth") }

type randomConfig struct {
	sites      []randomSite
	defaultSNI string
}

// A probe is one request on a connection of its own.
type probe struct {
	port                     int
	serverName, host         string
	clientCert, http3, tls12 bool
}

// A generator gives sites of equal place and hosts the same directory, so that
// some mounts outlive a config and some do not.
type generator struct {
	*rand.Rand
	dir   string
	certs map[string]*pki.Cert
}

func (g *generator) oneIn(n int) bool { return g.IntN(n) == 0 }

func (g *generator) oneOf(texts []string) string { return texts[g.IntN(len(texts))] }

func (g *generator) config() (config randomConfig) {
	var free []siteAddress
	for port := range 1 + g.IntN(2) {
		for _, host := range siteHosts {
			free = append(free, siteAddress{host, port})
		}
	}
	g.Shuffle(len(free), func(i, j int) { free[i], free[j] = free[j], free[i] })
	for n := 1 + g.IntN(4); len(config.sites) < n && len(free) > 0; {
		take := min(len(free), []int{1, 1, 2, 3}[g.IntN(4)])
		config.sites = append(config.sites, g.site(len(config.sites), free[:take]))
		free = free[take:]
	}
	if g.oneIn(3) {
		config.defaultSNI = g.oneOf(serverNames)
	}
	return config
}

func (g *generator) site(place int, addresses []siteAddress) randomSite {
	s := randomSite{addresses: addresses, mountFirst: g.oneIn(2), snippet: g.oneIn(4), scheme: g.oneIn(4)}
	var names []string
	for _, address := range addresses {
		names = append(names, cmp.Or(address.host, "default.test"))
	}
	if g.oneIn(4) { // a name that may be another site's
		names = append(names, cmp.Or(g.oneOf(siteHosts), "default.test"))
	}
	s.dir = fmt.Sprintf("%s/%d-%s", g.dir, place, strings.ReplaceAll(strings.Join(names, "-"), "*", "_"))
	if g.certs[s.dir] == nil {
		g.certs[s.dir] = Root.Leaf(pki.Names(names...))
		g.certs[s.dir].Secret().Publish(s.dir)
	}
	s.cert = g.certs[s.dir]
	if g.oneIn(2) {
		s.options += "client_auth {\ntrust_pool file " + g.dir + "/ca.crt\n}\n"
	}
	if g.oneIn(4) {
		s.options += "protocols tls1.3\n"
	}
	return s
}

// probes asks each address as its own clients would, and adds a few strays.
func (g *generator) probes(config randomConfig) (probes []probe) {
	add := func(port int, serverName, host string, clientCert bool) {
		p := probe{port: port, serverName: serverName, host: cmp.Or(host, "unknown.test"), clientCert: clientCert, http3: g.oneIn(2)}
		p.tls12 = !p.http3 && g.oneIn(3)
		probes = append(probes, p)
	}
	for _, s := range config.sites {
		for _, address := range s.addresses {
			name := cmp.Or(strings.Replace(address.host, "*", "y", 1), g.oneOf(serverNames))
			add(address.port, name, name, false)
			if s.guarded() {
				add(address.port, name, name, true)
			}
		}
	}
	port, name := probes[g.IntN(len(probes))].port, g.oneOf(serverNames)
	add(port, name, name, g.oneIn(2))
	add(port, "", config.defaultSNI, g.oneIn(2))
	add(port, g.oneOf(serverNames), g.oneOf(serverNames), false)
	return probes
}

// caddyfile writes the config with tls_mount, or with tls <cert> <key>.
func (config randomConfig) caddyfile(ports [2]string, stock bool) string {
	var snippets, sites string
	for i, s := range config.sites {
		var keys []string
		for _, address := range s.addresses {
			key := address.host + ":" + ports[address.port]
			if s.scheme {
				key = "https://" + key
			}
			keys = append(keys, key)
		}
		body := s.directives(stock)
		if s.snippet {
			snippets += fmt.Sprintf("(tls%d) {\n%s}\n", i, strings.ReplaceAll(body, s.dir, "{args[0]}"))
			body = fmt.Sprintf("import tls%d %s\n", i, s.dir)
		}
		sites += fmt.Sprintf("%s {\n%srespond site%d\n}\n", strings.Join(keys, ", "), body, i)
	}
	return snippets + sites
}

func (s randomSite) directives(stock bool) string {
	files, ours, options := fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key", s.dir), mount(s.dir)+"\n", " {\n"+s.options+"}\n"
	switch {
	case stock && s.options == "":
		return files + "\n"
	case stock:
		return files + options
	case s.options == "":
		return ours
	case s.mountFirst:
		return ours + "tls" + options
	}
	return "tls" + options + ours
}

// owner returns the site that a probe's server name selects, or nil.
func (config randomConfig) owner(p probe) *randomSite {
	name := cmp.Or(p.serverName, config.defaultSNI)
	_, parent, _ := strings.Cut(name, ".")
	for _, host := range []string{name, "*." + parent, ""} {
		for i, s := range config.sites {
			// Caddy ignores the hosts of a site that also has an address with none.
			hostless := slices.Contains(s.addresses, siteAddress{"", p.port})
			if slices.Contains(s.addresses, siteAddress{host, p.port}) && hostless == (host == "") {
				return &config.sites[i]
			}
		}
	}
	return nil
}

// guards reports whether an answer came from a site with client_auth.
func (config randomConfig) guards(answer string) bool {
	for i, s := range config.sites {
		if answer == fmt.Sprint("200 site", i) {
			return s.guarded()
		}
	}
	return false
}

// An outcome has an answer such as "200 site1", or else an error.
type outcome struct {
	answer string
	cert   *x509.Certificate
	err    error
}

func (p probe) send(ctx context.Context, ports [2]string, client *pki.Cert) (o outcome) {
	if !p.clientCert {
		client = nil
	}
	config := TLS(p.serverName, client)
	config.InsecureSkipVerify, config.CurvePreferences = true, []tls.CurveID{tls.X25519}
	config.VerifyConnection = func(state tls.ConnectionState) error {
		o.cert = state.PeerCertificates[0]
		return nil
	}
	if p.tls12 {
		config.MaxVersion = tls.VersionTLS12
	}
	var transport http.RoundTripper = &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}
	if p.http3 {
		h3 := &http3.Transport{TLSClientConfig: config, QUICConfig: &quic.Config{HandshakeIdleTimeout: patience, MaxIdleTimeout: patience}}
		defer h3.Close()
		transport = h3
	}
	req := pki.Must(http.NewRequestWithContext(ctx, http.MethodGet, "https://127.0.0.1:"+ports[p.port], nil))
	req.Host = p.host
	resp, err := (&http.Client{Transport: transport, Timeout: patience}).Do(req)
	if err != nil {
		o.err = err
		return o
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	o.answer, o.err = fmt.Sprintf("%d %s", resp.StatusCode, body), err
	return o
}

// A rival is one of the two processes. It takes its ports in turn from a few
// pairs, so that no request meets a server that is still shutting down.
type rival struct {
	*Caddy
	stock bool
	ports [][2]string
}

func newRival(t *testing.T, stock bool) *rival {
	r := &rival{Caddy: Start(t, ""), stock: stock}
	for range 16 {
		r.ports = append(r.ports, [2]string{FreePort(), FreePort()})
	}
	return r
}

func (r *rival) try(config randomConfig, probes []probe, client *pki.Cert) (outcomes []outcome, err error) {
	r.ports = append(r.ports[1:], r.ports[0])
	// The race detector takes stock Caddy's start of cleaning for a race with a QUIC handshake.
	r.Globals = "storage_clean_interval off\n"
	if config.defaultSNI != "" {
		r.Globals += "default_sni " + config.defaultSNI
	}
	if err := r.TryLoad(config.caddyfile(r.ports[0], r.stock)); err != nil {
		return nil, err
	}
	for _, p := range probes {
		outcomes = append(outcomes, p.send(r.T.Context(), r.ports[0], client))
	}
	return outcomes, nil
}

func TestSameRequestsGetInAsWithStockTLS(t *testing.T) {
	t.Parallel()
	g := &generator{dir: t.TempDir(), certs: make(map[string]*pki.Cert)}
	trust(Root).Write(g.dir)
	stock, ours, client := newRival(t, true), newRival(t, false), Root.Leaf()
	var compared, admitted, refused int
	for i := range uint64(*configCount) {
		g.Rand = rand.New(rand.NewPCG(*caseSeed+i, 0))
		config := g.config()
		probes := g.probes(config)
		var (
			want     []outcome
			stockErr error
			group    sync.WaitGroup
		)
		group.Go(func() { want, stockErr = stock.try(config, probes, client) })
		got, err := ours.try(config, probes, client)
		if group.Wait(); stockErr != nil {
			t.Logf("seed %d: stock Caddy refuses the config: %v", *caseSeed+i, stockErr)
			continue
		}
		compared++

		var faults []string
		if err != nil {
			faults = append(faults, err.Error())
		}
		for j, o := range got {
			p := probes[j]
			// Stock Caddy finds no wildcard certificate for default_sni, and a site's mounts do.
			excused := p.serverName == "" && config.defaultSNI != "" && want[j].cert == nil && !config.guards(o.answer)
			if o.answer != want[j].answer && !excused {
				faults = append(faults, fmt.Sprintf("%+v gets %q (%v), and from stock %q (%v)", p, o.answer, o.err, want[j].answer, want[j].err))
			}
			if s := config.owner(p); s != nil && o.cert != nil && !o.cert.Equal(s.cert.Certificate) {
				faults = append(faults, fmt.Sprintf("%+v gets the certificate for %v, and not that in %s", p, o.cert.DNSNames, s.dir))
			}
			if o.err == nil {
				admitted++
			} else {
				refused++
			}
		}
		if len(faults) > 0 {
			t.Errorf("-case-seed %d -configs 1:\n%s\n%s", *caseSeed+i, strings.Join(faults, "\n"), ours.complete(config.caddyfile([2]string{"PORT0", "PORT1"}, false)))
		}
	}
	t.Logf("%d configs compared: %d requests answered, %d refused", compared, admitted, refused)
	if 2*compared < *configCount {
		t.Error("stock Caddy refused most of the configs")
	}
	if admitted == 0 {
		t.Error("no request was answered")
	}
}
