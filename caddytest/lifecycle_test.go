package caddytest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestRefusedClientsLeaveNothingInMemory(t *testing.T) {
	t.Parallel()
	// Short URIs are small on the wire and large once parsed.
	var names []string
	for i := range 4000 {
		names = append(names, fmt.Sprint("a://", i))
	}
	c, _ := guarded(t, trust(Root))
	stranger := pki.NewCA("stranger")
	wantError(t, Request(c.Addr, TLS(pki.Name, stranger.Leaf())))
	before := c.Heap()
	for range 40 {
		wantError(t, Request(c.Addr, TLS(pki.Name, stranger.Leaf(pki.Names(names...)))))
	}
	if grown := c.Heap() - before; grown > 4<<20 {
		t.Fatalf("the live heap grew by %d KiB", grown>>10)
	}
}

// passes tells when CertMagic's maintenance has run: each pass asks for the
// staple of a certificate that stock Caddy has loaded, and never gets one.
type passes struct {
	dir   string
	asked atomic.Int32
	hold  chan chan struct{}
}

func newPasses(t *testing.T) *passes {
	p := &passes{dir: t.TempDir(), hold: make(chan chan struct{}, 1)}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		select {
		case release := <-p.hold:
			<-release
		default:
		}
		p.asked.Add(1)
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	t.Cleanup(server.Close)
	Issuer.Leaf(pki.Names("stock.test"), respondsAt(server.URL)).Secret().Write(p.dir)
	return p
}

// between runs a load while maintenance waits for its answer. Caddy itself panics
// if a pass begins in the moment after a load has set the cache's options.
func (p *passes) between(c *Caddy, load func()) {
	c.T.Helper()
	release := make(chan struct{})
	defer close(release)
	p.hold <- release
	Eventually(c.T, "a pass waits for the responder", func() bool { return len(p.hold) == 0 })
	load()
	c.Statuses("")
}

func (p *passes) loadFiles() string {
	return fmt.Sprintf(`"load_files":[{"certificate":"%[1]s/tls.crt","key":"%[1]s/tls.key"}],`, p.dir)
}

func (p *passes) site() string {
	return site("stock.test", fmt.Sprintf("tls %[1]s/tls.crt %[1]s/tls.key", p.dir))
}

func (p *passes) await(c *Caddy) {
	c.T.Helper()
	target := p.asked.Load() + 5
	Eventually(c.T, "maintenance passes run", func() bool {
		if strings.Contains(c.Log(), `"msg":"panic"`) {
			c.T.Fatal("a maintenance pass panicked")
		}
		return p.asked.Load() >= target
	})
}

const quickPasses = "ocsp_interval 20ms\nrenew_interval 30ms"

func quickPassesJSON(c *Caddy, certificates string) string {
	return c.Config(`{"automation":{"ocsp_interval":"20ms"},"certificates":{` + certificates + `}}`)
}

func loadMounts(paths ...string) string {
	return `"load_mounts":[{"path":"` + strings.Join(paths, `"},{"path":"`) + `"}]`
}

// refusedConfigs has a config for each point at which a load can fail.
func refusedConfigs(c *Caddy, dir string) map[string]string {
	good := quickPassesJSON(c, loadMounts(dir))
	return map[string]string{
		"before the TLS app":        strings.Replace(good, `"apps"`, `"storage":{"module":"none"},"apps"`, 1),
		"a misspelt mount option":   quickPassesJSON(c, `"load_mounts":[{"path":"`+dir+`","setle":"1s"}]`),
		"a missing mount":           quickPassesJSON(c, loadMounts(dir, dir+"/typo")),
		"no mounts, a missing file": quickPassesJSON(c, `"load_files":[{"certificate":"/none.crt","key":"/none.key"}]`),
		"an automation policy":      strings.Replace(good, `"automation":{`, `"automation":{"policies":[{"key_type":"none"}],`, 1),
		"after the TLS app":         strings.Replace(good, "static_response", "none", 1),
		"after it, with no mounts":  strings.Replace(quickPassesJSON(c, ""), "static_response", "none", 1),
		"after the started event":   strings.Replace(good, `"persist":false`, `"persist":false,"load":{"module":"none"}`, 1),
	}
}

func TestMaintenanceAfterARefusedConfigHangsNothing(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]func(c *Caddy, p *passes, dir string) string{
		"JSON": func(c *Caddy, p *passes, dir string) string { return quickPassesJSON(c, p.loadFiles()+loadMounts(dir)) },
		"a Caddyfile with a managed certificate": func(c *Caddy, p *passes, dir string) string {
			c.Globals = quickPasses
			return app(dir) + p.site() + site("managed.test", "tls internal")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			passes, c := newPasses(t), New(t)
			v, _ := issued(t)
			c.Start(config(c, passes, v.dir))
			for name, refused := range refusedConfigs(c, v.dir) {
				passes.between(c, func() {
					if c.TryLoad(refused) == nil {
						t.Fatalf("%s: the config loaded", name)
					}
				})
				passes.await(c)
				c.AwaitServed(v.rotate())
				c.AwaitState(v.dir, "current", "")
			}
		})
	}
}

