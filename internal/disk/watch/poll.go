package watch

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// maxLoop is how long tick may spend on asking jobs whether they are idle.
const maxLoop = 250 * time.Millisecond

// An Idler is a job that can tell cheaply whether a poll would find nothing to do.
type Idler interface {
	// IsIdle may be called while the job runs. round counts the polls.
	IsIdle(now time.Time, round uint64) bool
}

// A poll serves all tasks of one interval, so that an idle process wakes once
// for all of them.
type poll struct {
	timer *time.Timer
	round uint64
	// tasks are roughly in the order of their directories. Polling in that order is faster, because the
	// kernel finds the directories in adjacent memory.
	tasks []*Task
}

// tick asks each job whether it is idle, and runs only the jobs that are not. One loop costs much less
// than a run for each job. If the loop takes too long, as when a file system hangs, all remaining jobs
// run without being asked.
func (h *Hub) tick(p *poll, interval time.Duration) {
	h.mu.Lock()
	p.round++
	tasks, round := slices.Clone(p.tasks), p.round
	if len(tasks) > 0 {
		p.timer.Reset(interval)
	}
	h.mu.Unlock()

	var asked atomic.Int64
	tooSlow := time.AfterFunc(min(maxLoop, interval/4), func() {
		for _, t := range tasks[asked.Swap(int64(len(tasks))):] {
			t.Poll()
		}
	})
	defer tooSlow.Stop()
	now := time.Now()
	for i, t := range tasks {
		if !t.isIdle(now, round) {
			t.Poll()
		}
		if !asked.CompareAndSwap(int64(i), int64(i+1)) {
			return
		}
	}
}

// isIdle does not ask a job that is running, since that job's files may hang.
func (t *Task) isIdle(now time.Time, round uint64) (idle bool) {
	job, ok := t.job.(Idler)
	if ok && t.pool.isResting(t) {
		_ = panics.Catch(func() { idle = job.IsIdle(now, round) }) // after a panic the job runs, and that run reports any panic
	}
	return idle
}
