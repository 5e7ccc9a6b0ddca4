package store

import (
	"context"
	"sync"
	"time"
)

// startBudget is how long storage may keep a config from starting.
const startBudget = 4 * time.Second

// A budget is the time that a config that is loading may still wait for storage.
// Calls that overlap share their time.
type budget struct {
	mu     sync.Mutex
	lifted bool
	spent  time.Duration
	// waiting counts the calls in progress. waitingSince is when waiting last rose from zero.
	waiting      int
	waitingSince time.Time
}

// spend returns the context for one storage call, and a function to call afterwards. A call gets three
// quarters of the remaining time, so that a call that hangs leaves time for other calls.
func (b *budget) spend(ctx context.Context) (context.Context, func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.lifted {
		return ctx, func() {}
	}
	if b.waiting == 0 {
		b.waitingSince = time.Now()
	}
	b.waiting++
	left := startBudget - b.spent - time.Since(b.waitingSince)
	ctx, cancel := context.WithTimeout(ctx, left*3/4)
	return ctx, func() {
		cancel()
		b.mu.Lock()
		defer b.mu.Unlock()
		b.waiting--
		if b.waiting == 0 {
			b.spent += time.Since(b.waitingSince)
		}
	}
}

// lift removes the limit. It is called once the config is running.
func (b *budget) lift() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lifted = true
}
