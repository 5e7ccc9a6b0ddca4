package store

import (
	"context"
	"math"
	"sync"
	"time"
)

const (
	// startBudget is how long storage may keep a config from starting.
	startBudget = 4 * time.Second
	// maxFailures in a row have the keeper pause.
	maxFailures = 3
)

// A Keeper loads and stores the values of one config. A swap only marks its value
// as changed, so slow storage delays none.
type Keeper struct {
	storage Storage
	warn    func(path string, err error)
	warned  sync.Map
	wake    chan struct{}

	mu sync.Mutex
	// running is set once the config is. Until then, waited is the time that storage
	// has cost, and waiting counts the calls that are under way since waitingSince.
	running      bool
	waited       time.Duration
	waiting      int
	waitingSince time.Time

	records []record
	queue   []record
	queued  map[record]bool
}

// A record is what is stored of one source.
type record interface {
	// follow calls changed now and at each change, until cancel is called.
	follow(ctx context.Context, changed func()) (cancel func())
	// sync brings storage up to date.
	sync(ctx context.Context) error
}

// NewKeeper returns a keeper that stores nothing until it runs.
func NewKeeper(storage Storage, warn func(path string, err error)) *Keeper {
	return &Keeper{storage: storage, warn: warn, wake: make(chan struct{}, 1), queued: make(map[record]bool)}
}

// call is Call within what is left of the start's budget, which calls that overlap share.
func (k *Keeper) call(ctx context.Context, call func(context.Context) ([]byte, error)) ([]byte, error) {
	k.mu.Lock()
	if k.running {
		k.mu.Unlock()
		return Call(ctx, call)
	}
	k.waiting++
	if k.waiting == 1 {
		k.waitingSince = time.Now()
	}
	left := startBudget - k.waited - time.Since(k.waitingSince)
	k.mu.Unlock()
	defer func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.waiting--
		if k.waiting == 0 {
			k.waited += time.Since(k.waitingSince)
		}
	}()
	if left <= 0 {
		return nil, context.DeadlineExceeded
	}
	return callWithin(ctx, left, call)
}

func (k *Keeper) add(r record) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.records = append(k.records, r)
}

func (k *Keeper) enqueue(r record) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.queued[r] {
		k.queue, k.queued[r] = append(k.queue, r), true
	}
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

// Run keeps storage up to date. It returns when ctx has ended and no call to storage
// is under way. If the process is exiting then, it first stores what it can.
func (k *Keeper) Run(ctx context.Context, exiting func() bool) {
	k.mu.Lock()
	k.running = true
	k.mu.Unlock()
	for _, r := range k.records {
		defer r.follow(ctx, func() { k.enqueue(r) })()
	}
	var failed []record
	for retry := time.NewTimer(math.MaxInt64); ctx.Err() == nil; {
		select {
		case <-k.wake:
		case <-retry.C:
			for _, r := range failed {
				k.enqueue(r)
			}
			failed = nil
		case <-ctx.Done():
		}
		waiting := len(failed)
		if failed = append(failed, k.drain(ctx)...); waiting == 0 && len(failed) > 0 {
			retry.Reset(retryInterval)
		}
	}
	if exiting() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		for _, r := range failed {
			k.enqueue(r)
		}
		k.drain(ctx)
	}
}

// drain returns the records to try again, those that it did not get to first.
func (k *Keeper) drain(ctx context.Context) (failed []record) {
	k.mu.Lock()
	queue := k.queue
	k.queue, k.queued = nil, make(map[record]bool)
	k.mu.Unlock()
	inARow := 0
	for i, r := range queue {
		if inARow == maxFailures {
			return append(queue[i:], failed...)
		}
		if r.sync(ctx) == nil {
			inARow = 0
		} else {
			inARow, failed = inARow+1, append(failed, r)
		}
	}
	return failed
}
