package registry

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/caddyserver/certmagic"
	"go.uber.org/goleak"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A config is a scope, and the handles that its modules hold.
type config struct {
	scope   *Scope
	handles []*Handle[*mount.Source]
}

func (c *config) uses(dir string) bool {
	return c != nil && slices.ContainsFunc(c.handles, func(h *Handle[*mount.Source]) bool { return h.Source.Options().Path == dir })
}

// A walk is a random life of a process, and a model of what it must show.
type walk struct {
	*testrig.Rig
	random   *rand.Rand
	registry *Registry
	dirs     []string

	active, loading *config
	// replaced is the config before the active one. Caddy closes it, a module at
	// a time, before the next load.
	replaced *config
	opened   []*Handle[*mount.Source]

	lastGood map[string]*pki.Cert
	broken   map[string]bool
}

func (w *walk) anyDir() string { return w.dirs[w.random.IntN(len(w.dirs))] }

// wantReports checks how often each kind of change was reported for each directory.
func (w *walk) wantReports(what string, want map[string]status.Kind) {
	w.Helper()
	w.Pass(testrig.Poll)
	got := make(map[string]status.Kind)
	for _, c := range w.Reported() {
		if _, twice := got[c.Status.Path]; twice {
			w.Fatalf("%s: %s was reported twice", what, c.Status.Path)
		}
		got[c.Status.Path] = c.Kind
	}
	if !maps.Equal(got, want) {
		w.Fatalf("%s: reported %v, want %v", what, got, want)
	}
}

func (w *walk) open() {
	if w.closeReplaced(); w.loading == nil {
		w.loading = &config{scope: w.registry.NewScope(false)}
	}
	dir := w.anyDir()
	timing := mount.Timing{PollInterval: testrig.Poll, PollOnly: true, Settle: time.Duration(1+w.random.IntN(3)) * time.Millisecond}
	h, err := w.loading.scope.OpenSource(w.Context(), mount.PairOptions{Rules: policy.Rules{Role: status.RoleServer}, Path: dir, Timing: timing}, store.NewKeeper(&certmagic.FileStorage{Path: dir + "/.storage"}, nil), w.Report)
	switch {
	case err == nil && w.broken[dir] && !w.active.uses(dir) && !w.loading.uses(dir):
		w.Fatal("a new mount opened on broken files")
	case err == nil:
		w.loading.handles, w.opened = append(w.loading.handles, h), append(w.opened, h)
		w.wantReports("an open", nil)
	case !w.broken[dir] || w.active.uses(dir):
		w.Fatalf("a mount with a good pair failed to open: %v", err)
	default:
		w.fail()
	}
}

func (w *walk) fail() {
	if w.loading != nil {
		for _, h := range w.loading.handles {
			h.Close()
		}
		w.loading = nil
		w.wantReports("a failed load", nil)
	}
}

func (w *walk) commit() {
	if w.closeReplaced(); w.loading == nil {
		w.loading = &config{scope: w.registry.NewScope(false)}
	}
	w.registry.Commit(w.loading.scope)
	w.replaced, w.active, w.loading = w.active, w.loading, nil
	reports := make(map[string]int)
	for _, c := range w.Reported() {
		if dir := c.Status.Path; w.replaced.uses(dir) || !w.active.uses(dir) {
			w.Fatalf("a commit reported a change of kind %d for %s, which is not new", c.Kind, dir)
		} else if reports[fmt.Sprint(dir, c.Kind)]++; reports[fmt.Sprint(dir, c.Kind)] > 1 {
			w.Fatalf("a commit reported %s twice", dir)
		}
		reports[c.Status.Path]++
	}
	for _, dir := range w.dirs {
		if w.active.uses(dir) && !w.replaced.uses(dir) && reports[dir] == 0 {
			w.Fatalf("a commit did not report the new mount %s", dir)
		}
	}
}

func (w *walk) closeReplaced() {
	if w.replaced == nil {
		return
	}
	want := make(map[string]status.Kind)
	for _, h := range w.replaced.handles {
		if h.Close(); !w.active.uses(h.Source.Options().Path) {
			want[h.Source.Options().Path] = status.Removed
		}
	}
	w.replaced = nil
	w.wantReports("closing the replaced config", want)
}

func (w *walk) changeFiles() {
	dir, kind := w.anyDir(), status.Rotated
	if w.broken[dir] = w.random.IntN(3) == 0; w.broken[dir] {
		kind = status.Rejected
		w.CA.Leaf().Secret().With("tls.key", w.CA.Leaf().KeyPEM()).Publish(dir)
	} else {
		w.lastGood[dir] = w.CA.Leaf()
		w.lastGood[dir].Secret().Publish(dir)
	}
	want := make(map[string]status.Kind)
	if w.active.uses(dir) || w.replaced.uses(dir) {
		want[dir] = kind
	}
	w.wantReports("a change of files", want)
}

func (w *walk) checkState() {
	w.Helper()
	var got, want []string
	for _, s := range Statuses(w.registry.Sources()...) {
		got = append(got, s.Path+" "+s.Served.Serial)
	}
	for _, dir := range w.dirs {
		if w.active.uses(dir) {
			want = append(want, dir+" "+w.lastGood[dir].SerialNumber.Text(16))
		}
	}
	if !slices.Equal(got, want) {
		w.Fatalf("serving %q, want %q", got, want)
	}

	// Any handle, however old, either follows its directory or says that it cannot.
	for _, h := range w.opened {
		dir := h.Source.Options().Path
		source, err := h.Current()
		switch {
		case errors.Is(err, ErrNotFollowed) && w.active.uses(dir):
			w.Fatalf("a handle lost %s, which the active config follows", dir)
		case err == nil && !source.Single().State().Main().Pair.Leaf().Equal(w.lastGood[dir].Certificate):
			w.Fatalf("a handle is frozen on an old pair of %s", dir)
		case h.entry.closed.Load() != !w.holds(h.entry):
			w.Fatalf("a mount of %s is leaked, or closed while in use", dir)
		}
	}
}

func (w *walk) holds(e *entry) bool {
	return slices.ContainsFunc([]*config{w.active, w.loading, w.replaced}, func(c *config) bool {
		return c != nil && slices.ContainsFunc(c.handles, func(h *Handle[*mount.Source]) bool { return h.entry == e })
	})
}

func TestAnyInterleavingRunsTheRightMountsAndReportsOnce(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			testrig.Run(t, func(r *testrig.Rig) {
				w := &walk{
					Rig: r, random: rand.New(rand.NewPCG(seed, 0)), registry: New(r.Hub),
					lastGood: make(map[string]*pki.Cert), broken: make(map[string]bool),
				}
				for _, name := range []string{"a", "b", "c"} {
					dir := filepath.Join(r.Dir, name)
					w.dirs, w.lastGood[dir] = append(w.dirs, dir), r.CA.Leaf()
					w.lastGood[dir].Secret().Publish(dir)
				}
				steps := []func(){w.open, w.open, w.open, w.open, w.fail, w.commit, w.closeReplaced, w.changeFiles, w.changeFiles}
				for range 50 {
					steps[w.random.IntN(len(steps))]()
					w.checkState()
				}

				w.fail()
				w.commit()
				w.closeReplaced()
				if n := len(w.registry.entries); n > 0 {
					r.Fatalf("%d mounts are left with no config", n)
				}
			})
		})
	}
}
