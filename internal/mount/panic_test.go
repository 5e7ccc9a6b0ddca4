package mount

import (
	"strings"
	"testing"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

// recordPanics turns recovery on for one test, and returns the stacks that were logged.
func recordPanics(t *testing.T) *[]string {
	stacks := new([]string)
	t.Cleanup(panics.SetLogger(func(_ error, stack []byte) { *stacks = append(*stacks, string(stack)) }))
	return stacks
}

func TestAPanicIsAFaultUntilTheNextPoll(t *testing.T) {
	stacks := recordPanics(t)
	onFakeClock(t, func(r *rig) {
		r.CA.Leaf().Secret().Publish(r.Dir)
		m, armed := r.start(), false
		defer m.Subscribe(func(_, _ *State) {
			if armed {
				armed = false
				panic("a bug")
			}
		})()
		armed = true
		next := r.CA.Leaf()
		r.deliver(m, next.Secret())
		r.want(m, next, status.Stale, fault.InternalError)
		if len(*stacks) != 1 || !strings.Contains((*stacks)[0], "TestAPanicIsAFaultUntilTheNextPoll") {
			r.Fatalf("logged the stacks %q", *stacks)
		}
		r.Pass(testrig.Poll)
		r.want(m, next, status.Current, "")
		next = r.CA.Leaf()
		r.deliver(m, next.Secret())
		r.want(m, next, status.Current, "")
	})
}
