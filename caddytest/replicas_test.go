package caddytest

import (
	"syscall"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// listed is a site whose clients are checked against the list in a named file.
func listed(t *testing.T, cas string) string {
	v, _ := issued(t)
	return site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas, "crl clients.crl")))
}

func TestRevokedClientStaysOutAfterARestart(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	list := Root.List(2, pki.Revoking(revoked))
	for name, files := range map[string]pki.Files{
		"the list went back": trust(Root).With("clients.crl", Root.List(1)),
		"the list vanished":  trust(Root),
		"the list is junk":   trust(Root).With("clients.crl", []byte("junk")),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cas := newVolume(t, trust(Root).With("clients.crl", list))
			config := listed(t, cas.dir)
			c := Start(t, config)
			awaitValue(c, "crls", list)
			cas.put(files)
			before := c.trustStatus(t)
			for _, end := range []func(){c.Kill, c.Stop} {
				end()
				c.Start(config).wantTurnedAway(t, revoked)
				c.wantAdmitted(t, Root.Leaf())
				c.wantTrust(t, "stale", before.Reason, 1)
			}
		})
	}
}

func TestOlderListOverwritesNoLaterOne(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	lists := func(list []byte) pki.Files { return trust(Root).With("clients.crl", list) }
	first, later := Root.List(1), Root.List(3, pki.Revoking(revoked))
	cas := newVolume(t, lists(first))
	config, ahead, behind := listed(t, cas.dir), New(t), New(t)
	behind.Data = ahead.Data

	// The replicas have one volume. One is stopped while the later list passes through it.
	awaitValue(behind.Start(config), "crls", first)
	ahead.Start(config)
	must(t, behind.process.Signal(syscall.SIGSTOP))
	cas.put(lists(later))
	awaitValue(ahead, "crls", later)
	ahead.Kill()
	cas.put(lists(Root.List(2)))
	must(t, behind.process.Signal(syscall.SIGCONT))
	behind.Recheck()
	behind.Stop()

	ahead.Start(config).wantTurnedAway(t, revoked)
	ahead.wantAdmitted(t, Root.Leaf())
}

func TestReplicaStartsOnWhatAnotherStored(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	base, holder := t.TempDir(), leafOf("tenant.test")
	holder.Secret().Publish(base + "/z")
	config := app(v.dir, "persist") + site("tenant.test", mount(base+"/*", "exclusive_names"))
	first, second := publicCaddy(t), publicCaddy(t)
	second.Data = first.Data
	awaitStored(first.Start(config), good)
	awaitRemembered(first, good)
	upload(first, v.dir, fromOwnCA(pki.Name))
	upload(first, base+"/a", leafOf("tenant.test"))
	awaitValue(first, "holders", []byte(base+"/z"))

	second.Start(config).WantServed(good, holder)
	wantState(t, decided(second, v.dir), "stale", "untrusted")
	next := v.rotate()
	first.AwaitServed(next)
	second.AwaitServed(next)
	awaitStored(first, next)
	first.Stop()
	second.Stop()
	v.put(junk)
	second.Start(config).WantServed(next, holder)
}

func TestStagingAndProductionOnOneStorageStayApart(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	production, staging := publicCaddy(t), publicCaddy(t)
	staging.Data = production.Data
	awaitStored(production.Start(app(v.dir, "persist")), good)
	private := fromOwnCA("staging.test")
	v.put(private.Secret())
	wantAccepted(t, staging.Start(site("staging.test", mount(v.dir, "persist"))), "staging.test", private)
	wantState(t, decided(staging, v.dir), "current", "")
	awaitStored(staging, private)
	production.Stop()
	production.Start(app(v.dir, "persist")).WantServed(good)
}
