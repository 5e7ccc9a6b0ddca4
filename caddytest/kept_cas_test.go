package caddytest

import (
	"encoding/json"
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const keptWarning = "stays trusted until"

func acceptTrust(t *testing.T, c *Caddy, path string) {
	t.Helper()
	wantExit(t, c, true, "accept", "--role", "trust", "--path", path)
}

// keptUntil returns what status says of a CA, which is the zero time unless the CA is kept.
func keptUntil(c *Caddy, path string, ca *pki.Cert) time.Time {
	var answer struct {
		Mounts []struct {
			Served struct {
				CAs []struct {
					Serial    string
					KeptUntil time.Time `json:"kept_until"`
				}
			}
		}
	}
	pki.Check(json.Unmarshal([]byte(c.get("/certmount/status?path="+url.QueryEscape(path))), &answer))
	for _, served := range answer.Mounts[0].Served.CAs {
		if served.Serial == serialOf(ca) {
			return served.KeptUntil
		}
	}
	return time.Time{}
}

// keeping starts a verifier, and replaces the CA that it returns by Root.
func keeping(t *testing.T, period string) (d *door, old *pki.Cert, config string) {
	old = pki.NewCA("old")
	d = newDoor(t, "verifier", trust(old))
	config = d.config("keep_removed_cas "+period, eventsOnly)
	d.Start(config)
	d.deliver(trust(Root))
	return d, old, config
}

func TestRemovedCAIsKeptUntilAccept(t *testing.T) {
	t.Parallel()
	old := pki.NewCA("old")
	atEachDoorInEachSyntax(t, trust(old), func(t *testing.T, d *door) {
		d.Start(d.config("keep_removed_cas 1h"))
		earliest := time.Now().Add(time.Hour - time.Second)
		row := d.deliver(trust(Root))
		d.want(t, "a peer of the kept CA", backendCert(old), admitted)
		d.want(t, "a peer of the new CA", backendCert(Root), admitted)

		wantState(t, row, "current", "")
		wantText(t, fmt.Sprint(row.Warnings), "CN=old", keptWarning)
		d.AwaitLog("CN=old", keptWarning)
		if until := keptUntil(d.Caddy, d.cas.dir, old); until.Before(earliest) || time.Until(until) > time.Hour {
			t.Errorf("the CA is kept until %v, want an hour from its removal", until)
		}
		if until := keptUntil(d.Caddy, d.cas.dir, Root); !until.IsZero() {
			t.Errorf("the bundled CA is shown as kept until %v", until)
		}

		acceptTrust(t, d.Caddy, d.cas.dir)
		d.want(t, "after accept, a peer of the old CA", backendCert(old), "untrusted")
		wantNoWarnings(t, trustRow(d.Caddy, d.cas.dir))
	})
}

func TestRemovedCAIsNotKeptByDefault(t *testing.T) {
	t.Parallel()
	d, old, _ := keeping(t, "1h")
	d.want(t, "a client of the kept CA", old.Leaf(), admitted)
	d.Load(d.config(eventsOnly))
	d.want(t, "without the option, a client of the old CA", old.Leaf(), "untrusted")
	d.deliver(trust(old))
	d.want(t, "a client of a CA that is removed then", Root.Leaf(), "untrusted")
}

func TestKeptCAGoesWhenItsTimeIsUp(t *testing.T) {
	t.Parallel()
	removedAfter := time.Now()
	d, old, _ := keeping(t, "2s")
	d.Await(d.cas.dir, "has one CA", func(s Status) bool { return len(s.Served.CAs) == 1 })
	if took := time.Since(removedAfter); took < 2*time.Second {
		t.Errorf("the CA went within %v", took)
	}
	d.want(t, "a client of the old CA", old.Leaf(), "untrusted")
	wantNoWarnings(t, trustRow(d.Caddy, d.cas.dir))
}

func TestKeptCAsTimeIsNeitherCutShortNorExtended(t *testing.T) {
	t.Parallel()
	for name, event := range map[string]func(d *door, config string){
		"a reload":                    func(d *door, config string) { d.Load(config) },
		"a reload with other timing":  func(d *door, _ string) { d.Load(d.config("keep_removed_cas 1h", "settle 10ms")) },
		"a reload that adds a denial": func(d *door, _ string) { d.Load(d.config("keep_removed_cas 1h", "deny cn:bob")) },
		"another rotation":            func(d *door, _ string) { d.deliver(trust(pki.NewCA("third"))) },
		"a damaged bundle":            func(d *door, _ string) { d.deliver(pki.Files{"ca.crt": []byte("junk")}) },
		"a restart": func(d *door, config string) {
			d.Kill()
			d.Start(config)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, old, config := keeping(t, "1h")
			awaitValue(d.Caddy, "kept", pki.Bundle(old))
			want := keptUntil(d.Caddy, d.cas.dir, old)
			Eventually(t, "a later removal would show", func() bool { return time.Until(want) < time.Hour-time.Second })
			event(d, config)
			d.want(t, "a client of the kept CA", old.Leaf(), admitted)
			if got := keptUntil(d.Caddy, d.cas.dir, old); !got.Equal(want) {
				t.Errorf("the CA is kept until %v, want %v", got, want)
			}
		})
	}
}

