package caddytest

import (
	"fmt"
	"testing"
	"time"
)

// timeReload loads the running config again.
func (p *peer) timeReload(int) float64 {
	time.Sleep(time.Second) // the last load's clean-up and garbage
	start := time.Now()
	p.forceReload()
	return milliseconds(time.Since(start))
}

func (p *peer) asCaddyfile() *peer {
	p.config = site("", mount(p.dir+"/*"))
	return p
}

func BenchmarkReload(b *testing.B) {
	compare("A reload that changes none of 10,000, ms", 11,
		&contender{name: "stock", sample: newPeer(b, fleetSize).asStock().running().timeReload},
		&contender{name: "certmount, a glob", sample: newPeer(b, fleetSize).asGlob().running().timeReload},
		&contender{name: "certmount, a glob in a Caddyfile", sample: newPeer(b, fleetSize).asCaddyfile().running().timeReload})
}

// BenchmarkQuarterMillion takes off what an empty Caddy needs, which would
// otherwise flatter the larger fleet.
func BenchmarkQuarterMillion(b *testing.B) {
	empty := newPeer(b, 0).asCaddyfile()
	var times, sizes []*contender
	for _, size := range []int{fleetSize, 25 * fleetSize} {
		p, memory := newPeer(b, size).asCaddyfile(), &contender{name: fmt.Sprint(size, " tenants")}
		sizes, times = append(sizes, memory), append(times, &contender{name: memory.name, sample: func(int) float64 {
			baseTime, baseMiB := empty.start(), empty.residentMiB()
			empty.Kill()
			defer p.Kill()
			took := p.start() - baseTime
			memory.samples = append(memory.samples, 1024*(p.residentMiB()-baseMiB)/float64(size))
			if err := p.Handshakes(tenantName(size - 1))(); err != nil {
				b.Fatal(err)
			}
			return 1000 * milliseconds(took) / float64(size)
		}})
	}
	compare("Start-up per tenant, from a Caddyfile, µs", 3, times...)
	show("Resident memory per tenant, KiB", sizes...)
}
