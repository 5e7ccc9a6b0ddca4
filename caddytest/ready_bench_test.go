package caddytest

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// readinessCPU lists each mount, since the probe passes over those of a glob.
func (p *peer) readinessCPU() func(int) float64 {
	addr := "127.0.0.1:" + FreePort()
	p.asList().config = strings.Replace(p.config, `"servers":{`,
		fmt.Sprintf(`"servers":{"probe":{"listen":[%q],"routes":[{"handle":[{"handler":"tls_mount_ready"}]}]},`, addr), 1)
	client := &Client{Client: http.Client{Transport: new(http.Transport), Timeout: patience}, URL: "http://" + addr}
	sample := cpuOf(p.Caddy, 100, func(int) error { return client.Try() })
	return func(round int) float64 {
		if round%30 == 0 { // one process differs from the next by a few percent
			client.CloseIdleConnections()
			p.start()
			pki.Check(client.Try())
		}
		return sample(round)
	}
}

func BenchmarkReadiness(b *testing.B) {
	compare("CPU per readiness probe, µs", 300,
		&contender{name: "10 mounts", sample: newPeer(b, 10).readinessCPU()},
		&contender{name: "2,000 mounts", sample: newPeer(b, 2000).readinessCPU()},
		&contender{name: "noise: 10 mounts again", sample: newPeer(b, 10).readinessCPU()})
}
