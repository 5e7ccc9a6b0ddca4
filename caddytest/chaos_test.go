package caddytest

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var chaosTime = flag.Duration("chaos", 0, "how long TestChaos runs, instead of a fixed number of steps")

// A chaos is one Caddy with every feature, and what is known about its files.
type chaos struct {
	*Caddy
	t      *testing.T
	random *rand.Rand
	// steps describes the latest steps, and stepCount counts them all.
	steps     []string
	stepCount int

	settings chaosSettings
	habit    string
	sites    []*chaosSite
	fleets   []*chaosFleet
	// bootstraps has a directory for each changed config, which starts out empty.
	bootstraps string
	backend    *backend
	echo       string
	ocsp       pki.Option

	// outages is odd while Caddy is being restarted.
	outages atomic.Int64
	// doomed are streams of revoked clients, which must have ended by the next check.
	doomed []duplex
	// held are streams that stay open until the next restart or audit.
	held []duplex
	// heldExpiry is when the intermediate of one held stream expires.
	heldExpiry time.Time
}

// TestChaos mixes reloads, stops, file changes and storage faults under traffic. Caddy
// must not crash, spin, leak or admit a client that it should refuse. The seed fixes
// the steps but not their timing, so a failure may take several runs to come back.
func TestChaos(t *testing.T) {
	t.Parallel()
	c := newChaos(t)
	defer c.reportFailure()
	c.start()
	c.restore()
	baseline := c.Usage()

	steps := 140
	if testing.Short() {
		steps = 40
	}
	for end := time.Now().Add(*chaosTime); ; {
		c.cycle(steps)
		c.audit(baseline)
		if time.Now().After(end) {
			break
		}
	}
	t.Logf("seed %d: %d steps", *soakSeed, c.stepCount)
}

func newChaos(t *testing.T) *chaos {
	at, _ := responder(t)
	c := &chaos{
		t: t, random: rand.New(rand.NewPCG(*soakSeed, 0)), habit: "works", bootstraps: t.TempDir(),
		backend: newBackend(t).serve(backendCert(Root), Root), echo: echoBackend(t), ocsp: at("/good"),
	}
	c.sites = []*chaosSite{newChaosSite(t, "swapped.test", false), newChaosSite(t, "written.test", true)}
	c.fleets = []*chaosFleet{newChaosFleet(t, "flat", 10), newChaosFleet(t, "deep", 60)}
	for _, s := range c.sites {
		s.renew(c.ocsp)
		s.putTrust()
	}
	c.settings = c.newSettings()
	c.Caddy = New(t) // last, so that it is killed before its directories are removed
	// Without a grace period, SIGTERM would wait for the open streams.
	c.Globals = "storage unreliable\ngrace_period 50ms"
	return c
}

// cycle takes steps under traffic. A restart would hide a leak or a spin from the
// audit that follows, so the second half has none.
func (c *chaos) cycle(steps int) {
	load := Hammer(c.t, c.traffic()...)
	defer load.Stop()
	c.holdStreams()
	for i := range steps {
		c.step(i < steps/2)
		c.wantAlive()
		// A check waits for Caddy to catch up. Without one, the next step meets it at work.
		if c.oneIn(3) {
			c.check()
		}
	}
	c.check()
}

func (c *chaos) oneIn(n int) bool { return c.random.IntN(n) == 0 }

func drawn[T any](c *chaos, choices []T) T { return choices[c.random.IntN(len(choices))] }

// note records what the test is about to do.
func (c *chaos) note(format string, args ...any) {
	const kept = 100
	line := fmt.Sprintf("%s step %d: ", time.Now().Format("15:04:05.000"), c.stepCount) + fmt.Sprintf(format, args...)
	c.steps = append(c.steps[max(0, len(c.steps)-kept+1):], line)
}

func (c *chaos) reportFailure() {
	if c.t.Failed() {
		c.t.Logf("-seed %d failed after these steps:\n%s", *soakSeed, strings.Join(c.steps, "\n"))
	}
}
