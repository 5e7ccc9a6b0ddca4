package reload

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/watch"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Tests run on a fake clock, which file events cannot reach; so they poll.
const poll = 10 * time.Second

var timing = Timing{PollInterval: poll, PollOnly: true, Settle: 100 * time.Millisecond}

// A rig is real files, a CA and a record of what the engine reports.
type rig struct {
	*testing.T
	dir string
	ca  *pki.Cert // an intermediate
	env Env

	mu      sync.Mutex
	changes []Change
}

func onFakeClock(t *testing.T, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, dir: t.TempDir(), ca: pki.NewCA("root").Intermediate("issuer")}
		r.env = Env{Hub: watch.NewHub(func(err error) { t.Error(err) }), Report: func(c Change) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.changes = append(r.changes, c)
		}}
		test(r)
	})
}

func (r *rig) options(edits ...func(*PairOptions)) PairOptions {
	o := PairOptions{PairIdentity: PairIdentity{Role: RoleServer, Path: r.dir}, Timing: timing, RemoveAfter: time.Minute}
	for _, edit := range edits {
		edit(&o)
	}
	return o
}

func (r *rig) start(edits ...func(*PairOptions)) *Pair {
	r.Helper()
	m := NewPair(r.env, r.options(edits...), nil)
	r.Cleanup(m.Close)
	if err := m.Start(); err != nil {
		r.Fatal(err)
	}
	return m
}

func (r *rig) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// deliver publishes files, and has the source look as an event would.
func (r *rig) deliver(s Source, files pki.Files) {
	files.Publish(r.dir)
	s.Check("")
}

// reported returns the changes since it was last called.
func (r *rig) reported() []Change {
	r.mu.Lock()
	defer r.mu.Unlock()
	changes := r.changes
	r.changes = nil
	return changes
}

func (r *rig) wantReported(want ...Kind) []Change {
	r.Helper()
	changes := r.reported()
	if !slices.EqualFunc(changes, want, func(c Change, k Kind) bool { return c.Kind == k }) {
		var got []string
		for _, c := range changes {
			got = append(got, fmt.Sprint(c.Kind, " ", c.Warning, c.Status.Error))
		}
		r.Fatalf("reported %q, want the kinds %v", got, want)
	}
	return changes
}

func (r *rig) want(m *Pair, cert *pki.Cert, state State, reason fault.Reason) Status {
	r.Helper()
	s := m.Statuses()[0]
	if served, _ := m.Served(); !served.Equal(pairOf(cert)) || s.State != state || s.Reason != reason {
		r.Fatalf("serving %+v as %s (%s), want serial %x as %s (%s)", s.Served, s.State, s.Error, cert.SerialNumber, state, reason)
	}
	return s
}

func pairOf(cert *pki.Cert) *certfile.Pair { return &certfile.Pair{TLS: cert.TLS()} }
