package caddytest

import (
	"os"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestReloadStoresTheValuesThatAreAbsent(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := publicCaddy(t).Start(app(v.dir, "persist"))
	awaitStored(c, cert)
	awaitRemembered(c, cert)
	for _, file := range stored(c, "*") {
		must(t, os.Remove(file))
	}
	c.Load(app(v.dir, "persist"))
	awaitStored(c, cert)
	awaitRemembered(c, cert)
}

func TestUnusableMountFailsAloneWhileStorageIsDown(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		files  pki.Files
		reason string
	}{
		"junk":            {junk, "malformed"},
		"an empty volume": {pki.Files{}, "missing"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			neighbour, other := issued(t, pki.Names("other.test"))
			config := app(v.dir) + site("other.test", mount(neighbour.dir))
			c := publicCaddy(t).Start(config)
			awaitRemembered(c, good)
			c.Kill()
			v.put(test.files)

			gateStorage(t, c, func(string, int) bool { return false })
			c.Start(config).WantServed(other)
			wantRow(t, c, v.dir, statusRow{"failed", test.reason, false})
			wantProbe(t, c, false)
			if managesAName(c) {
				t.Error("the mount's host was left to automatic HTTPS")
			}

			c.WantServed(upload(c, v.dir, Issuer.Leaf()))
			wantProbe(t, c, true)
		})
	}
}

// With no persist, usable files are served whatever the stored chain says.
func TestStartDoesNotWaitForAChainThatDecidesNothing(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		next *pki.Cert
		row  statusRow
	}{
		"a renewal":      {Issuer.Leaf(), greenRow},
		"a doubted pair": {fromOwnCA(pki.Name), exposedRow("untrusted")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			c := publicCaddy(t).Start(app(v.dir))
			awaitRemembered(c, good)
			c.Kill()
			v.put(test.next.Secret())

			started := make(chan struct{})
			gateStorage(t, c, func(string, int) bool {
				select {
				case <-started:
				case <-t.Context().Done():
				}
				return true
			})
			wantAccepted(t, c.Start(app(v.dir)), pki.Name, test.next)
			// A start that waits goes on only after it has given up on storage, with this warning.
			beforeStart := c.Log()[:strings.LastIndex(c.Log(), "serving initial configuration")]
			if strings.Contains(beforeStart, "deadline exceeded") {
				t.Error("the start waited for storage")
			}

			close(started)
			c.AwaitState(v.dir, test.row.state, test.row.reason)
			wantProbe(t, c, true)
		})
	}
}

func TestStartWaitsForAChainThatDecidesWhatIsServed(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	config := app(v.dir, "persist")
	c := publicCaddy(t).Start(config)
	awaitStored(c, good)
	awaitRemembered(c, good)
	c.Kill()
	v.put(fromOwnCA(pki.Name).Secret())

	gateStorage(t, c, func(string, int) bool {
		time.Sleep(300 * time.Millisecond) // storage is slow
		return true
	})
	c.Start(config).WantServed(good)
	wantRow(t, c, v.dir, guardedRow("untrusted"))
}
