package caddytest

import (
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// The names of subtests become paths, which are logged. So they must not have
// the word that the harness looks for in the log.

// provoking returns a Caddy in which the modules of cmd/caddy may panic.
func provoking(t *testing.T) *Caddy {
	c := New(t)
	c.ProvokedPanic = "provoked by a test"
	return c
}

// awaitRecoveries waits until so many panics are logged, each with its stack.
func awaitRecoveries(c *Caddy, want int) {
	c.T.Helper()
	Eventually(c.T, fmt.Sprint(want, " recoveries are logged"), func() bool {
		if c.Ended() {
			c.T.Fatal("Caddy has ended")
		}
		return len(c.Logged(recoveredMessage, c.ProvokedPanic, `"stack":"`, "cmd/caddy/")) >= want
	})
}

func TestPanicInStorageIsAFaultOfTheMount(t *testing.T) {
	t.Parallel()
	for _, action := range []string{"load", "store"} {
		t.Run(action, func(t *testing.T) {
			t.Parallel()
			v, cert := issued(t)
			c := provoking(t)
			storage := scriptStorage(t, c)
			awaitRemembered(c.Start(app(v.dir)), cert)

			storage.set(action+"/", panicsInstead)
			cert = v.rotate()
			awaitRecoveries(c, 1)
			c.Await(v.dir, "shows the panic", func(s Status) bool { return s.Reason == "internal_error" })
			c.WantServed(cert)

			storage.set(action+"/", behaves)
			cert = v.rotate()
			c.AwaitServed(cert)
			awaitRemembered(c, cert)
			c.AwaitState(v.dir, "current", "")
		})
	}
}

func TestPanicInStorageWhileCaddyStarts(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := provoking(t)
	scriptStorage(t, c).set("load/", panicsInstead)
	c.Start(app(v.dir, "persist")).WantServed(cert)
	awaitRecoveries(c, 1)
	c.AwaitServed(v.rotate())
}

func TestPanicInAStorageLock(t *testing.T) {
	t.Parallel()
	for purpose, makeConfig := range lockingConfigs {
		for _, action := range []string{"lock", "unlock"} {
			t.Run(action+" "+purpose, func(t *testing.T) {
				config, check := makeConfig(t)
				c := provoking(t)
				scriptStorage(t, c).set(action+"/", panicsInstead)
				awaitRecoveries(c.Start(config), 1)
				check(c)
			})
		}
	}
}

func TestPanicInAnEventHandlerStopsNoRotation(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := provoking(t)
	c.Globals = "events {\non certmount_rotated crashing\n}"
	c.Start(app(v.dir))
	// Each further panic shows that events are still delivered.
	for rotations := 1; rotations <= 3; rotations++ {
		cert := v.rotate()
		awaitRecoveries(c, rotations)
		c.AwaitServed(cert)
	}
}

// Go's HTTP server recovers from a panic in a handshake, and the QUIC library does not.
func TestPanicInAnotherVerifierRefusesThatPeer(t *testing.T) {
	t.Parallel()
	unlucky := pki.NewCA("unlucky")
	ours, crashing := block("verifier mount", published(t, trust(Root, unlucky))), "verifier crashing_under unlucky"
	for order, verifiers := range map[string][]string{"after ours": {ours, crashing}, "before ours": {crashing, ours}} {
		for _, version := range []string{"1", "2", "3"} {
			t.Run(order+" HTTP"+version, func(t *testing.T) {
				pair, _ := mounted(t, pki.Name)
				c := provoking(t).Start(site(pki.Name, pair, clientAuth(verifiers...)))
				if err := requestAs(t, c, version, pki.Name, pki.Name, unlucky.Leaf()); !isAlert(err) {
					t.Errorf("the peer got %v, want a refused handshake", err)
				}
				awaitRecoveries(c, 1)
				if err := requestAs(t, c, version, pki.Name, pki.Name, Root.Leaf()); err != nil {
					t.Errorf("the next peer is refused: %v", err)
				}
			})
		}
	}
}
