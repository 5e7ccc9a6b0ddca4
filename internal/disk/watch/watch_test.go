package watch

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type job struct {
	run          func()
	runs, stalls atomic.Int32
}

func (j *job) Stalled() { j.stalls.Add(1) }

func (*job) Panicked(err error) { panic(err) }

func (j *job) Run(Cause) bool {
	j.runs.Add(1)
	if j.run != nil {
		j.run()
	}
	return true
}

func TestHangingJobsHoldUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hub, pool, release := NewHub(nil), NewPool(2), make(chan struct{})
		defer close(release)
		const count = 2000
		hanging, healthy := &job{run: func() { <-release }}, new(job)
		var tasks []*Task
		for _, j := range append(slices.Repeat([]*job{hanging}, count), healthy) {
			task := hub.NewTask(pool, j, time.Hour, nil)
			task.Start()
			defer task.Close()
			task.Wake()
			tasks = append(tasks, task)
		}
		time.Sleep(time.Second / 4)
		if healthy.runs.Load() != 1 {
			t.Fatal("the healthy job is still waiting")
		}
		if hanging.stalls.Load() != 0 {
			t.Fatal("a stall was reported early")
		}
		Check(t.Context(), Requested, tasks...)
		if hanging.stalls.Load() != count || healthy.stalls.Load() != 0 {
			t.Fatalf("%d hanging and %d healthy jobs stalled", hanging.stalls.Load(), healthy.stalls.Load())
		}
	})
}

func TestBurstIsMergedAndBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hub, pool, release := NewHub(nil), NewPool(4), make(chan struct{})
		shared := &job{run: func() { <-release }}
		for range 1000 {
			task := hub.NewTask(pool, shared, time.Hour, nil)
			task.Start()
			defer task.Close()
			task.Wake()
			synctest.Wait()
			task.Wake()
			task.Wake()
		}
		if n := shared.runs.Load(); n != 4 {
			t.Errorf("%d jobs run at once, want 4", n)
		}
		close(release)
		synctest.Wait()
		// The four that were running must run again, since they may have missed the change.
		if n := shared.runs.Load(); n != 1004 {
			t.Errorf("got %d runs, want 1004", n)
		}
	})
}

func TestEventGoesAheadOfABacklogThatHoldsNoGoroutines(t *testing.T) {
	for name, submit := range map[string]func(*Task){
		"polls": (*Task).Poll,
		"check": func(task *Task) { task.pool.submit(task, Requested, false, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				hub, pool, step := NewHub(nil), NewPool(1), make(chan struct{})
				defer close(step)
				backlog, last := &job{run: func() { <-step }}, new(job)
				var task *Task
				for _, j := range append(slices.Repeat([]*job{backlog}, 10_000), last) {
					task = hub.NewTask(pool, j, time.Hour, nil)
					task.Start()
					defer task.Close()
					submit(task)
				}
				synctest.Wait()
				if n := runtime.NumGoroutine(); n > 100 {
					t.Errorf("the backlog holds %d goroutines", n)
				}
				task.notify(Event{})
				step <- struct{}{}
				synctest.Wait()
				if last.runs.Load() != 1 {
					t.Error("the event did not get the first free slot")
				}
			})
		})
	}
}

func TestStallComesAtTheTimeoutAndIsFollowedByAPoll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		hanging := &job{run: func() { <-release }}
		task := NewHub(nil).NewTask(NewPool(1), hanging, time.Hour, nil)
		task.Start()
		defer task.Close()
		start := time.Now()
		Check(t.Context(), Requested, task)
		if took := time.Since(start); took != Timeout {
			t.Errorf("Check returned after %v, want %v", took, Timeout)
		}
		close(release)
		synctest.Wait()
		if n := hanging.runs.Load(); n != 2 {
			t.Errorf("got %d runs, want 2", n)
		}
	})
}

func TestCheckWaitsForARunThatBeganAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slow := &job{run: func() { time.Sleep(time.Second) }}
		task := NewHub(nil).NewTask(NewPool(1), slow, time.Hour, nil)
		task.Start()
		defer task.Close()
		task.Wake()
		synctest.Wait()
		start := time.Now()
		Check(t.Context(), Polled, task)
		if time.Since(start) != 2*time.Second {
			t.Fatalf("it returned after %v, want two runs", time.Since(start))
		}
	})
}

