package caddytest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// wantAlive also ends the test if the traffic has failed it.
func (c *chaos) wantAlive() {
	c.t.Helper()
	if c.Ended() {
		c.t.Fatal("Caddy has ended")
	}
	if c.t.Failed() {
		c.t.FailNow()
	}
}

// await is Eventually that does not wait for a process that has ended.
func (c *chaos) await(what string, condition func() bool) {
	c.t.Helper()
	Eventually(c.t, what, func() bool {
		c.wantAlive()
		return condition()
	})
}

func (c *chaos) awaitServed(cert *pki.Cert) {
	c.t.Helper()
	c.await(fmt.Sprintf("serial %x is served for %s", cert.SerialNumber, cert.DNSNames[0]), func() bool { return c.Serves(cert) })
}

// call makes a request to the admin API that must succeed.
func (c *chaos) call(method, route, body string) string {
	c.t.Helper()
	code, answer := c.Call(method, route, body)
	if code != http.StatusOK {
		c.t.Fatalf("%s %s: %d %s", method, route, code, answer)
	}
	return answer
}

// recheck returns when Caddy has read all files. Unlike Recheck, it copes with a crash.
func (c *chaos) recheck() {
	c.t.Helper()
	c.call(http.MethodPost, "/certmount/reload", "")
}

// check has Caddy read all files, and compares what clients get with what was delivered.
func (c *chaos) check() {
	c.note("check")
	c.recheck()
	for _, s := range c.sites {
		c.WantServed(s.pair)
		c.checkAdmissions(s)
	}
	for _, stream := range c.doomed {
		if !stream.ends() {
			c.t.Fatal("the stream of a revoked client goes on")
		}
		_ = stream.Close() // it has ended
	}
	c.doomed = nil
	for _, f := range c.fleets {
		c.checkTenants(f)
	}
	if _, err := Handshake(c.Addr, Unverified(c.settings.bootstrapHost)); err != nil {
		c.t.Fatalf("%s gets no certificate: %v", c.settings.bootstrapHost, err)
	}
	c.wantStorageUsedWell()
}

func (c *chaos) checkAdmissions(s *chaosSite) {
	unwanted := s.unwanted()
	s.barred.Store(&unwanted)
	for _, client := range unwanted {
		if c.admits(s, client) {
			c.t.Fatalf("%s admitted %s", s.host, describeClient(client))
		}
	}
	for _, ca := range s.guests {
		if !ca.bundled {
			continue
		}
		if err := Request(c.Addr, TLS(s.host, ca.client)); err != nil {
			c.t.Fatalf("%s refused %s: %v", s.host, describeClient(ca.client), err)
		}
	}
}

func (c *chaos) checkTenants(f *chaosFleet) {
	for _, i := range f.unchecked {
		if cert := f.tenants[i]; cert != nil {
			c.awaitServed(cert)
		} else {
			c.await(f.host(i)+" is dropped", func() bool { return refused(c.Caddy, f.host(i)) })
		}
	}
	f.unchecked = nil
}

// wantStorageUsedWell fails if hanging calls have piled up or a Lock spins. It returns
// the number of locks that are held.
func (c *chaos) wantStorageUsedWell() (locks int) {
	var report struct {
		Locks   int
		Misuses []string
	}
	must(c.t, json.Unmarshal([]byte(c.call(http.MethodGet, "/test/storage", "")), &report))
	if len(report.Misuses) > 0 {
		c.t.Fatalf("storage reports:\n%s", strings.Join(report.Misuses, "\n"))
	}
	return report.Locks
}

// audit looks for a spin and for leaks, once the traffic has stopped.
func (c *chaos) audit(baseline Usage) {
	c.note("audit")
	c.await("the intermediate of a held stream has expired", func() bool { return time.Now().After(c.heldExpiry) })
	c.await("Caddy is idle", func() bool {
		const window = 250 * time.Millisecond
		before := c.CPU()
		time.Sleep(window)
		return c.CPU()-before < window/20
	})
	c.closeHeld()
	c.restore()
	c.await("every lock is given back", func() bool { return c.wantStorageUsedWell() == 0 })
	c.AwaitUsage(baseline)
	c.trimLog()
}

// restore brings storage and the files to one shape, so that two moments can be compared.
func (c *chaos) restore() {
	c.setHabit("works")
	for _, s := range c.sites {
		s.renew(c.ocsp)
		s.putTrust()
	}
	for _, f := range c.fleets {
		for i := range f.tenants {
			f.deliver(i)
		}
		for i := range rivalCount {
			must(c.t, os.RemoveAll(f.rival(i)))
		}
	}
	c.check()
}

// trimLog fails on a panic that was logged. Otherwise it empties a long log, which
// the harness reads whole at each start.
func (c *chaos) trimLog() {
	log := withoutCaddysOwnRace(c.Log())
	if strings.Contains(log, "panic") || strings.Contains(log, "DATA RACE") {
		c.t.Fatal("Caddy's log has a panic or a race")
	}
	if len(log) > 1<<20 && c.Ended() {
		must(c.t, os.Truncate(filepath.Join(c.Dir, "log"), 0))
	}
}
