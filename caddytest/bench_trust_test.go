package caddytest

import (
	"encoding/pem"
	"fmt"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// BenchmarkClientHandshake has all sites in one process. A returning client is
// remembered, so first visits are measured apart: each is a new certificate.
func BenchmarkClientHandshake(b *testing.B) {
	const batch, rounds = 50, 60
	dir := b.TempDir()
	Issuer.Leaf(pki.Names("stock.test", "mount.test")).Secret().
		With("ca.crt", pki.Bundle(Root)).With("ca.crl", Issuer.List(1, pki.Padded(100_000))).Publish(dir)
	c := Start(b, site("stock.test", mount(dir), clientAuth("trust_pool file "+dir+"/ca.crt"))+
		site("mount.test", mount(dir), clientAuth(block("verifier mount", dir))))
	clients := make([]*pki.Cert, batch*rounds)
	for i := range clients {
		clients[i] = Issuer.Leaf()
	}
	handshakes := func(host string, distinct int) func(int) float64 {
		return cpuOf(c, batch, func(i int) error { return Request(c.Addr, TLS(host, clients[i%distinct])) })
	}
	compare("CPU per handshake with a client certificate, µs", rounds,
		&contender{name: "stock trust_pool, no list", sample: handshakes("stock.test", len(clients))},
		&contender{name: "verifier mount, 100,000 entries, first visit", sample: handshakes("mount.test", len(clients))},
		&contender{name: "verifier mount, returning client", sample: handshakes("mount.test", 1)},
		&contender{name: "noise: stock again", sample: handshakes("stock.test", len(clients))})
}

// BenchmarkProxiedRequest has all routes in one process, and each kind in every
// place of the route list: both make more of a difference than what is measured.
func BenchmarkProxiedRequest(b *testing.B) {
	dir, backend := b.TempDir(), newBackend(b).serve(backendCert(Root), Root)
	Issuer.Leaf().Secret().With("ca.crt", pki.Bundle(Root)).Publish(dir)
	stock := fmt.Sprintf("\nreverse_proxy %s {\ntransport http {\ntls_trust_pool file %[2]s/ca.crt\ntls_client_auth %[2]s/tls.crt %[2]s/tls.key\n}\n}", backend.URL, dir)
	kinds := []struct{ name, route string }{
		{"transport http", stock},
		{"with tls_mount_verify", block("tls_mount_verify", dir) + stock},
		{"with peers and close_streams too", block("tls_mount_verify", dir, "peers spiffe://test/*", "close_streams") + stock},
		{"transport mount", proxy(backend.URL, block("trust", dir), block("identity", dir))},
		{"noise: transport http again", stock},
	}
	directives := []string{mount(dir), clientAuth(block("verifier mount", dir))}
	paths := make([][]string, len(kinds))
	for i := range len(kinds) * len(kinds) {
		kind, path := (i+i/len(kinds))%len(kinds), fmt.Sprintf("/%02d", i)
		paths[kind] = append(paths[kind], path)
		directives = append(directives, "handle "+path+" {\n"+kinds[kind].route+"\n}")
	}
	c := Start(b, site(pki.Name, directives...))
	client := NewClient(c.Addr, TLS(pki.Name, Issuer.Leaf(pki.Names("spiffe://test/client"))), true)
	contenders := make([]*contender, len(kinds))
	for kind := range kinds {
		contenders[kind] = &contender{name: kinds[kind].name, sample: cpuOf(c, 3*len(kinds), func(i int) error {
			_, err := client.Fetch(paths[kind][i%len(kinds)])
			return err
		})}
	}
	compare("CPU per proxied request, µs", 3000, contenders...)
}

// BenchmarkLargeList delivers three editions of a CRL. If the signer is in the bundle, each
// edition replaces the last. If it is not, no signature can be checked, and all three stay in force.
func BenchmarkLargeList(b *testing.B) {
	fmt.Printf("\n%-48s %10s %14s\n", "After three editions of a 30 MiB CRL, MiB", "live heap", "peak resident")
	for _, format := range []struct {
		name    string
		entries int
		encode  func([]byte) []byte
	}{{"PEM", 663_000, func(list []byte) []byte { return list }}, {"DER", 898_000, derOf}} {
		var editions [3]struct {
			revoked *pki.Cert
			text    []byte
		}
		for i := range editions {
			editions[i].revoked = Issuer.Leaf()
			editions[i].text = Issuer.List(int64(i), pki.Padded(format.entries), pki.Revoking(editions[i].revoked))
		}
		for _, signer := range []struct {
			name   string
			bundle []byte
		}{{"in the bundle", pki.Bundle(Root, Issuer)}, {"not in the bundle", pki.Bundle(Root)}} {
			dir := b.TempDir()
			files := Issuer.Leaf().Secret().With("ca.crt", signer.bundle)
			files.Publish(dir)
			c := Start(b, site(pki.Name, mount(dir), clientAuth(block("verifier mount", dir)), block("tls_mount_verify", dir)))
			for _, edition := range editions {
				files.With("ca.crl", format.encode(edition.text)).Publish(dir)
				awaitLargeCRL(c, edition.text)
			}
			time.Sleep(time.Second) // for the work that follows the last write
			fmt.Printf("  %-46s %10d %14d\n", format.name+", signer "+signer.name, c.Heap()>>20, number(`VmHWM:\s+(\d+)`, c.proc("status")[0])>>10)
			// This comes last, since a client presents the signer, which proves the latest edition.
			if err := Request(c.Addr, TLS(pki.Name, editions[2].revoked)); !isAlert(err) {
				b.Errorf("a revoked client got %v", err)
			}
			c.Kill()
		}
	}
}

func derOf(text []byte) []byte {
	block, _ := pem.Decode(text)
	return block.Bytes
}
