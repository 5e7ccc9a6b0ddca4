package caddytest

import (
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// BenchmarkSiteHandshake has all sites in one process, beside a fleet.
func BenchmarkSiteHandshake(b *testing.B) {
	p := newPeer(b, fleetSize)
	fixed := func(name string) string {
		dir := b.TempDir()
		Issuer.Leaf(pki.Names(name)).Secret().Publish(dir)
		return mount(dir)
	}
	otherPort := FreePort()
	p.Start(site("exact.test", fixed("exact.test")) + site("*.wild.test", fixed("*.wild.test")) + site("", fixed("default.test")) +
		fmt.Sprintf(":%s {\n%s\n}\n", otherPort, mount(p.dir+"/*")))
	handshakes := func(port, name string) func(int) float64 {
		return cpuOf(p.Caddy, 50, func(int) error {
			_, err := Handshake("127.0.0.1:"+port, Unverified(name))
			return err
		})
	}
	compare("CPU per handshake beside 10,000, µs", 200,
		&contender{name: "an exact site", sample: handshakes(p.Port, "exact.test")},
		&contender{name: "a wildcard site", sample: handshakes(p.Port, "x.wild.test")},
		&contender{name: "a site with no host", sample: handshakes(p.Port, "unknown.test")},
		&contender{name: "a tenant", sample: handshakes(otherPort, tenantName(fleetSize/2))},
		&contender{name: "noise: the exact site again", sample: handshakes(p.Port, "exact.test")})
}

func BenchmarkSiteRequest(b *testing.B) {
	dir := b.TempDir()
	Issuer.Leaf().Secret().Publish(dir)
	stock := fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key", dir)
	compareRequests(b, "CPU per request, µs", nil,
		siteKind{"tls <cert> <key>", stock}, siteKind{"tls_mount", mount(dir)}, siteKind{"noise: tls <cert> <key> again", stock})
}

type siteKind struct{ name, directive string }

// compareRequests has a server for each kind in one process, and takes new
// connections now and then: both differ by more than what is measured.
func compareRequests(b *testing.B, title string, cert *pki.Cert, kinds ...siteKind) {
	c := New(b)
	var (
		config     string
		contenders []*contender
	)
	for _, kind := range kinds {
		port := FreePort()
		config += fmt.Sprintf("%s:%s {\n%s\nrespond Hello\n}\n", pki.Name, port, kind.directive)
		client := NewClient("127.0.0.1:"+port, TLS(pki.Name, cert), true)
		requests := cpuOf(c, 32, func(int) error { return client.Try() })
		contenders = append(contenders, &contender{name: kind.name, sample: func(round int) float64 {
			if round%50 == 0 {
				client.CloseIdleConnections()
				pki.Check(client.Try())
			}
			return requests(round)
		}})
	}
	c.Start(config)
	compare(title, 3000, contenders...)
}
