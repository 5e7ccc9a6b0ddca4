package caddytest

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A historyBatch takes its cases through the same steps, on one Caddy.
type historyBatch struct {
	*Caddy
	cases       []*history
	pair, echo  string
	settle      int
	withOpenSSL bool
	counts      map[string]int
}

func (b *historyBatch) config() (config string) {
	for _, h := range b.cases {
		options := []string{fmt.Sprintf("settle %dms", 50+b.settle)}
		if h.requireCRL {
			options = append(options, "require_crl")
		}
		config += site(h.host(), mount(b.pair), clientAuth(block("verifier mount", h.dir, options...)),
			"reverse_proxy /rpc h2c://"+b.echo, "reverse_proxy /ws "+b.echo+" {\nstream_close_delay 1h\n}")
	}
	return config
}

func (b *historyBatch) take(step string) {
	for _, h := range b.cases {
		h.note("--- %s", step)
	}
	switch step {
	case "start":
		b.Start(b.config())
	case "reload":
		b.Load(b.config())
	case "reload with other options":
		b.settle++
		b.Load(b.config())
	case "restart", "restart on other files":
		Eventually(b.T, "the lists are stored", b.hasStored)
		b.Kill()
		pki.Check(os.RemoveAll(b.Data + "/caddy/locks")) // one that was held would take seconds to go stale
		for _, h := range b.cases {
			for _, client := range h.clients {
				h.hangUp(client)
			}
			if step != "restart" {
				h.change()
			}
		}
		b.Start(b.config())
	default:
		for _, h := range b.cases {
			h.change()
		}
		b.Recheck()
	}
}

// hasStored looks for each latest list, followed by its signer if the bundle has proven it.
func (b *historyBatch) hasStored() bool {
	var values []byte
	for _, path := range pki.Must(filepath.Glob(b.Data + "/caddy/certmount/v1/crls/*.pem")) {
		value, _ := os.ReadFile(path) // it may be being replaced
		values = append(values, value...)
	}
	for _, h := range b.cases {
		for _, a := range h.authorities {
			if len(a.editions) == 0 {
				continue
			}
			_, rest, found := bytes.Cut(values, a.editions[len(a.editions)-1].text)
			if !found || a.proven && !bytes.HasPrefix(rest, []byte("-----BEGIN CERTIFICATE")) {
				return false
			}
		}
	}
	return true
}

// run drops a case at its first fault. The steps depend on the batch's number
// alone, so that a case has the same ones when it runs by itself.
func (b *historyBatch) run(number uint64) {
	steps := append(slices.Repeat([]string{"deliver"}, 12), "reload", "reload with other options", "restart", "restart on other files")
	shuffle(rand.New(rand.NewPCG(number, 3)), steps)
	_, noOpenSSL := exec.LookPath("openssl")
	for i, step := range append([]string{"start"}, steps...) {
		b.take(step)
		b.withOpenSSL = noOpenSSL == nil && i%4 == 0 // it costs a process for each peer
		b.cases = slices.DeleteFunc(b.cases, func(h *history) bool {
			for _, client := range h.clients {
				if err := b.judgePeer(h, client); err != nil {
					b.T.Errorf("-case-seed %d -histories 1: the client %v %v\n%s", h.seed, client, err, h.story.String())
					return true
				}
			}
			return false
		})
	}
}

func newHistoryBatch(t *testing.T, seeds []uint64) *historyBatch {
	pair, _ := issued(t, pki.Names("*.peers.test"))
	dir, echo := t.TempDir(), echoBackend(t)
	b := &historyBatch{Caddy: New(t), pair: pair.dir, echo: echo, counts: make(map[string]int)}
	for _, seed := range seeds {
		b.cases = append(b.cases, drawHistory(seed, dir))
	}
	return b
}
