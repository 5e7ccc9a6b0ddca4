package certfile

import (
	"runtime"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// BenchmarkFleet parses the pairs of tenants that have the same issuers, and
// reports the heap that each pair keeps.
func BenchmarkFleet(b *testing.B) {
	for name, ca := range map[string]*pki.Cert{"one intermediate": upper, "two intermediates": issuer} {
		b.Run(name, func(b *testing.B) {
			secrets := make([]pki.Files, 1000)
			for i := range secrets {
				secrets[i] = ca.Leaf().Secret()
			}
			pairs := make([]*Pair, len(secrets))
			before := liveHeap()
			b.ReportAllocs()
			n := 0
			for ; b.Loop(); n++ {
				i := n % len(secrets)
				pairs[i] = parse(secrets[i]["tls.crt"], secrets[i]["tls.key"]).Pair
			}
			b.ReportMetric((liveHeap()-before)/float64(min(n, len(pairs))), "live-B/pair")
			runtime.KeepAlive(pairs)
			runtime.KeepAlive(secrets)
		})
	}
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkMayLackIssuer compares what every tenant costs before it is parsed
// with a whole survey.
func BenchmarkMayLackIssuer(b *testing.B) {
	file := File{Data: issuer.Leaf().ChainPEM()}
	inUse := parse(leaf.ChainPEM(), leaf.KeyPEM())
	b.Run("shortcut", func(b *testing.B) {
		for b.Loop() {
			file.MayLackIssuer()
		}
	})
	b.Run("survey", func(b *testing.B) {
		for b.Loop() {
			file.Survey()
		}
	})
	runtime.KeepAlive(inUse)
}
