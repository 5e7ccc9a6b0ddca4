package caddytest

import (
	"fmt"
	"os"
	"slices"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A mixedFleet has tenant 0 on a healthy disk, and the others on one volume.
type mixedFleet struct {
	*Caddy
	volume          *fuseVolume
	healthy, config string
}

// startMixedFleet gives the volume a glob of its own, or links its tenants into
// the healthy tenant's glob.
func startMixedFleet(t testing.TB, others int, oneGlob bool) *mixedFleet {
	const polled = "poll_interval 500ms"
	f := &mixedFleet{volume: newFUSEVolume(t), healthy: t.TempDir()}
	tenant(f.healthy, 0)
	for i := 1; i <= others; i++ {
		if tenant(f.volume.source, i); oneGlob {
			pki.Check(os.Symlink(f.volume.dir+"/"+tenantName(i), f.healthy+"/"+tenantName(i)))
		}
	}
	f.config = site("", mount(f.healthy+"/*", eventsOnly), mount(f.volume.dir+"/*", polled))
	if oneGlob {
		f.config = site("", mount(f.healthy+"/*", polled))
	}
	f.Caddy = Start(t, f.config)
	return f
}

func (f *mixedFleet) hang() {
	f.volume.hangAfter(0)
	Eventually(f.T, "several reads hang", func() bool { return f.volume.blockedCalls() >= 4 })
}

func isUnreadable(s Status) bool { return s.Reason == "unreadable" }

func TestHungTenantsDelayNoOther(t *testing.T) {
	heavy(t)
	t.Parallel()
	for name, test := range map[string]struct {
		hung    int
		oneGlob bool
	}{
		"4 in the same glob":  {4, true},
		"70 in another glob":  {70, false},
		"70 in the same glob": {70, true},
	} {
		t.Run(name, func(t *testing.T) {
			f := startMixedFleet(t, test.hung, test.oneGlob)
			f.hang()
			f.AwaitServed(tenant(f.healthy, 0))
			if slices.ContainsFunc(f.Statuses(""), isUnreadable) {
				t.Error("the healthy tenant was served only after a hung read had timed out")
			}
			wantResponsive(t, f.Caddy, f.config, f.healthy)

			renewed := tenant(f.volume.source, 1)
			f.volume.revive()
			f.AwaitServed(renewed)
		})
	}
}

// It is not parallel, since a volume that caches nothing keeps the cores busy.
func TestHundredsOfHungTenantsTakeFewThreads(t *testing.T) {
	heavy(t)
	const hung = 400
	f := startMixedFleet(t, hung, true)
	threads := func() int { return number(`Threads:\s+(\d+)`, f.proc("status")[0]) }
	before := threads()
	f.hang()
	f.Await("", "has a hung tenant that is reported", isUnreadable)
	wantResponsive(t, f.Caddy, f.config, f.healthy)
	if now := threads(); now-before > hung/2 {
		t.Errorf("%d hung tenants took the threads from %d to %d", hung, before, now)
	}
	if lines := f.Logged("/"+tenantName(0), "unreadable"); len(lines) > 0 {
		t.Errorf("a healthy tenant was blamed: %s", lines[0])
	}
}

// The volume dies at each call in turn that a new tenant makes, and so also at
// the one that adds its watch.
func TestVolumeThatDiesAtAnyCallStopsNoOtherMount(t *testing.T) {
	t.Parallel()
	volume, healthy, links := newFUSEVolume(t), t.TempDir(), t.TempDir()
	tenant(healthy, 0)
	c := Start(t, site("", mount(healthy+"/*", eventsOnly), mount(links+"/*", eventsOnly)))
	for calls, died := 0, true; died; calls++ {
		name, cert := tenantName(calls+1), tenant(volume.source, calls+1)
		volume.hangAfter(calls)
		must(t, os.Symlink(volume.dir+"/"+name, links+"/"+name))
		Eventually(t, "the volume dies or its tenant is served", func() bool { return volume.blockedCalls() > 0 || c.Serves(cert) })
		c.AwaitServed(tenant(healthy, 0))
		died = volume.blockedCalls() > 0
		volume.revive()
		c.AwaitServed(cert)
	}
}

func BenchmarkHungTenants(b *testing.B) {
	var contenders []*contender
	for _, hung := range []int{0, 4, 70, 1000} {
		f := startMixedFleet(b, hung, true)
		if hung > 0 {
			f.hang()
		}
		healthy := &peer{Caddy: f.Caddy, dir: f.healthy, size: 1, reload: func() {}}
		contenders = append(contenders, &contender{name: fmt.Sprint("beside ", hung), sample: healthy.swap})
	}
	compare("Swap latency beside hung tenants, ms", 200, contenders...)
	for _, c := range contenders {
		fmt.Printf("  the slowest %s: %.0f ms\n", c.name, slices.Max(c.samples))
	}
}

// Only the file system can tell whether such a path is a glob or acme.sh's directory.
func TestLoadOfAWildcardPathOnAHungVolumeReturns(t *testing.T) {
	t.Parallel()
	volume, cert := newFUSEVolume(t), Issuer.Leaf()
	cert.Secret().Publish(volume.source + "/www.example.com")
	config := site("", mount(volume.dir+"/*.example.com"))
	c := Start(t, config)
	volume.hangAfter(0)
	c.Load(config)
	c.WantServed(cert)
}
