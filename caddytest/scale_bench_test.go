package caddytest

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A shape is a way to have many certificates. All of them also have the name localhost.
type shape struct {
	name    string
	deliver func(dir, host string, cert *pki.Cert)
	config  func(dir string, hosts []string) string
}

func inDirectory(dir, host string, cert *pki.Cert) { cert.Secret().Publish(dir + "/" + host) }

var shapes = []shape{
	{"a glob", inDirectory, func(dir string, _ []string) string { return site("", mount(dir+"/*")) }},
	{"mounts of one site", inDirectory, func(dir string, hosts []string) string {
		mounts := make([]string, len(hosts))
		for i, host := range hosts {
			mounts[i] = mount(dir + "/" + host)
		}
		return site("", mounts...)
	}},
	{"sites in one folder", func(dir, host string, cert *pki.Cert) {
		pki.Files{host + ".crt": cert.ChainPEM(), host + ".key": cert.KeyPEM()}.Write(dir)
	}, func(dir string, hosts []string) string {
		var sites strings.Builder
		for _, host := range hosts {
			sites.WriteString(site(host, mount(dir)))
		}
		return sites.String()
	}},
}

// BenchmarkScale takes the CPU time of each operation at two sizes. A ratio of
// about 1 is constant cost, of about 10 linear, and of about 100 quadratic.
func BenchmarkScale(b *testing.B) {
	operations := []string{"a rotation", "a scrape", "status", "the probe", "a reload"}
	for _, s := range shapes {
		small, large := s.measure(b, 200), s.measure(b, 2000)
		fmt.Printf("\n%-48s %10s %10s %8s\n", "CPU with "+s.name+", ms", "200", "2,000", "ratio")
		for i, name := range operations {
			fmt.Printf("  %-46s %10.2f %10.2f %8.1f\n", name, small[i], large[i], large[i]/small[i])
		}
	}
}

func (s shape) measure(b *testing.B, size int) (medians []float64) {
	c, dir, hosts := New(b), b.TempDir(), make([]string, size)
	deliver := func(i int) *pki.Cert {
		hosts[i] = tenantName(i)
		cert := Issuer.Leaf(pki.Names(hosts[i], "localhost"))
		s.deliver(dir, hosts[i], cert)
		return cert
	}
	for i := range hosts {
		deliver(i)
	}
	probe := "127.0.0.1:" + FreePort()
	c.Start(s.config(dir, hosts) + "http://" + probe + " {\nbind 127.0.0.1\ntls_mount_ready\n}\n")
	defer c.Kill()
	c.awaitIdle()
	config, client := c.get("/config/"), &Client{Client: http.Client{Transport: new(http.Transport), Timeout: patience}, URL: "http://" + probe}
	for _, operation := range []func(round int){
		func(round int) {
			cert := deliver(round * 97 % size)
			time.Sleep(250 * time.Millisecond) // for files that settle; handshakes in a loop would hide the cost
			c.AwaitServed(cert)
		},
		func(int) { c.get("/metrics") },
		func(int) { c.get("/certmount/status") },
		func(int) { pki.Check(client.Try()) },
		func(int) {
			pki.Check(c.post(config))
			c.awaitIdle()
		},
	} {
		cost := new(contender)
		for round := range 5 {
			before := c.CPU()
			operation(round)
			cost.samples = append(cost.samples, milliseconds(c.CPU()-before))
		}
		medians = append(medians, cost.quantile(0.5))
	}
	return medians
}

// awaitIdle returns when the work that follows a load is done.
func (c *Caddy) awaitIdle() {
	Eventually(c.T, "Caddy is idle", func() bool {
		before := c.CPU()
		time.Sleep(200 * time.Millisecond)
		return c.CPU()-before < 2*time.Millisecond
	})
}