func TestRestartBringsNoEndedCABack(t *testing.T) {
	t.Parallel()
	t.Run("ended by accept", func(t *testing.T) {
		t.Parallel()
		d, old, config := keeping(t, "1h")
		awaitValue(d.Caddy, "kept", pki.Bundle(old))
		acceptTrust(t, d.Caddy, d.cas.dir)
		d.Kill()
		d.Start(config)
		d.want(t, "a client of the old CA", old.Leaf(), "untrusted")
	})
	t.Run("ended while Caddy was down", func(t *testing.T) {
		t.Parallel()
		d, old, _ := keeping(t, "1h")
		awaitValue(d.Caddy, "kept", pki.Bundle(old))
		removed := keptUntil(d.Caddy, d.cas.dir, old).Add(-time.Hour)
		d.Kill()
		Eventually(t, "a second has passed since the removal", func() bool { return time.Since(removed) > 2*time.Second })
		d.Start(d.config("keep_removed_cas 1s"))
		d.want(t, "a client of the old CA", old.Leaf(), "untrusted")
	})
}

func TestCAThatComesBackIsNoLongerKept(t *testing.T) {
	t.Parallel()
	d, old, _ := keeping(t, "1h")
	row := d.deliver(trust(Root, old))
	if strings.Contains(fmt.Sprint(row.Warnings), keptWarning) {
		t.Errorf("the mount warns: %q", row.Warnings)
	}
	if until := keptUntil(d.Caddy, d.cas.dir, old); !until.IsZero() {
		t.Errorf("the CA is shown as kept until %v", until)
	}
}

func TestClientThatPicksByNameFindsAKeptCA(t *testing.T) {
	t.Parallel()
	d, old, _ := keeping(t, "1h")
	must(t, Request(d.Addr, holding(pki.NewCA("unrelated").Leaf(), old.Leaf())))
}

func TestKeptCAsCRLsStillApply(t *testing.T) {
	t.Parallel()
	old := pki.NewCA("old")
	revoked, revokedLater := old.Leaf(), old.Leaf()
	d := newDoor(t, "verifier", trust(old).With("ca.crl", old.CRL(1, revoked)))
	config := d.config("keep_removed_cas 1h")
	d.Start(config)

	d.deliver(trust(Root).With("ca.crl", Root.CRL(1)))
	d.want(t, "a client that a replaced CRL revoked", revoked, "revoked")
	d.want(t, "another client of the kept CA", revokedLater, admitted)

	awaitValue(d.Caddy, "kept", pki.Bundle(old))
	d.Stop()
	d.Start(config)
	d.want(t, "after a restart, the revoked client", revoked, "revoked")

	d.deliver(trust(Root).With("ca.crl", pki.Join(Root.CRL(1), old.CRL(2, revoked, revokedLater))))
	d.want(t, "a client that is revoked while its CA is kept", revokedLater, "revoked")
}

func TestFileThatLeavesAGlobTakesItsKeptCAs(t *testing.T) {
	t.Parallel()
	old, next := pki.NewCA("old"), pki.NewCA("next")
	staying := pki.Files{"staying.pem": pki.Bundle(Root)}
	d := newDoor(t, "verifier", staying.With("leaving.pem", pki.Bundle(old)))
	d.Start(d.config("keep_removed_cas 1h", "bundle *.pem"))
	d.deliver(staying.With("leaving.pem", pki.Bundle(next)))
	d.want(t, "a client of the kept CA", old.Leaf(), admitted)

	d.deliver(staying)
	d.want(t, "a client of the file's CA", next.Leaf(), "untrusted")
	d.want(t, "a client of the file's kept CA", old.Leaf(), "untrusted")

	d.deliver(staying.With("leaving.pem", pki.Bundle(next)))
	d.want(t, "when the file is back, a client of the CA that it had kept", old.Leaf(), "untrusted")
}
