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
		stock, ours := newPeer(b, size).asStock(), newPeer(b, size).asList()
		if size > 1 {
			ours.asGlob()
		}
		compare(fmt.Sprintf("CPU per handshake with %d, µs", size), 150,
			&contender{name: "stock", sample: stock.handshakeCPU()},
			&contender{name: "certmount", sample: ours.handshakeCPU()})
		stock.Kill()
		ours.Kill()
	}
}

func BenchmarkSwapAll(b *testing.B) {
	stock, ours := newPeer(b, fleetSize).asStock().running(), newPeer(b, fleetSize).asGlob().running()
	var resident, heap []int
	compare("All 10,000 rotated at once, ms", 11,
		&contender{name: "stock reload", sample: stock.swapAll},
		&contender{name: "certmount", sample: func(round int) float64 {
			defer func() { resident, heap = append(resident, ours.Resident()>>20), append(heap, ours.Heap()>>20) }()
			return ours.swapAll(round)
		}})
	fmt.Printf("  certmount after each 10,000, MiB: resident %v, live heap %v; stock at the end: resident %d\n", resident, heap, stock.Resident()>>20)
}

// BenchmarkStartUp compares time and memory, with one process running at a time.
func BenchmarkStartUp(b *testing.B) {
	names := []string{"stock, 10,000", "certmount, a glob of 10,000", "certmount, a list of 10,000"}
	peers := []*peer{newPeer(b, fleetSize).asStock(), newPeer(b, fleetSize).asGlob(), newPeer(b, fleetSize).asList()}
	times, sizes := make([]*contender, len(peers)), make([]*contender, len(peers))
	for i, p := range peers {
		sizes[i] = &contender{name: names[i]}
		times[i] = &contender{name: names[i], sample: func(int) float64 {
			defer p.Kill()
			took := p.start()
			sizes[i].samples = append(sizes[i].samples, p.residentMiB())
			return milliseconds(took)
		}}
	}
	compare("Start-up, ms", 9, times...)
	show("Resident memory, MiB", sizes...)
}

func BenchmarkIdle(b *testing.B) {
	const window = 2 * time.Minute // the runtime collects garbage that often
	p := newPeer(b, fleetSize).asGlob().running()
	time.Sleep(5 * time.Second)
	before := p.CPU()
	time.Sleep(window)
	fmt.Printf("\nIdle with 10,000: %.2f%% of a core, and at most %.2f%% more for reading all files every 10 minutes\n",
		100*(p.CPU()-before).Seconds()/window.Seconds(), 100*p.rereadCPU().Seconds()/600)
}
