package caddytest

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A moduleBatch takes its cases through the same reloads and deliveries, on one Caddy.
type moduleBatch struct {
	*Caddy
	cases      []*moduleHistory
	ports      [2]string
	pair, echo string
	counts     map[string]int
	slowestCut time.Duration
}

func newModuleBatch(t *testing.T, seeds []uint64) *moduleBatch {
	b := &moduleBatch{echo: echoBackend(t), counts: make(map[string]int)}
	dir, names := t.TempDir(), []string{idleHost}
	for _, seed := range seeds {
		m := drawModuleHistory(seed, dir, func(cert *pki.Cert) string { return echoUpstream(t, cert) })
		b.cases, names = append(b.cases, m), append(names, m.name("*"))
	}
	pair, _ := issued(t, pki.Names(names...))
	b.Caddy, b.pair = New(t), pair.dir
	b.ports = [2]string{b.Port, FreePort()}
	return b
}

// run drops a case at its first fault. The steps depend on the batch's number
// alone, so that a case has the same ones when it runs by itself.
func (b *moduleBatch) run(number uint64) {
	for _, m := range b.cases {
		m.noteConfig()
	}
	b.Start(b.config())
	b.dropFaulty(b.judgeNewRequests)

	steps := slices.Repeat([]string{"reload", "reload", "deliver"}, 4)
	shuffle(rand.New(rand.NewPCG(number, 5)), steps)
	for _, step := range append(steps, "deliver") {
		b.take(step)
	}
}

func (b *moduleBatch) take(step string) {
	var (
		steady  []steadyErrand
		changed []*trustDir
	)
	for _, m := range b.cases {
		m.note("--- %s", step)
		steady = append(steady, m.steadyThrough(func() {
			if step == "reload" {
				m.reconfigure()
			} else if d := m.distrust(); d != nil {
				changed = append(changed, d)
			}
		})...)
	}
	shuffle(rand.New(rand.NewPCG(uint64(len(steady)), 6)), steady) // a short step reaches only the first

	stop := b.keepRequesting(steady, step == "reload")
	began := time.Now()
	var done time.Time
	if step == "reload" {
		done = b.reload()
	} else {
		for _, d := range changed {
			d.publish()
		}
		done = time.Now()
	}
	// Nothing asks Caddy to read the files before the refused streams have ended.
	lingering := make(map[*moduleHistory]error)
	for _, m := range b.cases {
		lingering[m] = b.judgeRefusedStreams(m, began, done)
	}
	b.Recheck()
	faults := stop()

	b.dropFaulty(func(m *moduleHistory) error { return cmp.Or(lingering[m], faults[m]) })
	b.dropFaulty(b.judgeOtherStreams)
	b.dropFaulty(b.judgeNewRequests)
}

// reload returns the time at which Caddy answered.
func (b *moduleBatch) reload() (answered time.Time) {
	b.withOldListenersClosed(func() {
		if err := b.post(b.config()); err != nil {
			b.T.Errorf("the config does not load: %v\n%s", err, b.config())
			b.cases = nil
		}
		answered = time.Now()
	})
	return answered
}

func (b *moduleBatch) dropFaulty(judge func(*moduleHistory) error) {
	b.cases = slices.DeleteFunc(b.cases, func(m *moduleHistory) bool {
		err := judge(m)
		if err != nil {
			b.T.Errorf("-case-seed %d -histories 1: %v\n%s", m.seed, err, m.story.String())
		}
		return err != nil
	})
}

// reconfigure draws the next config, and hands the open streams over to it in the model.
func (m *moduleHistory) reconfigure() {
	for range 1 + m.IntN(3) {
		m.edit()
	}
	m.reorder()
	m.noteConfig()
	for _, s := range m.streams {
		m.handOver(s.checkpoints)
	}
}

// steadyThrough makes a change to the model, and returns the errands whose outcome stays the same.
func (m *moduleHistory) steadyThrough(change func()) (steady []steadyErrand) {
	errands := m.errands()
	ways, wasAccepted := make(map[errand][]*checkpoint), make(map[errand]bool)
	for _, e := range errands {
		ways[e] = m.checkpoints(e)
		wasAccepted[e] = refusedBy(ways[e]) == ""
	}
	change()
	for _, e := range errands {
		way := m.checkpoints(e)
		if way == nil || wasAccepted[e] != (refusedBy(way) == "") {
			continue
		}
		// A request that is in flight on its old way is judged there, like a stream.
		m.handOver(ways[e])
		if !wasAccepted[e] || admissionOn(ways[e]) == mustAdmit {
			steady = append(steady, steadyErrand{e, m, wasAccepted[e]})
		}
	}
	return steady
}
