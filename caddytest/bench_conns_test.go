package caddytest

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// clientAuths returns stock Caddy's way to verify clients against a directory, and ours.
func clientAuths(dir string) (stock, ours string) {
	return fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key {\nclient_auth {\ntrust_pool file %[1]s/ca.crt\n}\n}", dir),
		mount(dir) + "\n" + clientAuth(block("verifier mount", dir))
}

// BenchmarkVerifiedRequest is BenchmarkSiteRequest for a client with a certificate.
func BenchmarkVerifiedRequest(b *testing.B) {
	dir := b.TempDir()
	Issuer.Leaf().Secret().With("ca.crt", pki.Bundle(Root)).With("ca.crl", Issuer.CRL(1, Issuer.Leaf())).Publish(dir)
	stock, ours := clientAuths(dir)
	compareRequests(b, "CPU per request with a client certificate, µs", Issuer.Leaf(),
		siteKind{"stock trust_pool", stock}, siteKind{"verifier mount", ours}, siteKind{"noise: stock again", stock})
}

// BenchmarkHandshakeBehindVerifiers has a server for each kind in one process. Each site has a CA
// of its own. Caddy tries a server's connection policies in order, so the site without
// client_auth, which comes last, pays for all the others.
func BenchmarkHandshakeBehindVerifiers(b *testing.B) {
	const sites, batch, rounds = 2000, 50, 60
	dir, c, stockPort := b.TempDir(), New(b), FreePort()
	host := func(i int) string { return fmt.Sprintf("site%d.test", i) }
	var config strings.Builder
	cas := make([]*pki.Cert, sites)
	for i := range cas {
		cas[i] = pki.NewCA(host(i))
		leafOf(host(i)).Secret().With("ca.crt", pki.Bundle(cas[i])).Write(dir + "/" + host(i))
		_, ours := clientAuths(dir + "/" + host(i))
		leafOf("stock."+host(i)).Secret().With("ca.crt", pki.Bundle(cas[i])).Write(dir + "/stock." + host(i))
		stock, _ := clientAuths(dir + "/stock." + host(i))
		fmt.Fprintf(&config, "%sstock.%s:%s {\n%s\n}\n", site(host(i), ours), host(i), stockPort, stock)
	}
	leafOf("open.test").Secret().Write(dir + "/open")
	fmt.Fprintf(&config, "%sopen.test:%s {\n%s\n}\n", site("open.test", mount(dir+"/open")), stockPort, mount(dir+"/open"))
	c.Start(config.String())

	anonymous := func(port string) func(int) float64 {
		return cpuOf(c, batch, func(int) error {
			_, err := Handshake("127.0.0.1:"+port, Unverified("open.test"))
			return err
		})
	}
	compare("CPU per handshake, no client_auth, behind 2,000 sites, µs", rounds,
		&contender{name: "stock trust_pool", sample: anonymous(stockPort)},
		&contender{name: "verifier mount", sample: anonymous(c.Port)},
		&contender{name: "noise: stock again", sample: anonymous(stockPort)})

	// These go to sites all along the list.
	handshakes := func(port, prefix string) func(int) float64 {
		return cpuOf(c, batch, func(i int) error {
			i = i * 7919 % sites
			return Request("127.0.0.1:"+port, TLS(prefix+host(i), cas[i].Leaf()))
		})
	}
	compare("CPU per verified request to one of 2,000 sites, µs", rounds,
		&contender{name: "stock trust_pool", sample: handshakes(stockPort, "stock.")},
		&contender{name: "verifier mount", sample: handshakes(c.Port, "")},
		&contender{name: "noise: stock again", sample: handshakes(stockPort, "stock.")})
}

// BenchmarkRevocation times a delivery until one client's connection ends. Stock Caddy
// reads no list, so there the client's CA leaves the bundle and a reload follows. That
// ends all connections, which are opened again for each sample.
func BenchmarkRevocation(b *testing.B) {
	const open = 10_000
	dir, doomedCA := b.TempDir(), pki.NewCA("goes")
	files := Issuer.Leaf().Secret().With("ca.crt", pki.Bundle(Root, doomedCA))
	stock, ours := clientAuths(dir)
	clients := make([]*pki.Cert, open)
	for i := range clients {
		clients[i] = Issuer.Leaf()
	}
	// among runs a Caddy with all clients connected, and returns how many still are after f.
	among := func(directive string, f func(c *Caddy, config string)) (left int) {
		files.Publish(dir)
		c, config := New(b), site(pki.Name, directive)
		c.Globals = "servers {\ntimeouts {\nidle 1h\n}\n}"
		defer c.Start(config).Kill()
		conns := make([]net.Conn, open)
		var group errgroup.Group
		group.SetLimit(4)
		for i := range conns {
			group.Go(func() (err error) {
				conns[i], err = idleConn(c, clients[i])
				return err
			})
		}
		pki.Check(group.Wait())
		f(c, config)
		for _, conn := range conns {
			if requestOn(conn) == nil {
				left++
			}
			_ = conn.Close() // the server may have ended it
		}
		return left
	}
	untilEnd := func(c *Caddy, cert *pki.Cert, next pki.Files, then func()) float64 {
		conn := pki.Must(idleConn(c, cert))
		defer conn.Close()
		swap, tidy := next.Stage(dir)
		ended, began := make(chan time.Duration, 1), time.Now()
		go func() {
			_, _ = io.Copy(io.Discard, conn) // a reset is an end too
			ended <- time.Since(began)
		}()
		swap()
		tidy()
		then()
		took := <-ended
		if took > patience/2 {
			b.Fatal("the connection did not end")
		}
		return milliseconds(took)
	}

	reloaded, revoked := &contender{name: "stock: its CA removed, and a reload"}, &contender{name: "verifier mount: revoked"}
	var stockLeft int
	for range 3 {
		stockLeft = among(stock, func(c *Caddy, config string) {
			reloaded.samples = append(reloaded.samples, untilEnd(c, doomedCA.Leaf(), files.With("ca.crt", pki.Bundle(Root)), func() { c.Load(config) }))
		})
	}
	left := among(ours, func(c *Caddy, _ string) {
		// Each follows the last at once, while the other peers are still being verified again.
		for number := range int64(20) {
			cert := Issuer.Leaf()
			revoked.samples = append(revoked.samples, untilEnd(c, cert, files.With("ca.crl", Issuer.List(number, pki.Revoking(cert))), func() {}))
		}
	})
	show("To the end of 1 connection in 10,000, ms", reloaded, revoked)
	fmt.Printf("  other connections left open: stock %d, certmount %d\n", stockLeft, left)
}

// idleConn returns an HTTP/1 connection that has made a request.
func idleConn(c *Caddy, cert *pki.Cert) (net.Conn, error) {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: patience}, "tcp", c.Addr, TLS(pki.Name, cert))
	if err != nil {
		return nil, err
	}
	return conn, requestOn(conn)
}

func requestOn(conn net.Conn) error {
	_ = conn.SetDeadline(time.Now().Add(patience)) // if it is closed, the write says so
	if _, err := fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\n\r\n", pki.Name); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}
