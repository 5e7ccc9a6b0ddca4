package watch

import (
	"errors"
	"sync/atomic"
	"time"
)

const (
	// maxCalls bounds the system calls under way on one file system. Each that
	// hangs holds a thread for good.
	maxCalls = 128
	// maxAllCalls bounds them on all together, well below Go's limit of threads.
	maxAllCalls = 4096
	// gateTimeout is less than Timeout, so that a task gives one reason and not two.
	gateTimeout = Timeout - time.Second
)

// ErrHung is the error of a call that was not made, because earlier ones hang.
var ErrHung = errors.New("its file system does not answer")

// A Gate bounds the calls to one file system. The zero value is ready for use.
type Gate struct {
	calls     atomic.Int32
	enteredAt atomic.Int64 // Unix nanoseconds, noted while it is nearly full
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

// Call makes a system call through a gate. It returns ErrHung, at once, if the
// gate has been full for long. The task may be nil.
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

// sinceGateWait is the time since the task last waited at a gate, or else Timeout.
// Waiting behind other tasks is no stall.
func (t *Task) sinceGateWait() time.Duration {
	if at := t.gateWaitAt.Load(); at != nil {
		return time.Since(*at)
	}
	return Timeout
}
