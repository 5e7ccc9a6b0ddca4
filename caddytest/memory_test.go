package caddytest

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A gate sees the plugin's calls to storage, such as "load/certmount/v1/chain/….pem".
type gate struct {
	mu    sync.Mutex
	calls []string
}

// gateStorage takes effect at the next start. A call fails unless passes says otherwise,
// which is told how often the call was made before.
func gateStorage(t *testing.T, c *Caddy, passes func(call string, before int) bool) *gate {
	g := new(gate)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		call := r.URL.Path[1:]
		before := g.count(call)
		g.mu.Lock()
		g.calls = append(g.calls, call)
		g.mu.Unlock()
		if !passes(call, before) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	t.Cleanup(server.Close)
	c.Globals += "\nstorage gated " + server.URL
	return g
}

func always(string, int) bool { return true }

func (g *gate) count(prefix string) int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(g.calls), func(call string) bool { return !strings.HasPrefix(call, prefix) }))
}

// everythingStored is a Caddy that has stored a chain, a holder and a revocation list.
type everythingStored struct {
	*Caddy
	config                string
	own                   volume
	good, holder, revoked *pki.Cert
}

func storeEverything(t *testing.T, c *Caddy) everythingStored {
	e := everythingStored{Caddy: c, holder: leafOf("tenant.test"), revoked: Root.Leaf()}
	e.own, e.good = issued(t)
	base, cas := t.TempDir(), published(t, trust(Root).With("ca.crl", Root.List(1, pki.Revoking(e.revoked))))
	e.holder.Secret().Publish(base + "/a")
	leafOf("tenant.test").Secret().Publish(base + "/b")
	e.config = site(pki.Name, mount(e.own.dir), clientAuth(block("verifier mount", cas))) + site("tenant.test", mount(base+"/*"))
	c.Start(e.config)
	for _, purpose := range publicPurposes {
		awaitValue(c, purpose, nil)
	}
	return e
}

var publicPurposes = []string{"chain", "holders", "crls"}

func (e everythingStored) wantAsBefore(t *testing.T) {
	t.Helper()
	e.WantServed(e.good, e.holder)
	e.wantAdmitted(t, Root.Leaf())
	e.wantTurnedAway(t, e.revoked)
}

func TestBadStoredValueIsAWarning(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		spoil func(value, another []byte) []byte
		kept  bool
	}{
		"empty":           {spoil: func(_, _ []byte) []byte { return nil }},
		"cut short":       {spoil: func(value, _ []byte) []byte { return value[:len(value)-9] }},
		"foreign":         {spoil: func(_, _ []byte) []byte { return []byte("<html>\x00\xff") }},
		"of another key":  {spoil: func(_, another []byte) []byte { return another }},
		"a later release": {func(value, _ []byte) []byte { return bytes.Replace(value, []byte(" 1 "), []byte(" 2 "), 1) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := storeEverything(t, publicCaddy(t))
			e.Stop()
			files, spoiled := stored(e.Caddy, "*"), make(pki.Files)
			for i, file := range files {
				spoiled[file] = test.spoil([]byte(read(file)), []byte(read(files[(i+1)%len(files)])))
			}
			spoiled.Write("/")
			e.Start(e.config)
			e.wantAsBefore(t)
			for _, purpose := range publicPurposes {
				e.AwaitLog(`"warn"`, "ignoring certmount/v1/"+purpose)
			}
			if test.kept {
				e.AwaitServed(e.own.rotate())
				e.Stop()
			}
			for file, value := range spoiled {
				Eventually(t, file+" is mended, or kept for its release", func() bool { return (read(file) == string(value)) == test.kept })
			}
		})
	}
}

func TestFailingStorageLeavesCaddyServing(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		passes  func(t *testing.T, call string) bool
		warning string
	}{
		"read-only": {func(_ *testing.T, call string) bool { return strings.HasPrefix(call, "load") }, "storing"},
		"down":      {func(*testing.T, string) bool { return false }, "loading"},
		"hanging":   {func(t *testing.T, _ string) bool { <-t.Context().Done(); return false }, "deadline exceeded"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			e := storeEverything(t, publicCaddy(t))
			e.Stop()
			gateStorage(t, e.Caddy, func(call string, _ int) bool { return test.passes(t, call) })
			e.Start(e.config)
			e.wantAsBefore(t)
			e.AwaitServed(e.own.rotate())
			e.AwaitLog(`"warn"`, "certmount/v1/", test.warning)
		})
	}
}

func TestStorageThatFailsAtARestartCostsNoGoodCopy(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		passes   func(call string, before int) bool
		recovers bool
	}{
		"for a moment":           {func(call string, before int) bool { return before > 0 || strings.HasPrefix(call, "store") }, true},
		"the chain for a moment": {func(call string, before int) bool { return before > 0 || !strings.Contains(call, "/chain/") }, true},
		"the pair for a moment":  {func(call string, before int) bool { return before > 0 || !strings.Contains(call, "/persist/") }, true},
		"every load":             {func(call string, _ int) bool { return strings.HasPrefix(call, "store") }, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			config := app(v.dir, "persist", "names "+pki.Name)
			c := publicCaddy(t).Start(config)
			awaitStored(c, good)
			awaitRemembered(c, good)
			c.Kill()
			v.put(fromOwnCA(pki.Name).Secret())

			healthy := c.Globals
			g := gateStorage(t, c, test.passes)
			c.Start(config).AwaitLog(`"warn"`, "storage is down")
			if test.recovers {
				c.AwaitServed(good)
			}
			if c.Stop(); g.count("store") > 0 {
				t.Errorf("%d values were stored", g.count("store"))
			}
			c.Globals = healthy
			c.Start(config).WantServed(good)
		})
	}
}

func TestOnlyPublicDataIsStoredAndOnlyOnAChange(t *testing.T) {
	t.Parallel()
	c := publicCaddy(t)
	g := gateStorage(t, c, always)
	e := storeEverything(t, c)
	e.own.put(e.good.Secret())
	c.Recheck()
	c.Load(e.config)
	c.Stop()
	c.Start(e.config).Recheck()
	upload(c, e.own.dir, fromOwnCA(pki.Name))
	awaitRemembered(c, upload(c, e.own.dir, Issuer.Leaf()))
	if c.Stop(); g.count("store") != len(publicPurposes)+1 {
		t.Errorf("want one write for each value and one for the renewal, got %q", g.calls)
	}
	for _, file := range stored(c, "*") {
		if bytes.Contains(pki.Must(os.ReadFile(file)), []byte("PRIVATE")) {
			t.Errorf("%s holds a key", file)
		}
	}
}

func TestGlobCostsOneCallToStorage(t *testing.T) {
	t.Parallel()
	base, c := t.TempDir(), New(t)
	for i := range 50 {
		tenant(base, i)
	}
	g := gateStorage(t, c, always)
	c.Start(site("", mount(base+"/*", "exclusive_names")))
	c.AwaitServed(tenant(base, 0), tenant(base, 50))
	if c.Stop(); g.count("") != 1 {
		t.Fatalf("the calls were %q", g.calls)
	}
}
