package watch

import (
	"errors"
	"sync/atomic"
	"time"
)

const (
	// maxCalls limits the system calls in progress on one file system. A call that hangs may hold a
	// thread forever.
	maxCalls = 128
	// maxAllCalls limits the calls on all file systems together. It is well below Go's limit on threads.
	maxAllCalls = 4096
	// gateTimeout is less than Timeout, so that a task reports ErrHung without also reporting a stall.
	gateTimeout = Timeout - time.Second
)

// ErrHung is the error of a call that was not made because earlier calls are hanging.
var ErrHung = errors.New("its file system does not answer")

// A Gate bounds the calls to one file system. The zero value is ready for use.
type Gate struct {
	calls     atomic.Int32
	enteredAt atomic.Int64 // when a call last entered while the gate was over half full, in Unix nanoseconds
}

var allCalls atomic.Int32

func (g *Gate) tryEnter() bool {
	calls, all := g.calls.Add(1), allCalls.Add(1)
	if calls > maxCalls || all > maxAllCalls {
		g.leave()
		return false
	}
	if calls > maxCalls/2 || all > maxAllCalls/2 {
		g.enteredAt.Store(time.Now().UnixNano())
	}
	return true
}

func (g *Gate) leave() {
	g.calls.Add(-1)
	allCalls.Add(-1)
}

// Call makes a system call through a gate, and waits while the gate is full. It returns ErrHung once no
// call has entered the full gate for gateTimeout. The task may be nil.
func (t *Task) Call(g *Gate, call func() error) error {
	for pause := time.Millisecond; !g.tryEnter(); pause = min(2*pause, time.Second/4) {
		if time.Since(time.Unix(0, g.enteredAt.Load())) >= gateTimeout {
			return ErrHung
		}
		time.Sleep(pause)
		if t != nil {
			t.gateWaitAt.Store(new(time.Now()))
		}
	}
	defer g.leave()
	return call()
}

// sinceGateWait returns the time since the task last waited at a gate, or Timeout if it never has. Time
// spent waiting behind other tasks does not count as a stall.
func (t *Task) sinceGateWait() time.Duration {
	if at := t.gateWaitAt.Load(); at != nil {
		return time.Since(*at)
	}
	return Timeout
}
