package caddytest

// This file has what the tests in rules_*_test.go and accept*_test.go share.

import (
	"crypto/tls"
	"encoding/json"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A statusRow is the part of a mount's status that operators act on.
type statusRow struct {
	state, reason string
	serving       bool
}

var greenRow = statusRow{"current", "", true}

// guardedRow is for a mount that keeps clients connecting with an older pair.
func guardedRow(reason string) statusRow { return statusRow{"stale", reason, true} }

// exposedRow is for a mount that has nothing better to serve than its files.
func exposedRow(reason string) statusRow { return statusRow{"current", reason, false} }

// wantRow has Caddy read its files, and then checks the status of a pair's mount.
func wantRow(t *testing.T, c *Caddy, path string, want statusRow) Status {
	t.Helper()
	s := decided(c, path)
	if got := (statusRow{s.State, s.Reason, s.Serving}); got != want {
		t.Fatalf("the status of %s is %+v, want %+v: %s", path, got, want, s.Error)
	}
	return s
}

// wantWaysOut checks that a mount's message names both ways to override it.
func wantWaysOut(t *testing.T, s Status) {
	t.Helper()
	wantText(t, s.Error, "certmount accept", "allow "+s.Reason)
}

func wantNoWarnings(t *testing.T, s Status) {
	t.Helper()
	if len(s.Warnings) > 0 {
		t.Errorf("%s warns: %q", s.Path, s.Warnings)
	}
}

// wantNotOffered checks that a client of the host gets another certificate, or none.
func wantNotOffered(t *testing.T, c *Caddy, host string, cert *pki.Cert) {
	t.Helper()
	if serialShown(c.Addr, host) == serialOf(cert) {
		t.Fatalf("a client of %s is offered serial %s, for %v", host, serialOf(cert), cert.DNSNames)
	}
}

func wantCacheEntries(t *testing.T, c *Caddy, name string, want int) {
	t.Helper()
	if got := c.Cached(name); got != want {
		t.Errorf("Caddy's cache has %d entries for %s, want %d", got, name, want)
	}
}

// awaitManaged waits until a client of the host connects with a certificate from Caddy's own CA.
func awaitManaged(t *testing.T, c *Caddy, host string) {
	t.Helper()
	Eventually(t, "a client of "+host+" connects with a managed certificate", func() bool {
		state, err := Handshake(c.Addr, TLS(host, nil))
		return err == nil && strings.HasPrefix(state.PeerCertificates[0].Issuer.CommonName, "Caddy Local Authority")
	})
}

func leafFor(names ...string) *pki.Cert { return Issuer.Leaf(pki.Names(names...)) }

func rsaLeafFor(names ...string) *pki.Cert { return Issuer.Leaf(pki.Names(names...), rsaKeyOf(2048)) }

// issuedAgo makes a certificate of a certain age.
func issuedAgo(age time.Duration) pki.Option { return pki.Valid(-age, 30*24*time.Hour) }

// siteOf is a Caddyfile site with several hosts, which are separated by spaces.
func siteOf(hosts string, directives ...string) string {
	return site(strings.Join(strings.Fields(hosts), ":{$PORT}, "), directives...)
}

// ecdsaSuiteOnly makes a site that cannot use an RSA key.
const ecdsaSuiteOnly = "tls {\nprotocols tls1.2 tls1.2\nciphers TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256\n}"

// serialForECDSAClient is what a client that cannot use an RSA key is shown, or "none".
func serialForECDSAClient(c *Caddy, host string) string {
	client := Unverified(host)
	client.MaxVersion, client.CipherSuites = tls.VersionTLS12, []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256}
	state, err := Handshake(c.Addr, client)
	if err != nil {
		return "none"
	}
	return state.PeerCertificates[0].SerialNumber.Text(16)
}

// A mountJSON is one entry of load_mounts.
type mountJSON struct {
	Path  string   `json:"path"`
	Hosts []string `json:"hosts,omitempty"`
	Allow []string `json:"allow,omitempty"`
}

// cacheOnlyConfig has no tls_mount handler, so handshakes find the mounts in Caddy's cache.
func cacheOnlyConfig(c *Caddy, mounts ...mountJSON) string {
	return c.Config(`{"certificates":{"load_mounts":` + string(pki.Must(json.Marshal(mounts))) + `}}`)
}

// A servingWay makes a config that serves the hosts from the directory base/a.
type servingWay func(c *Caddy, base string, hosts []string, allow ...string) string

// servingWays are the ways in which a handshake can reach a mount.
var servingWays = map[string]servingWay{
	"a directory": siteServing("/a"),
	"a glob":      siteServing("/*"),
	"JSON with no handler": func(c *Caddy, base string, hosts []string, allow ...string) string {
		return cacheOnlyConfig(c, mountJSON{Path: base + "/a", Hosts: hosts, Allow: allow})
	},
}

func siteServing(pattern string) servingWay {
	return func(_ *Caddy, base string, hosts []string, allow ...string) string {
		var options []string
		for _, reason := range allow {
			options = append(options, "allow "+reason)
		}
		return siteOf(strings.Join(hosts, " "), mount(base+pattern, options...))
	}
}

// A servedMount is a running Caddy with one mount, at dir.
type servedMount struct {
	*Caddy
	dir string
	// config returns the config that it runs, with these reasons allowed.
	config func(allow ...string) string
}

// inEachServingWay runs a subtest for each of servingWays, on a Caddy that serves first.
// With no hosts, the site takes any name.
func inEachServingWay(t *testing.T, first *pki.Cert, hosts []string, test func(*testing.T, servedMount)) {
	for name, way := range servingWays {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, base := publicCaddy(t), t.TempDir()
			first.Secret().Publish(base + "/a")
			config := func(allow ...string) string { return way(c, base, hosts, allow...) }
			test(t, servedMount{c.Start(config()), base + "/a", config})
		})
	}
}

// deliver returns when Caddy has decided on the certificate.
func (m servedMount) deliver(cert *pki.Cert) *pki.Cert {
	m.T.Helper()
	return upload(m.Caddy, m.dir, cert)
}