func TestOverflowWakesEveryFollower(t *testing.T) {
	dir, warnings, runs := t.TempDir(), make(chan error, 1), make(chan Cause, 99)
	hub := NewHub(func(err error) { warnings <- err })
	var task *Task
	task = hub.NewTask(NewPool(1), jobFunc(func(cause Cause) {
		if err := task.Follow([]Target{{Dir: dir, Gate: new(Gate), Name: "file"}}); err != nil {
			t.Error(err)
		}
		runs <- cause
	}), time.Hour, nil)
	task.Start()
	defer task.Close()
	await := func(want Cause) {
		t.Helper()
		for {
			select {
			case cause := <-runs:
				if cause&want != 0 {
					return
				}
			case <-time.After(time.Minute):
				t.Fatalf("no run had the cause %d", want)
			}
		}
	}
	task.Wake()
	await(Polled) // which follows a new watch

	hub.events.overflowed()
	if err := <-warnings; !errors.Is(err, errOverflow) {
		t.Errorf("got the warning %v", err)
	}
	await(Notified)
	if err := os.Mkdir(filepath.Join(dir, "file"), 0o700); err != nil {
		t.Fatal(err)
	}
	await(Notified)
}

type jobFunc func(Cause)

func (f jobFunc) Run(cause Cause) bool {
	f(cause)
	return true
}

func (jobFunc) Stalled() {}

func (jobFunc) Panicked(err error) { panic(err) }

// caller is a job that makes one call through a gate.
type caller struct {
	job
	err atomic.Pointer[error]
}

func startCallers(t *testing.T, hub *Hub, pool *Pool, gate *Gate, count int, call func()) (callers []*caller) {
	for range count {
		c := new(caller)
		task := hub.NewTask(pool, c, time.Hour, nil)
		task.Start()
		c.run = func() {
			c.err.Store(new(task.Call(gate, func() error {
				call()
				return nil
			})))
		}
		t.Cleanup(task.Close)
		task.Poll()
		callers = append(callers, c)
	}
	return callers
}

func TestHungFileSystemHoldsFewThreadsAndNoOtherTask(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hub, pool, release := NewHub(nil), NewPool(2), make(chan struct{})
		defer close(release)
		var calls atomic.Int32
		hung := startCallers(t, hub, pool, new(Gate), 3*maxSlow, func() {
			calls.Add(1)
			<-release
		})
		time.Sleep(time.Second)
		if n := runtime.NumGoroutine(); n > 5*maxSlow {
			t.Errorf("%d hung tasks hold %d goroutines", len(hung), n)
		}
		healthy := new(job)
		task := hub.NewTask(pool, healthy, time.Hour, nil)
		task.Start()
		defer task.Close()
		task.Wake()
		time.Sleep(slowAfter)
		if healthy.runs.Load() != 1 {
			t.Fatal("an event for a healthy task is still waiting")
		}

		time.Sleep(2 * Timeout)
		if calls.Load() != maxCalls {
			t.Fatalf("%d calls hang, want %d", calls.Load(), maxCalls)
		}
		for i, c := range hung {
			if err := c.err.Load(); (err != nil && errors.Is(*err, ErrHung)) == (c.stalls.Load() == 1) {
				t.Fatalf("task %d must either stall or get ErrHung: %v, %d stalls", i, err, c.stalls.Load())
			}
		}
	})
}

func TestWaitingBehindOthersIsNoStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const rounds = 8
		callers := startCallers(t, NewHub(nil), NewPool(2), new(Gate), rounds*maxCalls, func() { time.Sleep(Timeout / 3) })
		time.Sleep(rounds * Timeout)
		for i, c := range callers {
			if err := c.err.Load(); err == nil || *err != nil || c.stalls.Load() > 0 {
				t.Fatalf("task %d of a slow file system got %v and %d stalls", i, err, c.stalls.Load())
			}
		}
	})
}

func TestATaskRunsNothingBeforeItStarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := new(job)
		task := NewHub(nil).NewTask(NewPool(1), j, time.Second, nil)
		defer task.Close()
		task.Wake()
		time.Sleep(time.Minute + time.Second/2)
		if runs := j.runs.Load(); runs != 0 {
			t.Fatalf("it ran %d times before its start", runs)
		}
		task.Start()
		synctest.Wait()
		if runs := j.runs.Load(); runs != 1 {
			t.Fatalf("it ran %d times at its start, want once", runs)
		}
	})
}
