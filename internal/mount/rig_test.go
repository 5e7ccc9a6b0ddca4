package mount

import (
	"context"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var timing = Timing{PollInterval: testrig.Poll, PollOnly: true, Settle: 100 * time.Millisecond}

type rig struct {
	*testrig.Rig
	env Env
}

func onFakeClock(t *testing.T, test func(*rig)) {
	t.Helper()
	testrig.Run(t, func(r *testrig.Rig) { test(&rig{r, Env{Hub: r.Hub, Report: r.Report}}) })
}

func (r *rig) options(edits ...func(*PairOptions)) PairOptions {
	o := PairOptions{Rules: policy.Rules{Role: status.RoleServer}, Path: r.Dir, Timing: timing}
	for _, edit := range edits {
		edit(&o)
	}
	return o
}

// read returns a source that has read its files, and has not started.
func (r *rig) read(old *Source, edits ...func(*PairOptions)) *Source {
	s := NewSource(r.env, new(r.options(edits...)), old)
	r.Cleanup(s.Close)
	pki.Check(s.Read())
	return s
}

// start starts a single mount, which must have something to serve.
func (r *rig) start(edits ...func(*PairOptions)) *Source {
	r.Helper()
	s := r.read(nil, edits...)
	if err := s.Single().Unusable(); err != nil {
		r.Fatal(err)
	}
	s.Start(nil)
	return s
}

// wakeUp has a single mount read its files as an event would, and does not wait for that.
func wakeUp(s *Source) { s.Single().reader.task.Wake() }

// served returns the pair that stands for a single mount, or nil.
func served(s *Source) *certfile.Pair {
	if main := s.Single().State().Main(); main != nil {
		return main.Pair
	}
	return nil
}

type checker interface {
	Check(context.Context, string, watch.Cause)
}

func (r *rig) check(m checker) { m.Check(r.Context(), "", watch.Requested) }

// deliver publishes files, and has the mount read them as an event would.
func (r *rig) deliver(m checker, files pki.Files) {
	files.Publish(r.Dir)
	r.check(m)
}

func (r *rig) want(m *Source, cert *pki.Cert, state status.State, reason fault.Reason) status.Status {
	r.Helper()
	s := m.Statuses()[0]
	if !served(m).Equal(pairOf(cert)) || s.State != state || s.Reason != reason {
		r.Fatalf("serving %+v as %s (%s), want serial %x as %s (%s)", s.Served, s.State, s.Error, cert.SerialNumber, state, reason)
	}
	return s
}

func pairOf(cert *pki.Cert) *certfile.Pair { return &certfile.Pair{TLS: cert.TLS()} }
