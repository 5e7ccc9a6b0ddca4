package watch

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// queueLimit returns how many events the kernel keeps for one inotify instance.
func queueLimit(t *testing.T) int {
	text, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	if err != nil {
		t.Skip(err)
	}
	limit := pki.Must(strconv.Atoi(strings.TrimSpace(string(text))))
	if limit > 1<<17 {
		t.Skipf("a queue of %d events takes too long to fill", limit)
	}
	return limit
}

func TestOverflowRunsTheTaskWhoseEventWasLost(t *testing.T) {
	limit, dir := queueLimit(t), t.TempDir()
	pki.Files{"a": nil, "b": nil}.Write(dir)
	warnings, seen := make(chan error, 16), make(chan struct{}, 16)
	hub := NewHub(func(err error) { warnings <- err })
	var task *Task
	task = hub.NewTask(NewPool(1), &job{run: func() {
		if err := task.Follow([]Target{{Dir: dir, Name: "tls.crt", Gate: new(Gate)}}); err != nil {
			t.Error(err)
		}
		if _, err := os.Stat(filepath.Join(dir, "tls.crt")); err == nil {
			seen <- struct{}{}
		}
	}}, time.Hour, nil)
	task.Start()
	defer task.Close()
	Check(t.Context(), Requested, task)
	Check(t.Context(), Requested, task) // a new watch causes one more run

	// The lock stops the reader, which has by then taken at most one buffer of events.
	// The names alternate, since the kernel merges an event with an equal one before it.
	const buffered = 64 << 10 / unix.SizeofInotifyEvent
	hub.events.mu.Lock()
	for i := range limit + buffered {
		pki.Check(os.Chmod(filepath.Join(dir, []string{"a", "b"}[i%2]), 0o600))
	}
	pki.Files{"tls.crt": nil}.Write(dir)
	hub.events.mu.Unlock()

	select {
	case err := <-warnings:
		if !errors.Is(err, errOverflow) {
			t.Errorf("the warning is %q, want %q", err, errOverflow)
		}
	case <-time.After(Timeout):
		t.Error("there is no warning of the overflow")
	}
	select {
	case <-seen:
	case <-time.After(Timeout):
		t.Error("the task did not run after its file was written")
	}
}
