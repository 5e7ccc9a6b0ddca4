package caddytest

import (
	"fmt"
	"testing"
	"time"
)

// These benchmarks compare real processes and print tables. Run each once,
// with -benchtime=1x.

const fleetSize = 10_000

func BenchmarkSwap(b *testing.B) {
	one, many := newPeer(b, 1).asList().running(), newPeer(b, fleetSize).asGlob().running()
	stockOne, stockMany := newPeer(b, 1).asStock().running(), newPeer(b, fleetSize).asStock().running()
	watcher := newPeer(b, 1).asCertwatcher(b)
	compare("Swap latency, ms", 600,
		&contender{name: "certmount, 1 mount", sample: one.swap},
		&contender{name: "certmount, 1 of 10,000", sample: many.swap},
		&contender{name: "certwatcher, 1", sample: watcher.swap},
		&contender{name: "stock reload, 1", sample: stockOne.swap},
		&contender{name: "stock reload, 1 of 10,000", sample: stockMany.swap, every: 40},
		&contender{name: "floor: a bare handshake with Caddy", sample: one.bareHandshake},
		&contender{name: "floor: a bare handshake with certwatcher", sample: watcher.bareHandshake})
	fmt.Printf("  failed handshakes: certmount %d, certwatcher %d, stock %d\n",
		one.failures+many.failures, watcher.failures, stockOne.failures+stockMany.failures)
}

func BenchmarkHandshake(b *testing.B) {
	for _, size := range []int{1, fleetSize} {
		stock, glob, list := newPeer(b, size).asStock(), newPeer(b, size).asGlob(), newPeer(b, size).asList()
		compare(fmt.Sprintf("CPU per handshake with %d, µs", size), 30,
			&contender{name: "stock", sample: stock.handshakeCPU()},
			&contender{name: "certmount, a glob", sample: glob.handshakeCPU()},
			&contender{name: "certmount, a list", sample: list.handshakeCPU()})
		stock.Kill()
		glob.Kill()
		list.Kill()
	}
}

func BenchmarkSwapAll(b *testing.B) {
	stock, ours := newPeer(b, fleetSize).asStock().running(), newPeer(b, fleetSize).asGlob().running()
	var resident, heap []int
	compare("All 10,000 rotated at once, ms", 5,
		&contender{name: "stock reload", sample: stock.swapAll},
		&contender{name: "certmount", sample: func(round int) float64 {
			defer func() { resident, heap = append(resident, ours.Resident()>>20), append(heap, ours.Heap()>>20) }()
			return ours.swapAll(round)
		}})
	fmt.Printf("  certmount after each 10,000, MiB: resident %v, live heap %v; stock at the end: resident %d\n", resident, heap, stock.Resident()>>20)
}

func BenchmarkStartUp(b *testing.B) {
	compareStarts(9, []string{"stock, 10,000", "certmount, a glob of 10,000", "certmount, a list of 10,000"},
		newPeer(b, fleetSize).asStock(), newPeer(b, fleetSize).asGlob(), newPeer(b, fleetSize).asList())
}

func BenchmarkCaddyfileStart(b *testing.B) {
	const sites = 2000
	compareStarts(5, []string{"stock, 2,000 sites", "certmount, 2,000 sites"},
		newPeer(b, sites).asSites("tls DIR/tls.crt DIR/tls.key"), newPeer(b, sites).asSites("tls_mount DIR"))
}

// compareStarts compares time and memory, with one process running at a time.
func compareStarts(rounds int, names []string, peers ...*peer) {
	heaps := make([]*contender, len(peers))
	times, sizes := make([]*contender, len(peers)), make([]*contender, len(peers))
	for i, p := range peers {
		sizes[i], heaps[i] = &contender{name: names[i]}, &contender{name: names[i]}
		times[i] = &contender{name: names[i], sample: func(int) float64 {
			defer p.Kill()
			took := p.start()
			sizes[i].samples = append(sizes[i].samples, p.residentMiB())
			heaps[i].samples = append(heaps[i].samples, float64(p.Heap())/(1<<20))
			return milliseconds(took)
		}}
	}
	compare("Start-up, ms", rounds, times...)
	show("Resident memory, MiB", sizes...)
	show("Live heap, MiB", heaps...)
}

func BenchmarkIdle(b *testing.B) {
	const window = 2 * time.Minute // the runtime collects garbage that often
	glob, list := newPeer(b, fleetSize).asGlob().running(), newPeer(b, fleetSize).asList().running()
	time.Sleep(15 * time.Second) // the list stores its chains
	globBefore, listBefore := glob.CPU(), list.CPU()
	time.Sleep(window)
	share := func(cpu, of time.Duration) float64 { return 100 * cpu.Seconds() / of.Seconds() }
	fmt.Printf("\nIdle with 10,000, %% of a core: a glob %.2f, a list %.2f\n", share(glob.CPU()-globBefore, window), share(list.CPU()-listBefore, window))
	fmt.Printf("Reading all files every 10 minutes adds at most %.2f\n", share(glob.rereadCPU(), 10*time.Minute))
}
