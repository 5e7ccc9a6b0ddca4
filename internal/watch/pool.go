package watch

import (
	"sync"
	"time"
)

const (
	// Timeout is how long a run may take before it counts as stalled.
	Timeout = 10 * time.Second
	// slowAfter is how long a run may keep other tasks waiting for its worker.
	slowAfter = 25 * time.Millisecond
	// quickRun is far more than a poll takes on a local file system.
	quickRun = 200 * time.Microsecond
	// maxAwaiting bounds the runs that wait for their turn at something. Beyond it,
	// only urgent tasks start.
	maxAwaiting = 1024
)

// A Pool runs the tasks of one configured path, so that a burst on one path
// delays no other.
//
// A run that is slow makes room for two more workers. So the pool gets past any
// number of hanging tasks in a logarithmic number of steps.
type Pool struct {
	size int

	mu              sync.Mutex
	urgent, routine []*Task
	workers, slow   int
	awaiting        int
}

// NewPool returns a pool with up to size workers while no run is slow.
func NewPool(size int) *Pool { return &Pool{size: size} }

// schedule is a task's standing in its pool.
type schedule struct {
	cause                            Cause // of the next run; zero if none is due
	urgent, running, stalled, closed bool
	// The next run answers waiting, and the present one answering.
	waiting, answering []*waiter
	worker             *worker // while it runs
	alarm              *time.Timer
	alarmAt            time.Time
}

// submit merges into a run that is already due. A task that turns urgent is in
// both queues, and is passed over the second time.
func (p *Pool) submit(t *Task, cause Cause, urgent bool, w *waiter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if w != nil {
		if t.waiting = append(t.waiting, w); t.closed || t.stalled {
			t.releaseAll()
		}
	}
	if t.closed {
		return
	}
	queued := t.running || t.urgent || t.cause != 0 && !urgent
	t.cause, t.urgent = t.cause|cause, t.urgent || urgent
	if !queued {
		p.enqueue(t)
	}
}

func (s *schedule) releaseAll() {
	release(s.waiting...)
	release(s.answering...)
	s.waiting, s.answering = nil, nil
}

func (p *Pool) setAlarm(t *Task, at time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case t.closed, t.alarmAt.After(time.Now()) && !at.Before(t.alarmAt):
		return
	case t.alarm == nil:
		t.alarm = time.AfterFunc(time.Until(at), t.Wake)
	case t.alarm.Reset(time.Until(at)) && t.alarmAt.Before(at):
		go t.Wake() // the alarm that was replaced was due, and had yet to fire
	}
	t.alarmAt = at
}

func (p *Pool) close(t *Task) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t.closed {
		return
	}
	if t.alarm != nil {
		t.alarm.Stop()
	}
	t.releaseAll()
	// One last run gives up the task's events, after any run that adds some.
	if t.closed, t.cause = true, Requested; !t.running {
		p.enqueue(t)
	}
}

func (p *Pool) enqueue(t *Task) {
	if t.urgent {
		p.urgent = append(p.urgent, t)
	} else {
		p.routine = append(p.routine, t)
	}
	// One worker gets through quick polls with the least CPU time.
	if t.cause != Polled || len(t.waiting) > 0 || p.workers == p.slow {
		p.spawn(1)
	}
}

func (p *Pool) limit() int { return p.size + 2*p.slow }

func (p *Pool) spawn(n int) {
	for range min(n, p.limit()-p.workers) {
		p.workers++
		go (&worker{pool: p}).work()
	}
}

func (p *Pool) next() *Task {
	for _, queue := range []*[]*Task{&p.urgent, &p.routine} {
		if queue == &p.routine && p.awaiting >= maxAwaiting {
			break
		}
		for len(*queue) > 0 {
			t := (*queue)[0]
			*queue = (*queue)[1:]
			if t.cause != 0 && !t.running {
				return t
			}
		}
		*queue = nil
	}
	return nil
}

// A worker is a goroutine of a pool. The pool's lock guards its fields.
type worker struct {
	pool     *Pool
	task     *Task
	since    time.Time
	slow     bool
	awaiting bool
	watchdog *time.Timer
}

func (w *worker) work() {
	p := w.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	w.watchdog = time.AfterFunc(slowAfter, w.overdue)
	defer w.watchdog.Stop()
	for p.workers <= p.limit() {
		if w.task = p.next(); w.task == nil {
			break
		}
		w.run(w.task)
	}
	w.task = nil
	p.workers--
}

// run is called with the pool's lock held, and releases it while the job runs.
func (w *worker) run(t *Task) {
	p, cause, closed := w.pool, t.cause, t.closed
	t.cause, t.urgent, t.running = 0, false, true
	t.waiting, t.answering = nil, append(t.answering, t.waiting...)
	t.worker, w.since = w, time.Now()
	w.watchdog.Reset(slowAfter)

	p.mu.Unlock()
	done := true
	if closed {
		_ = t.Follow(nil) // following nothing cannot fail
	} else {
		done = t.job.Run(cause)
	}
	p.mu.Lock()

	if done {
		release(t.answering...)
		t.answering = nil
	}
	if w.slow {
		p.slow--
	}
	if len(p.routine) > 0 && time.Since(w.since) > quickRun {
		p.spawn(1)
	}
	if t.stalled {
		t.cause |= Polled // Stalled may have come after the run's own result
	}
	w.slow, t.running, t.stalled, t.worker = false, false, false, nil
	if t.cause != 0 {
		p.enqueue(t)
	}
}

// Await is for a run that must wait for other tasks, by calling wait. That time
// never makes it count as stalled. The task may be nil.
func (t *Task) Await(wait func()) {
	if t == nil {
		wait()
		return
	}
	p := t.pool
	p.mu.Lock()
	w := t.worker
	w.awaiting = true
	p.awaiting++
	p.mu.Unlock()

	wait()

	p.mu.Lock()
	defer p.mu.Unlock()
	if w.awaiting = false; w.slow {
		w.since = time.Now()
	}
	p.awaiting--
}

// overdue marks the present run as slow, and later as stalled.
func (w *worker) overdue() {
	p := w.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	t, elapsed := w.task, time.Since(w.since)
	switch {
	case t == nil:
	case !w.slow && elapsed < slowAfter:
		w.watchdog.Reset(slowAfter - elapsed)
	case !w.slow:
		w.slow = true
		p.slow++
		p.spawn(len(p.urgent) + len(p.routine))
		w.watchdog.Reset(Timeout - elapsed)
	case w.awaiting:
		w.watchdog.Reset(Timeout)
	case elapsed < Timeout:
		w.watchdog.Reset(Timeout - elapsed)
	case !t.stalled:
		t.stalled = true
		p.mu.Unlock()
		t.job.Stalled()
		p.mu.Lock()
		if t.stalled {
			t.releaseAll()
		} else {
			go t.Poll() // the run ended meanwhile, and its result must come last
		}
	}
}
