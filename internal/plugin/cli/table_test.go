package cli

import (
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

func TestTablePutsProblemsFirstAndFitsATerminal(t *testing.T) {
	now := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	until := func(d time.Duration) *status.Summary { return &status.Summary{NotAfter: now.Add(d)} }
	got := table([]status.Status{
		{Path: "/a", Role: status.RoleTrust, File: "my.pem", State: status.Current, Serving: true, Served: &status.Summary{NotAfter: now.AddDate(1000, 0, 0)}},
		{Path: "/b", Role: status.RoleServer, State: status.Stale, Serving: true, Served: &status.Summary{NotAfter: now.Add(5 * time.Hour), Names: []string{"a.test", "b.test"}}, Reason: fault.KeyMismatch, Error: "/b:" + strings.Repeat(" word", 20)},
		{Path: "/c", Role: status.RoleClient, State: status.Current, Served: until(-90 * time.Second)},
		{Path: "/d", Role: status.RoleServer, State: status.Failed, Reason: fault.Missing},
	}, now)
	const want = `STATE    ROLE    EXPIRES     REASON        NAMES      PATH
failed   server  -           missing       -          /d
current  client  90s ago     -             -          /c
stale    server  in 5h       key_mismatch  a.test +1  /b
current  trust   in 365242d  -             -          /a (my.pem)

/b: word word word word word word word word word word word word word word word
  word word word word word
`
	if got != want {
		t.Fatalf("got\n%s\nwant\n%s", got, want)
	}
}

func TestThisSecondIsInThePast(t *testing.T) {
	now := time.Now()
	if got := relative(now, now); got != "0s ago" {
		t.Errorf("got %q, want 0s ago", got)
	}
}
