package caddytest

import (
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// storageHabits are described in cmd/caddy/unreliable.go. A habit that is listed
// twice is drawn twice as often.
var storageHabits = []string{
	"works", "fails", "hangs", "hangs", "answers-late", "locks-late", "locks-late", "outage-as-missing",
	"empty-when-missing", "stores-no-large", "loads-no-large", "lock-spins", "lock-spins", "lock-never-waits",
}

func (c *chaos) step(mayRestart bool) {
	c.stepCount++
	var steps []func()
	add := func(weight int, step func()) { steps = append(steps, slices.Repeat([]func(){step}, weight)...) }
	add(5, c.changeHabit)
	add(3, c.reloadUnchanged)
	add(4, c.reloadChanged)
	add(2, c.failReload)
	add(2, c.renewPair)
	add(2, c.breakPair)
	add(1, c.endBootstrap)
	add(4, c.revokeClient)
	add(1, c.revokeStream)
	add(2, c.toggleCA)
	add(1, c.breakTrust)
	add(4, c.churnTenants)
	add(1, c.contestName)
	add(1, c.inspect)
	if mayRestart {
		add(3, c.restart)
	}
	drawn(c, steps)()
}

func (c *chaos) changeHabit() { c.setHabit(drawn(c, storageHabits)) }

func (c *chaos) setHabit(habit string) {
	c.note("storage: %s", habit)
	c.habit = habit
	c.call(http.MethodPost, "/test/storage?habit="+habit, "")
}

// mostlyEndHang comes before a load or a stop, which hanging storage delays by
// seconds. So few of them meet a hang, and in a short run none does.
func (c *chaos) mostlyEndHang() {
	if c.habit == "hangs" && (testing.Short() || !c.oneIn(4)) {
		c.setHabit("answers-late")
	}
}

func (c *chaos) reloadUnchanged() {
	c.mostlyEndHang()
	c.note("reload the same config")
	c.Load(c.config(c.settings))
}

func (c *chaos) reloadChanged() {
	c.mostlyEndHang()
	c.settings = c.newSettings()
	c.note("reload with %s and hosts %s", c.settings.settle, c.settings.globHost)
	c.Load(c.config(c.settings))
}

func (c *chaos) failReload() {
	c.mostlyEndHang()
	settings := c.newSettings()
	config := c.config(settings)
	if c.oneIn(2) {
		c.note("fail a reload with %s as it starts", settings.settle)
		c.FailLoad(config)
		return
	}
	c.note("fail a reload with %s as it is provisioned", settings.settle)
	absent := c.Dir + "/absent"
	wantError(c.t, c.TryLoad(config+site("absent.test", mount(c.sites[0].pairDir), block("tls_mount_verify", absent))), absent)
}

func (c *chaos) restart() {
	c.mostlyEndHang()
	c.wantStorageUsedWell()
	c.outages.Add(1)
	if c.oneIn(2) {
		c.note("SIGTERM")
		c.Stop()
	} else {
		c.note("SIGKILL")
		c.Kill()
	}
	c.closeHeld()
	c.trimLog()
	// Storage may have lost anything, so only the files can say who is refused.
	for _, s := range c.sites {
		s.putTrust()
	}
	c.start()
	c.outages.Add(1)
	c.holdStreams()
}

// start returns once the sites serve valid pairs. Whether Caddy starts on a broken
// pair depends on what storage has kept, so that first try may fail.
func (c *chaos) start() {
	c.Env = slices.DeleteFunc(c.Env, func(variable string) bool { return strings.HasPrefix(variable, "STORAGE_HABIT=") })
	c.Env = append(c.Env, "STORAGE_HABIT="+c.habit)
	c.note("start")
	err := c.TryStart(c.config(c.settings))
	repaired := false
	for _, s := range c.sites {
		if s.pairBroken {
			s.renew(c.ocsp)
			repaired = true
		}
	}
	if err != nil && repaired {
		c.note("start again, with the pairs repaired")
		err = c.TryStart(c.config(c.settings))
	}
	must(c.t, err)
	c.recheck()
}

func (c *chaos) renewPair() {
	s := drawn(c, c.sites)
	c.note("renew the pair of %s", s.host)
	s.renew(c.ocsp)
}

func (c *chaos) breakPair() {
	s, reason := drawn(c, c.sites), drawn(c, []string{"empty", "malformed", "key_mismatch", "expired"})
	c.note("deliver a pair for %s that is %s", s.host, reason)
	c.recheck() // so that the site and its identity both have the last valid pair
	files := faultyFiles()[reason]
	if reason == "expired" {
		files = Issuer.Leaf(pki.Names(s.host), pki.Expired).Secret()
	}
	s.put(s.pairDir, files)
	s.pairBroken = true
}

func (c *chaos) endBootstrap() {
	c.note("deliver a pair for %s", c.settings.bootstrapHost)
	cert := leafOf(c.settings.bootstrapHost)
	cert.Secret().Publish(c.settings.bootstrapDir)
	c.awaitServed(cert)
}

func (c *chaos) revokeClient() {
	s := drawn(c, c.sites)
	ca := drawn(c, s.guests)
	c.note("revoke a client of %s", ca.Subject.CommonName)
	ca.revoke(ca.Leaf())
	s.putTrust()
}

func (c *chaos) revokeStream() {
	s := drawn(c, c.sites)
	ca := drawn(c, s.guests)
	c.note("revoke a client of %s that has a stream", ca.Subject.CommonName)
	ca.bundled = true
	s.putTrust()
	c.check()
	client := ca.Leaf()
	stream, err := c.openStream(s, client)
	must(c.t, err)
	c.doomed = append(c.doomed, stream)
	ca.revoke(client)
	s.putTrust()
}

func (c *chaos) toggleCA() {
	s := drawn(c, c.sites)
	ca := drawn(c, s.guests)
	ca.bundled = !ca.bundled
	c.note("%s is in the bundle: %t", ca.Subject.CommonName, ca.bundled)
	s.putTrust()
}

func (c *chaos) breakTrust() {
	s, name := drawn(c, c.sites), drawn(c, []string{"ca.crt", "ca.crl"})
	c.note("damage %s of %s", name, s.host)
	c.recheck() // so that the last valid files are the ones that stay in force
	s.put(s.trustDir, s.trustFiles().With(name, []byte("junk")))
}

func (c *chaos) churnTenants() {
	f := drawn(c, c.fleets)
	var delivered, removed []int
	for range 1 + c.random.IntN(len(f.tenants)/4) {
		if i := c.random.IntN(len(f.tenants)); i < lastingTenants || c.oneIn(2) {
			f.deliver(i)
			delivered = append(delivered, i)
		} else {
			f.remove(i)
			removed = append(removed, i)
		}
	}
	c.note("%s tenants: delivered %v, removed %v", f.name, delivered, removed)
}

func (c *chaos) contestName() {
	f := drawn(c, c.fleets)
	c.note("change the rivals among the %s tenants", f.name)
	for i := range rivalCount {
		switch cert := leafOf("contested.test"); c.random.IntN(4) {
		case 0:
			must(c.t, os.RemoveAll(f.rival(i)))
		case 1:
			pki.Files{"pair.pem": []byte("junk")}.Publish(f.rival(i))
		default:
			pki.Files{"pair.pem": pki.Join(cert.ChainPEM(), cert.KeyPEM())}.Publish(f.rival(i))
		}
	}
}

func (c *chaos) inspect() {
	s := drawn(c, c.sites)
	c.note("ask for status, metrics and explanations")
	c.call(http.MethodGet, "/certmount/status", "")
	c.call(http.MethodGet, "/metrics", "")
	for _, name := range []string{s.host, c.settings.bootstrapHost, "contested.test"} {
		c.call(http.MethodGet, "/certmount/explain?name="+name, "")
	}
	c.call(http.MethodPost, "/certmount/explain", string(drawn(c, s.guests).client.ChainPEM()))
}
