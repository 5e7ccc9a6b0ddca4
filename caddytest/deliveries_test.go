package caddytest

import (
	"cmp"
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

var deliveryCount = flag.Uint64("deliveries", 0, "how many random cases of sites and deliveries to run (default 20, or 5 with -short)")

// batchSize is how many cases share a Caddy, and so its loads and its waits.
const batchSize = 20

// A batch takes its cases through the same steps.
type batch struct {
	*Caddy
	// stock has the same sites with Caddy's own tls directive.
	stock *Caddy
	cases []*scenario
	// catchAlls are the sites with no address. Each serves the stray names of all cases.
	catchAlls []*drawnSite
	// probePort has the readiness probes of all cases.
	probePort  string
	stepsTaken uint64
	// turn is the moment at which some certificates start or end. It is zero
	// until a step sets it.
	turn   time.Time
	turned bool
	// pace is how long the last delivery took with its judging, and startup how long a start takes.
	pace, startup time.Duration
	// counts says how often each assertion has applied.
	counts map[string]int
}

// A batchStep is something that happens to all cases. Each case is judged after it.
type batchStep struct {
	name string
	take func(*batch)
	// judge, if set, checks what holds only after this kind of step.
	judge func(*batch)
}

// drawSteps depends on the batch's number alone, so that a case has the same
// steps when it runs by itself.
func drawSteps(number uint64) []batchStep {
	var (
		deliver  = batchStep{"deliver", (*batch).deliver, nil}
		reload   = batchStep{"reload", (*batch).reload, nil}
		stop     = batchStep{"stop and start", (*batch).stopAndStart, (*batch).judgeRestart}
		kill     = batchStep{"kill and start", (*batch).killAndStart, (*batch).judgeRestart}
		accept   = batchStep{"accept all", (*batch).acceptAll, (*batch).compareMountedHosts}
		override = batchStep{"accept all and reload", (*batch).acceptAllAndReload, (*batch).compareAllHosts}
	)
	steps := []batchStep{
		{"start", (*batch).start, nil}, deliver, deliver, deliver, deliver,
		{"deliver, with dates at the turn", (*batch).approachTurn, nil}, deliver, deliver,
		{"the turn passes", (*batch).passTurn, nil}, deliver, deliver, deliver,
	}
	random := rand.New(rand.NewPCG(number, 1))
	for _, step := range []batchStep{reload, stop, kill, accept} {
		steps = slices.Insert(steps, 1+random.IntN(len(steps)), step)
	}
	return append(steps, override)
}

// config leaves out the cases that have been dropped.
func (b *batch) config() string {
	var text strings.Builder
	for _, s := range b.cases {
		text.WriteString(s.caddyfile())
	}
	return text.String() + b.probeSite() + site("marker.test", mount(b.markerDir()))
}

// issueFromRoot makes a Caddy's managed certificates come from a CA of the
// system's, as those of ACME do.
func issueFromRoot(c *Caddy) {
	pki.Files{"root.crt": pki.Bundle(Root), "root.key": Root.KeyPEM()}.Write(c.Dir)
	c.Globals = fmt.Sprintf("servers {\nprotocols h1\n}\npki {\nca local {\nroot {\ncert %[1]s/root.crt\nkey %[1]s/root.key\n}\n}\n}", c.Dir)
	// Caddy cleans its storage at the first start, and may then delete the folder into which it
	// is about to save a certificate. It would try again only after a minute.
	c.Globals += "\nstorage_clean_interval off"
}

func (b *batch) start() {
	issueFromRoot(b.Caddy)
	issueFromRoot(b.stock)
	b.Env = append(b.Env, "GOGC=400") // for speed
	for _, s := range b.cases {
		s.deliverFirst()
	}
	b.deliverMarker()
	began := time.Now()
	b.Start(b.config())
	b.startup = time.Since(began)
}

func (b *batch) reload() {
	b.Load(b.config())
	for _, s := range b.cases {
		s.noteLoad()
	}
}

// deliver gives one mount of each case new files. Now and then it accepts a mount's files instead.
func (b *batch) deliver() {
	for _, s := range b.cases {
		switch m, draw := s.slots[s.IntN(len(s.slots))], s.IntN(15); {
		case draw == 0 && m.onDisk != nil:
			s.accept(b.Caddy, m)
		case draw < 6 && m.lastGood != nil:
			s.deliverChange(m)
		default:
			s.deliverRandom(m, b.turn)
		}
	}
}

// approachTurn leaves time for the three to seven steps before the turn.
func (b *batch) approachTurn() {
	b.turn = time.Now().Add(1500*time.Millisecond + 8*b.pace + 3*b.startup).Truncate(time.Second)
	b.deliver()
}

func (b *batch) passTurn() {
	time.Sleep(time.Until(b.turn) + time.Millisecond)
	b.turned = true
	for _, s := range b.cases {
		for _, d := range s.deliveries {
			clear(d.verified)
		}
	}
}

// run drops a case after the step of its first failure.
func (b *batch) run(steps []batchStep) {
	for _, step := range steps {
		if len(b.cases) == 0 {
			return
		}
		began := time.Now()
		for _, s := range b.cases {
			s.note("%s", step.name)
		}
		step.take(b)
		b.stepsTaken++
		b.judge()
		if step.judge != nil {
			step.judge(b)
		}
		if !b.turned && !b.turn.IsZero() && !time.Now().Before(b.turn) {
			// A slow machine: Caddy and the clients may have seen different dates.
			b.counts["cases cut short by the turn"] += len(b.cases)
			return
		}
		b.cases = slices.DeleteFunc(b.cases, b.reportFailures)
		if step.name == "deliver" {
			b.pace = time.Since(began)
		}
	}
}

// judge checks what holds after every step.
func (b *batch) judge() {
	statuses := byPath(b.Recheck())
	// The cost of explain grows with the batch, so the cases of a large batch take turns.
	explainInterval := uint64(1 + len(b.cases)/4)
	for _, s := range b.cases {
		s.observe(statuses)
		s.judgeMounts()
		s.judgeHosts()
		if (s.seed+b.stepsTaken)%explainInterval == 0 {
			s.judgeExplanations(b.Caddy)
		}
	}
	b.judgeProbes()
}

func byPath(statuses []Status) map[string]Status {
	found := make(map[string]Status)
	for _, status := range statuses {
		found[status.Path] = status
	}
	return found
}

func (b *batch) reportFailures(s *scenario) (failed bool) {
	if len(s.failures) == 0 {
		return false
	}
	b.T.Errorf("-case-seed %d -deliveries 1:\n%s\n\n%s\n%s", s.seed, strings.Join(s.failures, "\n"), s.caddyfile(), s.story.String())
	return true
}

func TestGreenMeansThatClientsConnect(t *testing.T) {
	t.Parallel()
	count := cmp.Or(*deliveryCount, 20)
	if testing.Short() {
		count = cmp.Or(*deliveryCount, 5)
	}
	var (
		mu     sync.Mutex
		totals = make(map[string]int)
	)
	t.Cleanup(func() { t.Logf("%d cases: %v", count, totals) })
	for next, end := *caseSeed, *caseSeed+count; next < end; {
		first, number := next, next/batchSize
		last := min(end, (number+1)*batchSize) - 1
		next = last + 1
		t.Run(fmt.Sprintf("seeds %d to %d", first, last), func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			b := &batch{Caddy: withSystemRoots(t, Root), stock: New(t), probePort: FreePort(), counts: make(map[string]int)}
			for seed := first; seed <= last; seed++ {
				b.cases = append(b.cases, drawScenario(seed, dir, b))
			}
			b.run(drawSteps(number))
			mu.Lock()
			defer mu.Unlock()
			for what, n := range b.counts {
				totals[what] += n
			}
		})
	}
}
