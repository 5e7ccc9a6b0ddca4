package caddytest

import (
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// BenchmarkPerHostHandshake has both sites in one process. No client returns, and among
// the many hosts each is the first of its host.
func BenchmarkPerHostHandshake(b *testing.B) {
	const batch, rounds = 50, 60
	pair, few, many := b.TempDir(), b.TempDir(), b.TempDir()
	Issuer.Leaf(pki.Names("*.few.test", "*.many.test")).Secret().Publish(pair)
	host := func(i int) string { return fmt.Sprintf("t%05d.many.test", i*7919%fleetSize) }
	const onlyHost = "t00000.few.test"

	ca := pki.NewCA("clients")
	pki.Files{onlyHost + ".pem": pki.Bundle(ca)}.Write(few)
	var ofOne, ofMany, ofOneAgain []*pki.Cert
	for i := range fleetSize {
		own := pki.NewCA("clients")
		pki.Files{host(i) + ".pem": pki.Bundle(own)}.Write(many)
		if i < batch*rounds {
			ofOne, ofMany, ofOneAgain = append(ofOne, ca.Leaf()), append(ofMany, own.Leaf()), append(ofOneAgain, ca.Leaf())
		}
	}
	c := Start(b, site("*.few.test", mount(pair), onlyVerifier(few+"/*.pem", "per_host", eventsOnly))+
		site("*.many.test", mount(pair), onlyVerifier(many+"/*.pem", "per_host", eventsOnly)))
	withOneHost := func(clients []*pki.Cert) func(int) float64 {
		return cpuOf(c, batch, func(i int) error { return Request(c.Addr, TLS(onlyHost, clients[i])) })
	}
	compare("CPU per handshake with per_host, µs", rounds,
		&contender{name: "1 host", sample: withOneHost(ofOne)},
		&contender{name: "10,000 hosts", sample: cpuOf(c, batch, func(i int) error { return Request(c.Addr, TLS(host(i), ofMany[i])) })},
		&contender{name: "noise: 1 host again", sample: withOneHost(ofOneAgain)})
}

// BenchmarkPatternsHandshake has all sites in one process. No client returns to a site.
func BenchmarkPatternsHandshake(b *testing.B) {
	const batch, rounds = 50, 60
	dir := b.TempDir()
	Issuer.Leaf(pki.Names("*.lists.test")).Secret().With("ca.crt", pki.Bundle(Root)).
		With("deny-one", serialPatterns(1)).With("deny-many", serialPatterns(100_000)).
		With("peers-one", []byte("cn:ann")).With("peers-many", append(serialPatterns(99_999), "cn:ann"...)).
		With("peers-again", []byte("cn:ann")).Publish(dir)
	kinds := []struct{ name, option string }{
		{"peers_file, 1 pattern", "peers_file peers-one"},
		{"peers_file, 100,000 patterns", "peers_file peers-many"},
		{"deny_file, 1 pattern", "deny_file deny-one"},
		{"deny_file, 100,000 patterns", "deny_file deny-many"},
		{"noise: peers_file, 1 pattern again", "peers_file peers-again"},
	}
	clients := make([]*pki.Cert, batch*rounds)
	for i := range clients {
		clients[i] = Root.Leaf(named("ann"))
	}
	c, config := New(b), ""
	contenders := make([]*contender, len(kinds))
	for i, kind := range kinds {
		host := fmt.Sprintf("k%d.lists.test", i)
		config += site(host, mount(dir), onlyVerifier(dir, kind.option))
		contenders[i] = &contender{name: kind.name, sample: cpuOf(c, batch, func(i int) error { return Request(c.Addr, TLS(host, clients[i])) })}
	}
	c.Start(config)
	compare("CPU per handshake with a file of patterns, µs", rounds, contenders...)
}
