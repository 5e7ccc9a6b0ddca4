package caddytest

import (
	"net/http"
	"os"
	"testing"
)

// Certbot leaves live/ closed to all but root.
func TestGlobThatCannotBeListed(t *testing.T) {
	t.Parallel()
	live, c := t.TempDir(), New(t)
	pattern, cert := live+"/*", tenant(live, 0)
	unprivileged(t, c, live)
	t.Cleanup(func() { must(t, os.Chmod(live, 0o755)) })
	row := func(mode os.FileMode) Status {
		must(t, os.Chmod(live, mode))
		c.Recheck()
		return c.Await("", "has a row for the glob", func(s Status) bool { return s.Path == pattern })
	}
	health, wantReady := readiness(t)
	must(t, os.Chmod(live, 0))
	c.Start(site("", mount(pattern)) + health)

	wantState(t, row(0), "failed", "unreadable")
	wantText(t, wantExit(t, c, false, "status"), pattern, "permission denied")
	wantExit(t, c, false, "status", "--probe")
	wantReady(http.StatusServiceUnavailable)
	wantMetric(t, c, series("serving", pattern, "server"), 0)

	must(t, os.Chmod(live, 0o755))
	c.Recheck()
	c.WantServed(cert)
	wantExit(t, c, true, "status")

	wantState(t, row(0o111), "stale", "unreadable")
	c.WantServed(cert)
	wantExit(t, c, true, "status", "--probe")
	wantReady(http.StatusOK)
	wantMetric(t, c, series("stale", pattern, "server"), 1)
}
