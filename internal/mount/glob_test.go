package mount

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

func (r *rig) glob(edits ...func(*PairOptions)) *Source {
	o := PairOptions{
		Rules: policy.Rules{Role: status.RoleServer}, Path: r.Dir + "/*", Glob: true, RemoveAfter: time.Minute,
		Timing: Timing{PollInterval: testrig.Poll, PollOnly: true, Settle: 100 * time.Millisecond},
	}
	for _, edit := range edits {
		edit(&o)
	}
	g := NewSource(r.env, &o, nil)
	r.Cleanup(g.Close)
	return g
}

// A fleet is a glob of the rig's directory, and what it has published. It has no table
// of names, so no host keeps a departed tenant. Package site tests that.
type fleet struct {
	*rig
	*Source
	servedMu sync.Mutex
	served   map[string]bool
}

func (r *rig) fleet(edits ...func(*PairOptions)) *fleet {
	f := &fleet{rig: r, Source: r.glob(edits...), served: make(map[string]bool)}
	pki.Check(f.Read())
	f.Start(nil)
	f.Subscribe(func(_, next *State) {
		f.servedMu.Lock()
		defer f.servedMu.Unlock()
		name := next.Mount.Path()[len(r.Dir)+1:]
		f.served[name] = true
		if next.Newest == nil {
			delete(f.served, name)
		}
	})
	return f
}

func (r *rig) tenant(dir string) {
	cert := r.CA.Leaf(pki.Names(filepath.Base(dir) + ".test"))
	cert.Secret().Publish(filepath.Join(r.Dir, dir))
}

func (f *fleet) wantServed(want ...string) {
	f.Helper()
	f.servedMu.Lock()
	defer f.servedMu.Unlock()
	if got := slices.Sorted(maps.Keys(f.served)); !slices.Equal(got, want) {
		f.Fatalf("serving %q, want %q", got, want)
	}
}

func (f *fleet) statusOf(dir string) status.Status {
	statuses := f.Statuses()
	return statuses[slices.IndexFunc(statuses, func(s status.Status) bool { return s.Path == filepath.Join(f.Dir, dir) })]
}

func TestGlobFollowsItsDirectories(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		f := r.fleet()
		r.WantReported(status.Warned, status.Following)
		r.tenant("a")
		r.tenant("b")
		r.tenant("..data")
		pki.Files{"broken/tls.crt": []byte("junk"), "README": nil}.Write(r.Dir)
		r.Pass(testrig.Poll + time.Second)
		f.wantServed("a", "b")
		if s := f.statusOf("broken"); s.State != status.Failed || s.Serving {
			r.Fatalf("got %+v", s)
		}
		r.Reported()

		// A directory that comes back in time was never gone.
		pki.Check(os.Rename(r.Dir+"/a", r.Dir+"/.away"))
		r.Pass(time.Minute - time.Second)
		pki.Check(os.Rename(r.Dir+"/.away", r.Dir+"/a"))
		r.Pass(time.Hour)
		r.WantReported(status.Rejected, status.Recovered)

		pki.Check(os.RemoveAll(r.Dir + "/a"))
		r.Pass(time.Minute - time.Second)
		f.wantServed("a", "b")
		r.Pass(3 * testrig.Poll)
		f.wantServed("b")
		r.WantReported(status.Rejected, status.Removed)
	})
}

func TestFailedListingRemovesNothing(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.tenant("a")
		f := r.fleet()
		pki.Check(os.RemoveAll(r.Dir))
		r.Pass(time.Hour)
		f.wantServed("a")
		r.tenant("b")
		r.Pass(time.Minute + 3*testrig.Poll)
		f.wantServed("b")
	})
}

func TestGlobWithDirectoriesBelowTheWildcard(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.tenant("x/certs/a")
		f := r.fleet(func(o *PairOptions) { o.Path = r.Dir + "/*/certs/*" })
		r.tenant("x/certs/b")
		r.tenant("y/other/c")
		r.Pass(testrig.Poll + time.Second)
		f.wantServed("x/certs/a", "x/certs/b")
	})
}

func TestGlobRefusesMoreThanItsLimit(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		for _, dir := range []string{"a", "b", "c"} {
			r.tenant(dir)
		}
		g := r.glob()
		g.glob.limit = 2
		if err := g.Read(); err == nil || !strings.Contains(err.Error(), "more than 2 directories") {
			r.Fatalf("got %v", err)
		}
	})
}

func TestProbeDoesNoWorkForHealthyTenants(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		pki.Files{"broken/tls.crt": []byte("junk")}.Write(r.Dir)
		r.tenant("a")
		f := r.fleet()
		allocations := func() float64 { return testing.AllocsPerRun(5, func() { f.Probe() }) }
		before := allocations()
		for i := range 100 {
			r.tenant(fmt.Sprint("t", i))
		}
		r.Pass(testrig.Poll + time.Second)
		if after := allocations(); after > before+10 {
			r.Errorf("100 more tenants took the allocations from %v to %v", before, after)
		}
		if rows := f.Probe(); len(rows) != 2 || rows[0].State != status.Failed || !rows[1].IsGlob() {
			r.Errorf("got %+v, want the broken tenant and the glob", rows)
		}

		pki.Check(os.RemoveAll(r.Dir + "/broken"))
		r.Pass(2 * time.Minute)
		if rows := f.Probe(); len(rows) != 1 {
			r.Errorf("a tenant that was dropped is still probed: %+v", rows)
		}
	})
}