func TestSlowLoadStopsNothing(t *testing.T) {
	t.Parallel()
	passes, c, slow := newPasses(t), New(t), t.TempDir()
	v, _ := issued(t)
	c.Start(quickPassesJSON(c, passes.loadFiles()+loadMounts(v.dir)))
	Hammer(t, despiteReloads(c.Handshakes(pki.Name)))

	fresh := Issuer.Leaf(pki.Names("slow.test"))
	fresh.Secret().Write(slow)
	passes.between(c, func() {
		c.Load(quickPassesJSON(c, passes.loadFiles()+`"load_mounts":[{"path":"`+v.dir+`"},{"path":"`+slow+`","settle":"2s"}]`))
	})
	passes.await(c)
	c.AwaitServed(fresh, v.rotate())
}

func TestLockedCacheStopsNoHandshake(t *testing.T) {
	t.Parallel()
	c := New(t)
	v, old := issued(t)
	c.Start(c.Config(`{"certificates":{` + loadMounts(v.dir) + `}}`))
	load := Hammer(t, c.Handshakes(pki.Name))
	c.Call(http.MethodPost, "/test/lock", "")
	next := v.rotate()
	wantText(t, c.AwaitState(v.dir, "stale", "cache_locked").Error, "restart Caddy")
	load.Pause(5)
	c.WantServed(old)

	c.Call(http.MethodDelete, "/test/lock", "")
	c.AwaitServed(next)
	c.AwaitState(v.dir, "current", "")
}

func TestRefusedConfigIsNeverReported(t *testing.T) {
	t.Parallel()
	c := New(t)
	v, cert := issued(t)
	other, _ := issued(t, pki.Expired)
	c.Start(c.Config(`{"certificates":{` + loadMounts(v.dir) + `}}`))
	before := c.Statuses("")
	for name, config := range refusedConfigs(c, other.dir) {
		t.Run(name, func(t *testing.T) {
			wantError(t, c.TryLoad(config))
			c.WantServed(cert)
			if now := c.Statuses(""); !reflect.DeepEqual(now, before) {
				t.Errorf("the status went from %+v to %+v", before, now)
			}
			if lines := c.Logged(); len(lines) != 1 {
				t.Errorf("the log has more than the first load: %q", lines)
			}
		})
	}
}

func TestOneChangeIsReportedOnce(t *testing.T) {
	t.Parallel()
	names := pki.Names("a.test", "b.test")
	v, _ := issued(t, names)
	c := New(t)
	events := listen(t, c, nil)
	c.Start(site("a.test", mount(v.dir, "settle 10ms")) + site("b.test", mount(v.dir, "settle 20ms")))
	for range 3 {
		cert := v.rotate(names)
		c.Recheck()
		if e := events.next("rotated", v.dir); e.Serial != cert.SerialNumber.Text(16) {
			t.Fatalf("an event came twice: %+v", e)
		}
	}
	v.put(junk)
	c.Recheck()
	events.next("rejected", v.dir)
	for message, want := range map[string]int{"loaded": 1, "rotated": 3, "rejected": 1} {
		if lines := c.Logged(`"msg":"` + message); len(lines) != want {
			t.Errorf("want %d lines, got %q", want, lines)
		}
	}
}

// A renewal check holds the cache's read lock while storage hangs, and so does a
// maintenance pass that has panicked.
func TestSiteRotatesWhileTheCacheIsLocked(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir))
	c.Call(http.MethodPost, "/test/lock", "")
	c.AwaitServed(v.rotate())
	c.AwaitState(v.dir, "stale", "cache_locked")
	c.AwaitServed(v.rotate())

	c.Call(http.MethodDelete, "/test/lock", "")
	c.AwaitState(v.dir, "current", "")
	if n := c.Cached(pki.Name); n != 1 {
		t.Errorf("the cache has %d entries", n)
	}
}

// The storage module is provisioned after the admin routes and before the TLS app.
func TestLoadLeavesTheCacheUnlocked(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir))
	c.Globals = "storage faulty unlocked-cache"
	c.Load(app(v.dir))
}

func TestSubscriptionToAllEventsSeesHandshakes(t *testing.T) {
	t.Parallel()
	var seen atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		seen.CompareAndSwap(false, r.URL.Path == "/tls_get_certificate")
	}))
	t.Cleanup(server.Close)
	v, cert := issued(t)
	c := New(t)
	c.Globals = "events {\non * webhook " + server.URL + "\n}"
	c.Start(app(v.dir)).WantServed(cert)
	if !seen.Load() {
		t.Error("the handler missed the handshake")
	}
}
