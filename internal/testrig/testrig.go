// Package testrig runs tests of mounts on real files and a fake clock.
package testrig

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// Poll is the tests' poll interval. File events cannot reach a fake clock.
const Poll = 10 * time.Second

// A Rig is a directory, a CA and a record of what mounts report.
type Rig struct {
	*testing.T
	Dir string
	CA  *pki.Cert // an intermediate
	Hub *watch.Hub

	mu      sync.Mutex
	changes []status.Change
}

// Each poll looks at the system's CAs, and a fake clock makes thousands of polls, so leave out the
// system's CA directory.
func init() { pki.Check(os.Setenv("SSL_CERT_DIR", os.DevNull)) }

// Run runs a test on a fake clock.
func Run(t *testing.T, test func(*Rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		test(&Rig{T: t, Dir: t.TempDir(), CA: pki.NewCA("root").Intermediate("issuer"), Hub: watch.NewHub(func(err error) { t.Error(err) })})
	})
}

// Report records a change.
func (r *Rig) Report(change status.Change) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.changes = append(r.changes, change)
}

// Pass advances the fake clock, and waits for all the work that this triggers.
func (r *Rig) Pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// Reported returns the changes since it was last called.
func (r *Rig) Reported() []status.Change {
	r.mu.Lock()
	defer r.mu.Unlock()
	changes := r.changes
	r.changes = nil
	return changes
}

// WantReported is Reported, but fails the test unless the changes have exactly these kinds, in
// order.
func (r *Rig) WantReported(want ...status.Kind) []status.Change {
	r.Helper()
	changes := r.Reported()
	if !slices.EqualFunc(changes, want, func(c status.Change, k status.Kind) bool { return c.Kind == k }) {
		var got []string
		for _, c := range changes {
			got = append(got, fmt.Sprint(c.Kind, " ", c.Warning, c.Status.Error))
		}
		r.Fatalf("reported %q, want the kinds %v", got, want)
	}
	return changes
}
