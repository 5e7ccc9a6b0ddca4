package site

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

// publicRoot is the system's only CA. It is valid on the fake clock, which starts in 2000.
var publicRoot = pki.NewCA("public root", func(c *pki.Cert) { c.NotBefore = time.Unix(0, 0) })

func TestMain(m *testing.M) {
	dir := pki.Must(os.MkdirTemp("", "roots"))
	defer os.RemoveAll(dir)
	pki.Files{"roots.pem": pki.Bundle(publicRoot)}.Write(dir)
	pki.Check(os.Setenv("SSL_CERT_FILE", filepath.Join(dir, "roots.pem")))
	m.Run()
}

// A pair describes a delivery to a directory. Unless it says otherwise, the certificate is
// for pki.Name, has an ECDSA key, and verifies.
type pair struct {
	dir string
	// label is what a test calls the pair. It defaults to dir.
	label      string
	options    []pki.Option
	unverified bool
}

func in(dir string, options ...pki.Option) pair { return pair{dir: dir, label: dir, options: options} }

func (p pair) as(label string) pair {
	p.label = label
	return p
}

// private has a CA issue the pair that the system does not trust.
func (p pair) private() pair {
	p.unverified = true
	return p
}

var (
	withRSA    = pki.Key(pki.Must(rsa.GenerateKey(rand.Reader, 2048)))
	wildcard   = pki.Names("*.test")
	wrongUsage = pki.Usage(x509.ExtKeyUsageClientAuth)
	oneHour    = pki.Valid(-time.Hour, time.Hour)
)

// issuedEarlier dates a certificate before any that has the default dates.
var issuedEarlier = pki.Valid(-9*time.Hour, 1000*time.Hour)

// An option edits those of a source.
type option = func(*mount.PairOptions)

func exclusive(o *mount.PairOptions) { o.ExclusiveNames = true }

func hosts(names ...string) option { return func(o *mount.PairOptions) { o.Hosts = names } }

func allow(reason fault.Reason) option {
	return func(o *mount.PairOptions) { o.Allow = []fault.Reason{reason} }
}

// A rig is one server on real mounts and a fake clock. Caddy has no certificates of its own.
type rig struct {
	*testrig.Rig
	public  *pki.Cert
	labels  map[string]string // by serial number
	sources []*Source
	server  *server
}

func onFakeClock(t *testing.T, test func(*rig)) {
	t.Helper()
	if runtime.GOOS == "darwin" || runtime.GOOS == "windows" {
		t.Skip("SSL_CERT_FILE does not set the system's CAs here")
	}
	testrig.Run(t, func(r *testrig.Rig) {
		test(&rig{Rig: r, public: publicRoot.Intermediate("public issuer"), labels: make(map[string]string)})
	})
}

// deliver publishes pairs one after the other, and has the sources read each.
func (r *rig) deliver(pairs ...pair) {
	for _, p := range pairs {
		issuer := r.public
		if p.unverified {
			issuer = r.CA
		}
		cert := issuer.Leaf(p.options...)
		r.labels[cert.SerialNumber.String()] = p.label
		cert.Secret().Publish(filepath.Join(r.Dir, p.dir))
		for _, source := range r.sources {
			source.Check(r.Context(), "", watch.Requested)
		}
		r.Pass(time.Second)
	}
}

// open starts a source for a path under the rig's directory. old may be nil.
func (r *rig) open(path string, old *mount.Source, options ...option) *Source {
	o := mount.PairOptions{
		Rules: policy.Rules{Role: status.RoleServer}, Path: filepath.Join(r.Dir, path), Glob: filepath.Base(path) == "*",
		Timing: mount.Timing{PollInterval: time.Minute, PollOnly: true}, RemoveAfter: time.Minute,
	}
	for _, edit := range options {
		if edit != nil {
			edit(&o)
		}
	}
	source := &Source{Source: mount.NewSource(mount.Env{Hub: r.Hub, Table: scope.Table(), Report: r.Report}, &o, old), inSite: true}
	r.Cleanup(source.Close)
	pki.Check(source.Read())
	source.Start(nil)
	r.sources = append(r.sources, source)
	return source
}

// serve gives the rig's sources to a site with no host, and to a site for each of the hosts.
func (r *rig) serve(hosts ...string) {
	x := new(index)
	x.init(caddy.Context{}, nil, nil)
	x.config = &scope.Config{Scope: new(registry.Scope)}
	for _, source := range r.sources {
		x.add(source)
	}
	handlers := []caddyhttp.MiddlewareHandler{&Handler{sources: r.sources}}
	routes := []caddyhttp.Route{{Handlers: handlers}}
	for _, host := range hosts {
		routes = append(routes, caddyhttp.Route{Handlers: handlers, MatcherSets: caddyhttp.MatcherSets{{&caddyhttp.MatchHost{host}}}})
	}
	r.server = x.indexRoutes(&caddyhttp.Server{Routes: routes})
	all := x.indexSites()
	all.add(r.server)
	x.sites = func() *allSites { return all }
	x.auditor.init(x, new(index), r.Report)
}

// labelFor returns the label of the pair that covers a name in a handshake, or "" for none.
// The site has limits, and the client lacks support for some types of key.
func (r *rig) labelFor(name string, limits keyLimits, lacks ...x509.PublicKeyAlgorithm) string {
	c := r.server.pick(request{
		name: name, limits: limits,
		supports: func(cert *tls.Certificate) bool {
			return limits.fits(keyTypeOf(cert)) && !slices.Contains(lacks, keyTypeOf(cert))
		},
		askCaddy: func() (*tls.Certificate, error) { return nil, errNoCertificate },
	})
	if !c.covers(name) {
		return ""
	}
	return r.labels[c.leaf().SerialNumber.String()]
}

func (r *rig) wantServed(name, label string) {
	r.Helper()
	if got := r.labelFor(name, keyLimits{}); got != label {
		r.Errorf("%s gets the pair %q, want %q", name, got, label)
	}
}

// mount returns the mount of a directory, or nil.
func (r *rig) mount(dir string) *mount.Mount {
	for _, source := range r.sources {
		if m := source.Mount(filepath.Join(r.Dir, dir)); m != nil {
			return m
		}
	}
	return nil
}

func (r *rig) wantReason(dir string, want fault.Reason) status.Status {
	r.Helper()
	s, _ := r.server.index.status(r.mount(dir))
	if s.Reason != want {
		r.Errorf("%s has the reason %q, want %q: %s", dir, s.Reason, want, s.Error)
	}
	return s
}

// audit does the auditor's work for the mount of a directory.
func (r *rig) audit(dir string) { r.server.index.auditor.audit(r.mount(dir)) }
