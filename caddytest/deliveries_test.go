package caddytest

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var deliveryCount = flag.Uint64("deliveries", 20, "how many random cases of sites and deliveries to run")

// batchSize is how many cases share a Caddy, and so its loads and its waits.
const batchSize = 40

// A batch takes its cases through the same steps.
type batch struct {
	*Caddy
	cases  []*scenario
	config string
	// turn is the moment at which some certificates start or end. It is zero
	// until a step sets it.
	turn   time.Time
	turned bool
	// pace is how long the last step took, with its judging, and startup how long a start does.
	pace, startup time.Duration
	// checked has what the command check said of each directory, if the step was a restart.
	checked map[string]Status
}

// A batchStep is something that happens to all cases. Each is judged after it.
type batchStep struct {
	name string
	take func(*batch)
}

// drawSteps depends on the batch's number alone, so that a case has the same
// steps when it runs by itself.
func drawSteps(number uint64) []batchStep {
	random, deliver := rand.New(rand.NewPCG(number, 1)), batchStep{"deliver", (*batch).deliver}
	steps := []batchStep{
		{"start", (*batch).start}, deliver, deliver,
		{"deliver, with dates at the turn", (*batch).approachTurn}, deliver, deliver,
		{"the turn passes", (*batch).passTurn}, deliver, deliver,
	}
	for _, step := range []batchStep{deliver, {"reload", (*batch).reload}, {"stop and start", (*batch).stopAndStart}, {"kill and start", (*batch).killAndStart}} {
		steps = slices.Insert(steps, 1+random.IntN(len(steps)), step)
	}
	return steps
}

func (b *batch) start() {
	pki.Files{"root.crt": pki.Bundle(Root), "root.key": Root.KeyPEM()}.Write(b.Dir)
	// Managed certificates come from a CA of the system's, as those of ACME do.
	b.Globals = fmt.Sprintf("servers {\nprotocols h1\n}\npki {\nca local {\nroot {\ncert %[1]s/root.crt\nkey %[1]s/root.key\n}\n}\n}", b.Dir)
	for _, s := range b.cases {
		b.config += s.caddyfile()
		s.deliverFirst()
	}
	b.config += site("marker.test", mount(b.deliverMarker(Issuer.Leaf(pki.Names("marker.test")))))
	began := time.Now()
	b.Start(b.config)
	b.startup = time.Since(began)
}

func (b *batch) reload() { b.Load(b.config) }

func (b *batch) deliver() {
	for _, s := range b.cases {
		s.deliverTo(s.slots[s.IntN(len(s.slots))], b.turn)
	}
}

// approachTurn leaves ample time for the three to seven steps before the turn.
func (b *batch) approachTurn() {
	b.turn = time.Now().Add(2*time.Second + 8*b.pace + 3*b.startup).Truncate(time.Second)
	b.deliver()
}

func (b *batch) passTurn() {
	time.Sleep(time.Until(b.turn) + time.Millisecond)
	b.turned = true
}

// run drops a case at its first fault, and counts what the oracle has checked.
func (b *batch) run(steps []batchStep) map[string]int {
	counts := make(map[string]int)
	for _, step := range steps {
		began := time.Now()
		for _, s := range b.cases {
			s.note("%s", step.name)
		}
		b.checked = nil
		step.take(b)
		statuses := make(map[string]Status)
		for _, status := range b.Recheck() {
			statuses[status.Path] = status
		}
		b.cases = slices.DeleteFunc(b.cases, func(s *scenario) bool {
			var faults []string
			if b.checked == nil {
				faults = s.judge(statuses, counts)
			} else {
				faults = s.judgeRestart(statuses, b.checked, counts)
			}
			faults = append(faults, s.judgeExplanations(b.Caddy, counts)...)
			if !b.turned && !b.turn.IsZero() && !s.judged.Before(b.turn) {
				// A slow machine: the status and the clients may have seen different dates.
				counts["cases cut short by the turn"]++
				return true
			}
			if len(faults) > 0 {
				b.T.Errorf("-case-seed %d -deliveries 1:\n%s\n\n%s\n%s", s.seed, strings.Join(faults, "\n"), s.caddyfile(), s.story.String())
			}
			return len(faults) > 0
		})
		if b.checked == nil {
			b.pace = time.Since(began)
		}
	}
	return counts
}

func TestGreenMeansThatClientsConnect(t *testing.T) {
	heavy(t)
	t.Parallel()
	var (
		mu     sync.Mutex
		totals = make(map[string]int)
	)
	t.Cleanup(func() { t.Logf("%d cases: %v", *deliveryCount, totals) })
	for next, end := *caseSeed, *caseSeed+*deliveryCount; next < end; {
		first, number := next, next/batchSize
		last := min(end, (number+1)*batchSize) - 1
		next = last + 1
		t.Run(fmt.Sprintf("seeds %d to %d", first, last), func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			b := &batch{Caddy: withSystemRoots(t, Root)}
			for seed := first; seed <= last; seed++ {
				b.cases = append(b.cases, drawScenario(seed, dir))
			}
			counts := b.run(drawSteps(number))
			mu.Lock()
			defer mu.Unlock()
			for what, n := range counts {
				totals[what] += n
			}
		})
	}
}
