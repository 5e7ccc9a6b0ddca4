package watch

import (
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// Timeout is how long a run may take before it counts as stalled.
	Timeout = 10 * time.Second
	// slowAfter is how long a run may hold its slot.
	slowAfter = 25 * time.Millisecond
	// quickRun is far more than a poll takes on a local file system.
	quickRun = 200 * time.Microsecond
	// maxSlow is the number of slow runs at which only urgent tasks start. It
	// exceeds maxAllCalls, so that calls that never return cannot stop the polls.
	maxSlow = maxAllCalls + 1024
)

// A Pool is a semaphore for a group of tasks, such as those of one glob, so that a burst
// in one group delays no other group. A task has no goroutine until it has a slot.
//
// A slow run releases its slot, and the pool also gains an extra slot until that run ends. The slots
// thus double while tasks hang, so the pool gets past any number of hanging tasks in a logarithmic
// number of steps.
type Pool struct {
	size int

	mu              sync.Mutex
	urgent, routine []*Task // waiting for a slot
	held, slow      int     // the runs that hold a slot, and the slow runs that have released their slot
}

// NewPool returns a pool with size slots while no run is slow.
func NewPool(size int) *Pool { return &Pool{size: size} }

// schedule is a task's state in its pool.
type schedule struct {
	cause Cause // of the next run; zero if none is due

	started, urgent, running, stalled, closed bool
	// waiting are the calls of Check that wait for the next run. answering wait for the current run.
	waiting, answering []*waiter
	alarm              *time.Timer
	alarmAt            time.Time
}

// submit schedules a run, or adds cause to a run that is already due. A queued task that becomes urgent
// is in both queues. acquire skips its second entry.
func (p *Pool) submit(t *Task, cause Cause, urgent bool, w *waiter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if w != nil {
		t.waiting = append(t.waiting, w)
		if t.closed || t.stalled {
			t.releaseAll()
		}
	}
	if t.closed {
		return
	}
	staysRoutine := t.cause != 0 && !urgent
	queued := t.running || t.urgent || staysRoutine
	t.cause, t.urgent = t.cause|cause, t.urgent || urgent
	if t.started && !queued {
		p.enqueue(t)
	}
}

func (p *Pool) start(t *Task) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !t.started && !t.closed && t.cause != 0 {
		p.enqueue(t)
	}
	t.started = true
}

// isResting reports whether a task has started, and is neither running nor due.
func (p *Pool) isResting(t *Task) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return t.started && !t.closed && !t.running && t.cause == 0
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
	// One last run removes the task's watches. It comes after any current run, which may still add
	// watches.
	t.closed, t.cause = true, Requested
	if !t.running {
		p.enqueue(t)
	}
}

func (p *Pool) enqueue(t *Task) {
	if t.urgent {
		p.urgent = append(p.urgent, t)
	} else {
		p.routine = append(p.routine, t)
	}
	// Start no extra goroutine for a plain poll. A single goroutine gets through quick polls with the
	// least CPU time.
	if t.cause != Polled || len(t.waiting) > 0 || p.held == 0 {
		p.startNext()
	}
}

func (p *Pool) startNext() {
	if t := p.acquire(); t != nil {
		go p.run(t)
	}
}

// acquire gives a free slot to the next task, or returns nil.
func (p *Pool) acquire() *Task {
	for p.held < p.size+p.slow {
		var t *Task
		switch {
		case len(p.urgent) > 0:
			t, p.urgent = p.urgent[0], p.urgent[1:]
		case len(p.routine) == 0:
			p.urgent, p.routine = nil, nil // frees the arrays
			return nil
		case p.slow < maxSlow:
			t, p.routine = p.routine[0], p.routine[1:]
		default:
			return nil
		}
		if t.cause != 0 && !t.running {
			t.running = true
			p.held++
			return t
		}
	}
	return nil
}

// run runs a task that has a slot, and then further queued tasks. A new goroutine for each task would
// cost more than an idle poll does.
func (p *Pool) run(t *Task) {
	result := make(chan bool, 1)
	p.mu.Lock()
	slow := time.AfterFunc(slowAfter, func() { p.finishSlow(t, result) })
	for {
		cause, closed := t.cause, t.closed
		t.cause, t.urgent = 0, false
		t.waiting, t.answering = nil, append(t.answering, t.waiting...)
		p.mu.Unlock()

		began, done := time.Now(), true
		if closed {
			_ = t.Follow(nil) // following nothing cannot fail
		} else if err := panics.Catch(func() { done = t.job.Run(cause) }); err != nil {
			_ = panics.Catch(func() { t.job.Panicked(err) })
		}
		if !slow.Stop() {
			result <- done
			return
		}

		p.mu.Lock()
		p.finish(t, done)
		if time.Since(began) > quickRun {
			p.startNext()
		}
		p.held--
		t = p.acquire()
		if t == nil {
			p.mu.Unlock()
			return
		}
		slow.Reset(slowAfter)
	}
}

func (p *Pool) finish(t *Task, done bool) {
	if done {
		release(t.answering...)
		t.answering = nil
	}
	t.running, t.stalled = false, false
	if t.cause != 0 {
		p.enqueue(t)
	}
}

// finishSlow releases the slot of a slow run, and waits for its result.
func (p *Pool) finishSlow(t *Task, result <-chan bool) {
	p.mu.Lock()
	p.held--
	p.slow++
	p.startNext() // in the released slot
	p.startNext() // in the extra slot
	p.mu.Unlock()

	done := p.awaitResult(t, result)

	p.mu.Lock()
	defer p.mu.Unlock()
	p.slow--
	p.finish(t, done)
	p.startNext() // maxSlow may have kept a task from starting
}

// awaitResult reports a stall if the result takes too long.
func (p *Pool) awaitResult(t *Task, result <-chan bool) (done bool) {
	for left := Timeout - slowAfter; left > 0; left = Timeout - t.sinceGateWait() {
		select {
		case done := <-result:
			return done
		case <-time.After(left):
		}
	}
	_ = panics.Catch(t.job.Stalled)
	p.mu.Lock()
	t.stalled = true
	t.cause |= Polled // run again, since Stalled may have overwritten the result of this run
	t.releaseAll()
	p.mu.Unlock()
	return <-result
}
