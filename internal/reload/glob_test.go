package reload

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A fleet is a glob of the rig's directory, and what it has published.
type fleet struct {
	*rig
	*Glob
	servedMu sync.Mutex
	served   map[string]*certfile.Pair
}

func (r *rig) fleet(old *Glob, edits ...func(*PairOptions)) *fleet {
	edits = slices.Insert(edits, 0, func(o *PairOptions) { o.Path = r.dir + "/*" })
	f := &fleet{rig: r, Glob: pki.Must(NewGlob(r.env, r.options(edits...), old)), served: make(map[string]*certfile.Pair)}
	r.Cleanup(f.Close)
	pki.Check(f.Start())
	f.Subscribe(func(path string, pair *certfile.Pair) {
		f.servedMu.Lock()
		defer f.servedMu.Unlock()
		if f.served[path[len(r.dir)+1:]] = pair; pair == nil {
			delete(f.served, path[len(r.dir)+1:])
		}
	})
	return f
}

func (r *rig) tenant(dir string, options ...pki.Option) {
	cert := r.ca.Leaf(slices.Insert(options, 0, pki.Names(filepath.Base(dir)+".test"))...)
	cert.Secret().Publish(filepath.Join(r.dir, dir))
}

func (f *fleet) wantServed(want ...string) {
	f.Helper()
	f.servedMu.Lock()
	defer f.servedMu.Unlock()
	if got := slices.Sorted(maps.Keys(f.served)); !slices.Equal(got, want) {
		f.Fatalf("serving %q, want %q", got, want)
	}
}

func (f *fleet) status(dir string) Status {
	statuses := f.Statuses()
	return statuses[slices.IndexFunc(statuses, func(s Status) bool { return s.Path == filepath.Join(f.dir, dir) })]
}

func TestGlobFollowsItsDirectories(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		f := r.fleet(nil)
		r.wantReported(Warned)
		r.tenant("a")
		r.tenant("b")
		r.tenant("..data")
		pki.Files{"broken/tls.crt": []byte("junk"), "README": nil}.Write(r.dir)
		r.pass(poll + time.Second)
		f.wantServed("a", "b")
		if s := f.status("broken"); s.State != Failed || !s.Ready(time.Now()) {
			r.Fatalf("got %+v", s)
		}
		r.reported()

		// A directory that comes back in time was never gone.
		pki.Check(os.Rename(r.dir+"/a", r.dir+"/.away"))
		r.pass(time.Minute - time.Second)
		pki.Check(os.Rename(r.dir+"/.away", r.dir+"/a"))
		r.pass(time.Hour)
		r.wantReported(Rejected, Recovered)

		pki.Check(os.RemoveAll(r.dir + "/a"))
		r.pass(time.Minute - time.Second)
		f.wantServed("a", "b")
		r.pass(3 * poll)
		f.wantServed("b")
		r.wantReported(Rejected, Removed)
	})
}

func TestFailedListingRemovesNothing(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.tenant("a")
		f := r.fleet(nil)
		pki.Check(os.RemoveAll(r.dir))
		r.pass(time.Hour)
		f.wantServed("a")
		r.tenant("b")
		r.pass(time.Minute + 3*poll)
		f.wantServed("b")
	})
}

func TestGlobWithDirectoriesBelowTheWildcard(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.tenant("x/certs/a")
		f := r.fleet(nil, func(o *PairOptions) { o.Path = r.dir + "/*/certs/*" })
		r.tenant("x/certs/b")
		r.tenant("y/other/c")
		r.pass(poll + time.Second)
		f.wantServed("x/certs/a", "x/certs/b")
	})
}

func TestGlobRefusesMoreThanItsLimit(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		for _, dir := range []string{"a", "b", "c"} {
			r.tenant(dir)
		}
		g := pki.Must(NewGlob(r.env, r.options(func(o *PairOptions) { o.Path = r.dir + "/*" }), nil))
		defer g.Close()
		g.limit = 2
		if err := g.Start(); err == nil || !strings.Contains(err.Error(), "more than 2 directories") {
			r.Fatalf("got %v", err)
		}
	})
}

func TestExclusiveNames(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		exclusive := func(o *PairOptions) { o.ExclusiveNames = true }
		conflicts := func(f *fleet, dir string, want bool) {
			r.Helper()
			f.Check("")
			if s := f.status(dir); (s.Reason == fault.NameConflict) != want {
				r.Fatalf("%s is %s: %s", dir, s.State, s.Error)
			}
		}
		r.tenant("b", pki.Names("shop.test"), pki.Valid(-time.Hour, time.Hour))
		r.tenant("c", pki.Names("shop.test"))
		r.tenant("w", pki.Names("*.wild.test"))
		f := r.fleet(nil, exclusive)
		f.wantServed("b", "w")

		r.tenant("a", pki.Names("SHOP.test", "a.test"))
		conflicts(f, "a", true)
		r.tenant("a", pki.Names("x.wild.test"))
		conflicts(f, "a", true)
		r.tenant("b", pki.Names("shop.test"), pki.Valid(-time.Hour, time.Hour))
		conflicts(f, "b", false)

		// Path order decides only at start-up: a reload hands no name over.
		r.tenant("a", pki.Names("shop.test"))
		next := r.fleet(f.Glob, exclusive, func(o *PairOptions) { o.RemoveAfter = time.Hour })
		f.Close()
		next.wantServed("b", "w")

		r.tenant("a")
		r.pass(time.Hour + poll)
		conflicts(next, "c", false)
	})
}

func TestTwinsAreWarnedOf(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.tenant("a", pki.Names("shop.test"))
		r.tenant("b", pki.Names("shop.test"))
		f := r.fleet(nil)
		f.wantServed("a", "b")
		if warning := r.wantReported(Warned)[0].Warning; !strings.Contains(warning, "/a also offers shop.test") {
			r.Fatal(warning)
		}
	})
}
