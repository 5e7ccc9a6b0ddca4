package caddytest

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A peer is a server with a fleet of kubelet-style directories of its own.
type peer struct {
	*Caddy
	dir, config string
	size        int
	// reload is what an operator must do after the files change, if anything.
	reload   func()
	failures int
}

func newPeer(b *testing.B, size int) *peer {
	p := &peer{Caddy: New(b), dir: b.TempDir(), size: size, reload: func() {}}
	for i := range size {
		tenant(p.dir, i)
	}
	return p
}

func (p *peer) configure(loader, entry string) *peer {
	entries := make([]string, p.size)
	for i := range entries {
		entries[i] = strings.ReplaceAll(entry, "DIR", p.dir+"/"+tenantName(i))
	}
	p.config = p.Config(fmt.Sprintf(`{"cache":{"capacity":1000000},"certificates":{%q:[%s]}}`, loader, strings.Join(slices.Compact(entries), ",")))
	return p
}

func (p *peer) asGlob() *peer { return p.configure("load_mounts", `{"path":"`+p.dir+`/*"}`) }
func (p *peer) asList() *peer { return p.configure("load_mounts", `{"path":"DIR"}`) }

// asSites makes a Caddyfile with a site for each directory.
func (p *peer) asSites(directive string) *peer {
	var sites strings.Builder
	for i := range p.size {
		sites.WriteString(site(tenantName(i), strings.ReplaceAll(directive, "DIR", p.dir+"/"+tenantName(i))))
	}
	p.config = sites.String()
	return p
}

// forceReload does not wait for the old listeners, which would add to the time.
func (p *peer) forceReload() { pki.Check(p.post(p.config)) }

func (p *peer) asStock() *peer {
	p.reload = p.forceReload
	return p.configure("load_files", `{"certificate":"DIR/tls.crt","key":"DIR/tls.key"}`)
}

// start returns how long it took.
func (p *peer) start() time.Duration {
	p.Kill()
	_ = os.Remove(p.Dir + "/log") // reading a long one would take time
	start := time.Now()
	p.Start(p.config)
	return time.Since(start)
}

func (p *peer) running() *peer {
	p.start()
	return p
}

func (p *peer) asCertwatcher(b *testing.B) *peer {
	program := p.Dir + "/certwatcher"
	pki.Check(exec.Command("go", "build", "-o", program, "./cmd/certwatcher").Run())
	cmd := exec.CommandContext(b.Context(), program, p.Addr, p.dir+"/"+tenantName(0))
	pki.Check(cmd.Start())
	b.Cleanup(func() { _ = cmd.Wait() }) // it is killed
	Eventually(b, "certwatcher listens", func() bool { return p.Handshakes(tenantName(0))() == nil })
	return p
}

// quiet lets what the last round set off come to an end.
func quiet() { time.Sleep(20 * time.Millisecond) }

// swap times one rotation, from the rename to the end of the first handshake
// that shows it.
func (p *peer) swap(round int) float64 {
	name := tenantName(round * 7919 % p.size)
	cert := Issuer.Leaf(pki.Names(name))
	rename, tidy := cert.Secret().Stage(p.dir + "/" + name)
	var others sync.WaitGroup
	defer others.Wait()
	quiet()

	start := time.Now()
	rename()
	others.Go(tidy)
	others.Go(p.reload)
	for time.Since(start) < patience {
		state, err := Handshake(p.Addr, TLS(name, nil))
		if err != nil {
			p.failures++
		} else if state.PeerCertificates[0].Equal(cert.Certificate) {
			break
		}
	}
	return milliseconds(time.Since(start))
}

func (p *peer) bareHandshake(int) float64 {
	quiet()
	start := time.Now()
	pki.Check(p.Handshakes(tenantName(0))())
	return milliseconds(time.Since(start))
}

// swapAll times the rotation of every directory, from the first rename until
// the reload has returned or the last swap is logged.
func (p *peer) swapAll(int) float64 {
	var (
		renames, tidies []func()
		certs           []*pki.Cert
	)
	for i := range p.size {
		cert := Issuer.Leaf(pki.Names(tenantName(i)))
		rename, tidy := cert.Secret().Stage(p.dir + "/" + tenantName(i))
		certs, renames, tidies = append(certs, cert), append(renames, rename), append(tidies, tidy)
	}
	log := pki.Must(os.Open(p.Dir + "/log"))
	defer log.Close()
	pki.Must(log.Seek(0, 2))
	quiet()

	start := time.Now()
	for _, rename := range renames {
		rename()
	}
	p.reload()
	lines, buffer := 0, make([]byte, 1<<24)
	Eventually(p.T, "all are swapped", func() bool {
		n, _ := log.Read(buffer)
		lines += strings.Count(string(buffer[:n]), "\n")
		return lines >= p.size || strings.Contains(p.config, "load_files")
	})
	took := time.Since(start)

	for i, tidy := range tidies {
		if tidy(); i%100 == 99 {
			p.WantServed(certs[i])
		}
	}
	return milliseconds(took)
}

// cpuOf returns the server's CPU time for one of n attempts, in microseconds.
func cpuOf(c *Caddy, n int, attempt func(i int) error) func(int) float64 {
	return func(round int) float64 {
		before := c.CPU()
		for i := range n {
			pki.Check(attempt(round*n + i))
		}
		return 1000 * milliseconds(c.CPU()-before) / float64(n)
	}
}

func (p *peer) handshakeCPU() func(int) float64 {
	sample := cpuOf(p.Caddy, 200, func(i int) error { return p.Handshakes(tenantName(i * 7919 % p.size))() })
	return func(round int) float64 {
		if round%15 == 0 { // one process differs from the next by a few percent
			p.start()
		}
		return sample(round)
	}
}

// residentMiB is taken a second after start-up, with no collection forced.
func (p *peer) residentMiB() float64 {
	time.Sleep(time.Second)
	return float64(p.Resident()) / (1 << 20)
}

func (p *peer) rereadCPU() time.Duration {
	before := p.CPU()
	p.Call(http.MethodPost, "/certmount/reload", "")
	return p.CPU() - before
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// A contender takes one sample in each round, or with every set in fewer.
type contender struct {
	name    string
	sample  func(round int) float64
	every   int
	samples []float64
}

// compare interleaves the contenders, in an order that turns, and prints a
// table with the ratio of each to the first.
func compare(title string, rounds int, contenders ...*contender) {
	for round := range rounds {
		for i := range contenders {
			if c := contenders[(round+i)%len(contenders)]; round%max(1, c.every) == 0 {
				c.samples = append(c.samples, c.sample(round))
			}
		}
	}
	show(title, contenders...)
}

func show(title string, contenders ...*contender) {
	fmt.Printf("\n%-48s %7s %10s %10s %8s\n", title, "samples", "median", "p99", "ratio")
	for _, c := range contenders {
		fmt.Printf("  %-46s %7d %10.2f %10.2f %8.3f\n", c.name, len(c.samples), c.quantile(0.5), c.quantile(0.99), c.quantile(0.5)/contenders[0].quantile(0.5))
	}
}

func (c *contender) quantile(q float64) float64 {
	return slices.Sorted(slices.Values(c.samples))[int(q*float64(len(c.samples)))]
}
