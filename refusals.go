package certmount

import (
	"maps"
	"sync"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
)

// refusals has the counts of each trust mount that verifies peers. They outlive
// a reload, and go with the last module that uses them.
var refusals = struct {
	sync.Mutex
	byRow map[status.Row]*refusalCounts
}{byRow: make(map[status.Row]*refusalCounts)}

// refusalCounts are guarded by the lock of refusals.
type refusalCounts struct {
	row      status.Row
	users    int
	byReason map[trust.Reason]uint64
}

// countRefusals returns counts that must be released. They start at zero, so
// that the first refusal shows as an increase.
func countRefusals(row status.Row) *refusalCounts {
	refusals.Lock()
	defer refusals.Unlock()
	c := refusals.byRow[row]
	if c == nil {
		c = &refusalCounts{row: row, byReason: make(map[trust.Reason]uint64)}
		for _, reason := range trust.Reasons {
			c.byReason[reason] = 0
		}
		refusals.byRow[row] = c
	}
	c.users++
	return c
}

func (c *refusalCounts) add(reason trust.Reason) {
	refusals.Lock()
	defer refusals.Unlock()
	c.byReason[reason]++
}

func (c *refusalCounts) release() {
	refusals.Lock()
	defer refusals.Unlock()
	if c.users--; c.users == 0 {
		delete(refusals.byRow, c.row)
	}
}

func refusalsOf(row status.Row) map[trust.Reason]uint64 {
	refusals.Lock()
	defer refusals.Unlock()
	if c := refusals.byRow[row]; c != nil {
		return maps.Clone(c.byReason)
	}
	return nil
}
