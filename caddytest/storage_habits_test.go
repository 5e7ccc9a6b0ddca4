package caddytest

import (
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// lockingConfigs each make a config that takes the lock of one purpose as it starts,
// and a check that its clients get what they should.
var lockingConfigs = map[string]func(t *testing.T) (config string, check func(*Caddy)){
	"crls": func(t *testing.T) (string, func(*Caddy)) {
		pair, _ := mounted(t, pki.Name)
		revoked := Root.Leaf()
		cas := published(t, trust(Root).With("ca.crl", Root.List(1, pki.Revoking(revoked))))
		return site(pki.Name, pair, clientAuth(block("verifier mount", cas))), func(c *Caddy) {
			c.wantAdmitted(t, Root.Leaf())
			c.wantTurnedAway(t, revoked)
		}
	},
	"bootstrap": func(t *testing.T) (string, func(*Caddy)) {
		return app(t.TempDir(), "bootstrap"), func(c *Caddy) { must(t, Request(c.Addr, Unverified(pki.Name))) }
	},
}

func TestReloadWhileALockIsGrantedLate(t *testing.T) {
	t.Parallel()
	for purpose, makeConfig := range lockingConfigs {
		t.Run(purpose, func(t *testing.T) {
			config, check := makeConfig(t)
			c, lock := New(t), "lock/certmount/v1/"+purpose
			storage := scriptStorage(t, c)
			storage.set(lock, answersLate)
			c.Start(config)
			storage.await(lock)

			storage.set(lock, behaves)
			c.Load(config)
			// The new config can store the value only if the late lock is given back.
			storage.await("un" + lock)
			awaitValue(c, purpose, nil)
			check(c)
		})
	}
}

func TestStopWhileALockIsGrantedLate(t *testing.T) {
	t.Parallel()
	for purpose, makeConfig := range lockingConfigs {
		t.Run(purpose, func(t *testing.T) {
			config, check := makeConfig(t)
			c, lock := New(t), "lock/certmount/v1/"+purpose
			storage := scriptStorage(t, c)
			storage.set(lock, answersLate)
			c.Start(config)
			storage.await(lock)
			check(c)

			c.Stop()
			wantText(t, c.Log(), `"msg":"shutdown complete"`, `"exit_code":0`)
		})
	}
}

// A read of a dead network volume holds a thread for good, so it must not be repeated.
func TestHangingReadIsNotRepeated(t *testing.T) {
	heavy(t)
	t.Parallel()
	v, cert := issued(t)
	cas := newVolume(t, trust(Root).With("ca.crl", Root.List(1)))
	config := site(pki.Name, mount(v.dir, "persist"), clientAuth(block("verifier mount", cas.dir)))
	c := New(t)
	storage := scriptStorage(t, c)
	awaitStored(c.Start(config), cert)
	awaitValue(c, "crls", nil)

	lists := int64(1)
	rotate := func() {
		for range 5 {
			lists++
			cas.put(trust(Root).With("ca.crl", Root.List(lists)))
			cert = v.rotate()
			c.Recheck()
			c.WantServed(cert)
		}
	}
	storage.set("load/", hangs)
	rotate()
	c.AwaitLog(`"warn"`, "loading certmount/v1/") // the first read has timed out
	for range 3 {
		rotate()
		c.Load(config)
	}
	rotate()
	c.wantAdmitted(t, Root.Leaf())

	c.Stop() // which has it try once more to store what has changed
	for call, count := range storage.counts("load/") {
		if count > 1 {
			t.Errorf("%d calls hang for %s, want one", count, call)
		}
	}
}

func TestValueThatHangsDelaysNoOther(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		// call is the prefix of the calls that hang, given the directory of the first site.
		call func(dir string) string
		// trustMounts all get a new CRL, which they store under a lock.
		trustMounts int
	}{
		"a load":               {func(dir string) string { return "load/" + chainKey(dir, "stuck.test") }, 0},
		"a store":              {func(dir string) string { return "store/" + chainKey(dir, "stuck.test") }, 0},
		"a lock":               {func(string) string { return "lock/certmount/v1/crls/" }, 1},
		"the locks of a dozen": {func(string) string { return "lock/certmount/v1/crls/" }, 12},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stuck, first := issued(t, pki.Names("stuck.test"))
			other, cert := issued(t)
			directives := []string{mount(stuck.dir)}
			var trusts []volume
			for i := range test.trustMounts {
				trusts = append(trusts, newVolume(t, trust(Root)))
				directives = append(directives, block(fmt.Sprintf("tls_mount_verify /%d/*", i), trusts[i].dir))
			}
			c := New(t)
			storage := scriptStorage(t, c)
			c.Start(site("stuck.test", directives...) + app(other.dir, "persist"))
			awaitRemembered(c, first)
			awaitRemembered(c, cert)

			storage.set(test.call(stuck.dir), hangs)
			stuck.rotate(pki.Names("stuck.test"))
			for _, cas := range trusts {
				cas.put(trust(Root).With("ca.crl", Root.List(1)))
			}
			c.Recheck()
			storage.await(test.call(stuck.dir))

			cert = other.rotate()
			awaitStored(c, cert)
			awaitRemembered(c, cert)
			if lines := c.Logged(`"warn"`, "certmount/v1/"); len(lines) > 0 {
				t.Errorf("the other value was stored only after the hanging call had timed out: %s", lines[0])
			}
		})
	}
}

// The storage module for DynamoDB answers a missing key in this way.
func TestEmptyBytesBesideNotFoundAreNoValue(t *testing.T) {
	t.Parallel()
	c := New(t)
	scriptStorage(t, c).set("load/", findsNothing)
	everything := storeEverything(t, c)
	kept, cert := issued(t, pki.Names("kept.test"))
	c.Load(everything.config + site("kept.test", mount(kept.dir, "persist")) + site("new.test", mount(t.TempDir(), "bootstrap")))
	awaitStored(c, cert)
	awaitValue(c, "bootstrap", nil)

	everything.wantAsBefore(t)
	for _, line := range c.Logged("certmount/v1/") {
		t.Errorf("a missing key is reported: %s", line)
	}
}
