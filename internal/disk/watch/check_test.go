package watch

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestCheckDoesNotWaitForATaskThatCannotAnswer(t *testing.T) {
	for name, test := range map[string]struct {
		disable  func(*Task)
		wantRuns int32
	}{
		"closed": {disable: (*Task).Close},
		"stalled": {wantRuns: 1, disable: func(task *Task) {
			task.Wake()
			time.Sleep(Timeout + time.Second)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				release := make(chan struct{})
				defer close(release)
				hanging := &job{run: func() { <-release }}
				task := NewHub(nil).NewTask(NewPool(1), hanging, time.Hour, nil)
				task.Start()
				defer task.Close()
				test.disable(task)

				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				began := time.Now()
				Check(ctx, Requested, task)
				if waited := time.Since(began); waited > 0 {
					t.Errorf("Check waited %v", waited)
				}
				synctest.Wait()
				if runs := hanging.runs.Load(); runs != test.wantRuns {
					t.Errorf("the job ran %d times, want %d", runs, test.wantRuns)
				}
			})
		})
	}
}
