// Package watch runs jobs when their files may have changed. File events make a job run quickly, and
// polls catch whatever the events miss. Neither tells the job what changed.
//
// Start with [Hub.NewTask], which connects a [Job] to events and polls. A [Pool] limits how many jobs
// run at once, and a [Gate] limits the calls to a file system that may hang.
package watch

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Job reads from the disk. Calls of one job's Run never overlap.
type Job interface {
	// Run returns false if it has asked to be run again, and [Check] should
	// go on waiting until then.
	Run(Cause) (done bool)
	// Stalled says that a Run has taken longer than [Timeout].
	Stalled()
	// Panicked says that a Run has panicked. The job runs again as usual.
	Panicked(error)
}

// A Cause is the set of reasons for which a job runs.
type Cause uint8

// The causes.
const (
	Polled    Cause = 1 << iota // the files may have changed
	Notified                    // there was a file event
	Requested                   // a timer or a person asks for a full read
)

// A Hub has the event watcher and the poll timers of a process. It runs no
// goroutine and holds no descriptor while it has no task.
type Hub struct {
	events events
	shared *Pool

	mu    sync.Mutex
	polls map[time.Duration]*poll
}

// NewHub returns a hub that calls warn when events are lost or unavailable.
func NewHub(warn func(error)) *Hub {
	return &Hub{events: events{warn: warn}, shared: NewPool(max(2, runtime.GOMAXPROCS(0))), polls: make(map[time.Duration]*poll)}
}

// SharedPool returns the pool for tasks that need no pool of their own.
func (h *Hub) SharedPool() *Pool { return h.shared }

// A Task connects a job to its events, its poll and its pool.
type Task struct {
	hub      *Hub
	pool     *Pool
	job      Job
	interval time.Duration
	onEvent  func(Event)
	// renamed is the name that the last event renamed a file to. It is nil if that event was not a
	// rename.
	renamed atomic.Pointer[string]

	gateWaitAt atomic.Pointer[time.Time]

	position int        // the index in poll.tasks, or -1 once closed; guarded by the hub's lock
	followed []interest // guarded by the events' lock
	schedule            // guarded by the pool's lock
}

// NewTask returns a task that runs nothing until Start, so that its owner can finish
// building itself. onEvent, which may be nil and must not block, is called for each
// event before the job runs.
func (h *Hub) NewTask(pool *Pool, job Job, interval time.Duration, onEvent func(Event)) *Task {
	t := &Task{hub: h, pool: pool, job: job, interval: interval, onEvent: onEvent}
	h.mu.Lock()
	defer h.mu.Unlock()
	p := h.polls[interval]
	if p == nil {
		p = new(poll)
		p.timer = time.AfterFunc(interval, func() { h.tick(p, interval) })
		h.polls[interval] = p
	}
	t.position, p.tasks = len(p.tasks), append(p.tasks, t)
	return t
}

// Start lets the job run: at once if a run has been requested, and then at each poll.
func (t *Task) Start() { t.pool.start(t) }

// Wake runs the job as soon as possible, ahead of any polls.
func (t *Task) Wake() { t.pool.submit(t, Requested, true, nil) }

// SetRenamed records that the last event renamed a file to name.
func (t *Task) SetRenamed(name string) { t.renamed.Store(&name) }

// Renamed returns and clears the name that the last event renamed a file to. It returns "" if that
// event was not a rename.
func (t *Task) Renamed() string { return *cmp.Or(t.renamed.Swap(nil), new(string)) }

// Poll runs the job as if its interval had passed.
func (t *Task) Poll() { t.pool.submit(t, Polled, false, nil) }

// WakeAt wakes the job no later than at. It ignores the zero time. It also ignores a time more than two
// poll intervals away, so a job must call WakeAt again at each poll.
func (t *Task) WakeAt(at time.Time) {
	if !at.IsZero() && time.Until(at) <= 2*t.interval {
		t.pool.setAlarm(t, at)
	}
}

// A waiter counts the tasks that a call to Check still waits for.
type waiter struct {
	remaining atomic.Int64
	done      chan struct{}
}

func release(waiters ...*waiter) {
	for _, w := range waiters {
		if w.remaining.Add(-1) == 0 {
			close(w.done)
		}
	}
}

// Check runs the jobs, and waits until each has finished a run that began after
// the call, has stalled or is closed, or until ctx ends.
func Check(ctx context.Context, cause Cause, tasks ...*Task) {
	w := &waiter{done: make(chan struct{})}
	w.remaining.Store(int64(len(tasks)) + 1)
	for _, t := range tasks {
		t.pool.submit(t, cause, false, w)
	}
	release(w)
	select {
	case <-w.done:
	case <-ctx.Done():
	}
}

// Follow sets the targets whose events run the job. It must be called from the job's Run. If any target
// is new, the job is polled once more, since a file may have changed before the watch was added. An
// error means that changes of some targets will be found only by polling.
func (t *Task) Follow(targets []Target) error {
	added, err := t.hub.events.follow(t, targets)
	if added {
		t.Poll()
	}
	return err
}

// Close ends the task. It does not wait for a run, which may be hanging.
func (t *Task) Close() {
	h := t.hub
	h.mu.Lock()
	if p := h.polls[t.interval]; t.position >= 0 {
		last := len(p.tasks) - 1
		moved := p.tasks[last]
		p.tasks[t.position], moved.position = moved, t.position
		t.position = -1
		p.tasks = slices.Delete(p.tasks, last, last+1)
		if last == 0 {
			p.timer.Stop()
			delete(h.polls, t.interval)
		}
	}
	h.mu.Unlock()
	t.pool.close(t)
}
