package store

import (
	"context"
	"errors"
	"math/bits"
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// retryInterval is the pause after storage has failed for a record.
	retryInterval = 10 * time.Second
	// exitBudget is how long an exiting process may spend on storing the last changes.
	exitBudget = time.Second

	// syncSlots is how many records are synced at a time. A sync that takes longer than slowSync gives
	// up its slot, so that a hanging sync does not delay other syncs.
	syncSlots = 4
	slowSync  = 25 * time.Millisecond
	// maxSyncs limits all running syncs, including the slow syncs.
	maxSyncs = maxHanging
)

// A Keeper loads and stores the values of one config. A rotation only marks its record as changed, and
// the keeper writes in the background, so slow storage never delays a rotation.
type Keeper struct {
	// AtProcessStart is set for the first config of the process.
	AtProcessStart bool

	client Client
	warn   func(path string, err error)
	warned sync.Map
	budget budget
	wake   chan struct{}
	// recalled is closed when Run has given the mounts their stored chains.
	recalled chan struct{}

	mu sync.Mutex
	// followers are called when Run starts. Each returns a function that ends its work.
	followers []func(context.Context) (cancel func())
	jobs      []*job // of pairs and globs
	trustJobs map[*mount.Trust]*job
	queue     []*job
}

// A record is what is stored of one source.
type record interface {
	// sync brings storage up to date.
	sync(ctx context.Context) error
	// panicked is called if sync, or the storage module that it called, has panicked.
	panicked(error)
}

// A job is a record and its state in the keeper's queue. The keeper's lock guards it.
type job struct {
	record
	// due is set if the record needs a sync that has not begun. busy is set while the job is queued or
	// running. failed is set if its last sync failed.
	due, busy, failed bool
}

// NewKeeper returns a keeper that stores nothing until it runs.
func NewKeeper(storage Storage, warn func(path string, err error)) *Keeper {
	return &Keeper{
		client: NewClient(storage), warn: warn, wake: make(chan struct{}, 1), recalled: make(chan struct{}),
		trustJobs: make(map[*mount.Trust]*job),
	}
}

// load reads a key. Until Run is called, the wait counts against startBudget.
func (k *Keeper) load(ctx context.Context, key string) ([]byte, error) {
	ctx, done := k.budget.spend(ctx)
	defer done()
	return k.client.Load(ctx, key)
}

// add gives a record a job. follow calls changed at once and at each change, until it is cancelled.
func (k *Keeper) add(r record, follow func(ctx context.Context, changed func()) (cancel func())) {
	j := &job{record: r}
	k.follow(func(ctx context.Context) func() { return follow(ctx, func() { k.changed(j) }) })
	k.mu.Lock()
	defer k.mu.Unlock()
	k.jobs = append(k.jobs, j)
}

func (k *Keeper) follow(follower func(context.Context) (cancel func())) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.followers = append(k.followers, follower)
}

// jobFor returns the first job whose record satisfies isWanted, or nil.
func (k *Keeper) jobFor(isWanted func(record) bool) *job {
	k.mu.Lock()
	defer k.mu.Unlock()
	if i := slices.IndexFunc(k.jobs, func(j *job) bool { return isWanted(j.record) }); i >= 0 {
		return k.jobs[i]
	}
	return nil
}

// Run keeps storage up to date. It returns when ctx has ended and no call to storage
// is under way. If the process is exiting then, it first stores what it can.
func (k *Keeper) Run(ctx context.Context, exiting func() bool) {
	k.budget.lift()
	var recalling sync.WaitGroup
	defer recalling.Wait()
	recalling.Go(panics.Logged(func() {
		defer close(k.recalled)
		ctx, cancel := context.WithTimeout(ctx, startBudget)
		defer cancel()
		k.Recall(ctx, func(*mount.State) bool { return true })
	}))
	for _, follow := range k.followers {
		defer follow(ctx)()
	}
	k.followers = nil
	pool := newSyncPool()
	retry := time.NewTicker(retryInterval)
	defer retry.Stop()
	for ticks := 0; ctx.Err() == nil; {
		select {
		case <-k.wake:
			k.startQueued(ctx, pool)
		case <-retry.C:
			ticks++
			k.retry(isRereadDue(ticks))
		case <-ctx.Done():
		}
	}
	pool.wait()
	if exiting() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), exitBudget)
		defer cancel()
		k.retry(false)
		k.startQueued(ctx, pool)
		pool.wait()
	}
}

func (k *Keeper) changed(j *job) {
	k.mu.Lock()
	defer k.mu.Unlock()
	j.due = true
	k.enqueue(j)
}

// isRereadDue reports whether to reload the stored CRLs at this tick. The pause between reloads doubles,
// from retryInterval up to about ten minutes.
func isRereadDue(ticks int) bool {
	const longest = 64
	return ticks%longest == 0 || bits.OnesCount(uint(ticks)) == 1
}

// retry queues the jobs that have failed. With reread, it also queues the jobs of all trust mounts.
func (k *Keeper) retry(reread bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	queueIf := func(j *job, due bool) {
		if due && !j.busy {
			j.due = true
			k.enqueue(j)
		}
	}
	for _, j := range k.jobs {
		queueIf(j, j.failed)
	}
	for m, j := range k.trustJobs {
		if m.State().Removed && !j.failed && !j.busy {
			delete(k.trustJobs, m)
		} else {
			queueIf(j, j.failed || reread)
		}
	}
}

// enqueue is called with the lock held.
func (k *Keeper) enqueue(j *job) {
	if !j.due || j.busy {
		return
	}
	j.busy, k.queue = true, append(k.queue, j)
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

func (k *Keeper) startQueued(ctx context.Context, pool *syncPool) {
	k.mu.Lock()
	queue := k.queue
	k.queue = nil
	k.mu.Unlock()
	for _, j := range queue {
		pool.run(func() { k.sync(ctx, j) })
	}
}

func (k *Keeper) sync(ctx context.Context, j *job) {
	k.mu.Lock()
	j.due = false
	k.mu.Unlock()
	err := panics.Try(func() error { return j.sync(ctx) })

	k.mu.Lock()
	j.busy, j.failed = false, err != nil
	k.enqueue(j)
	k.mu.Unlock()
	if errors.Is(err, panics.ErrPanic) {
		j.panicked(err)
	}
}

// A syncPool runs up to syncSlots syncs at a time. Slow syncs count only against maxSyncs.
type syncPool struct {
	quick, all chan struct{}
	running    sync.WaitGroup
}

func newSyncPool() *syncPool {
	return &syncPool{quick: make(chan struct{}, syncSlots), all: make(chan struct{}, maxSyncs)}
}

// run returns once f has started.
func (p *syncPool) run(f func()) {
	p.all <- struct{}{}
	p.quick <- struct{}{}
	slow := time.AfterFunc(slowSync, func() { <-p.quick })
	p.running.Go(func() {
		_ = panics.Catch(f)
		if slow.Stop() {
			<-p.quick
		}
		<-p.all
	})
}

func (p *syncPool) wait() { p.running.Wait() }
