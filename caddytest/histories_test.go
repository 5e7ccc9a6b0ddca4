package caddytest

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"testing"
)

var historyCount = flag.Uint64("histories", 0, "how many random histories of trust to run (default 8, or 3 with -short)")

func historiesToRun() uint64 {
	switch {
	case *historyCount > 0:
		return *historyCount
	case testing.Short():
		return 3
	}
	return 8
}

// Each seed draws two cases. In "lists", a tangled PKI changes under one verifier.
// In "modules", the PKI is simple, and reloads change the modules that use it.
func TestTrustFollowsAnyHistory(t *testing.T) {
	t.Parallel()
	inBatchesOfSeeds(t, "lists", func(t *testing.T, number uint64, seeds []uint64) {
		b := newHistoryBatch(t, seeds)
		b.run(number)
		t.Log(b.counts)
	})
	inBatchesOfSeeds(t, "modules", func(t *testing.T, number uint64, seeds []uint64) {
		b := newModuleBatch(t, seeds)
		b.run(number)
		t.Logf("the slowest cut took %v; %v", b.slowestCut, b.counts)
	})
}

// inBatchesOfSeeds runs a subtest for each batch. A seed is always in the batch of the same number.
func inBatchesOfSeeds(t *testing.T, name string, run func(t *testing.T, number uint64, seeds []uint64)) {
	for next, end := *caseSeed, *caseSeed+historiesToRun(); next < end; {
		number := next / batchSize
		var seeds []uint64
		for ; next < min(end, (number+1)*batchSize); next++ {
			seeds = append(seeds, next)
		}
		t.Run(fmt.Sprintf("%s of seeds %d to %d", name, seeds[0], next-1), func(t *testing.T) {
			t.Parallel()
			run(t, number, seeds)
		})
	}
}

func oneOf[T any](r *rand.Rand, choices []T) T { return choices[r.IntN(len(choices))] }

func shuffle[T any](r *rand.Rand, items []T) {
	r.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
}
