package store

import (
	"context"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// pairJobs returns the keeper's jobs for single pair mounts.
func (k *Keeper) pairJobs() (jobs []*job) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, j := range k.jobs {
		if _, ok := j.record.(*PairRecord); ok {
			jobs = append(jobs, j)
		}
	}
	return jobs
}

// Recall gives stored chains to the mounts that have not had theirs, and that wanted picks.
// A start leaves out those whose chain bears only on their status.
func (k *Keeper) Recall(ctx context.Context, wanted func(*mount.State) bool) {
	pool := newSyncPool()
	defer pool.wait()
	for _, j := range k.pairJobs() {
		p := j.record.(*PairRecord)
		// A chain that verifies can have no doubt.
		if state := p.mount.State(); state.Newest != nil && !state.Newest.Verified && !p.mount.Memory().Recalled && wanted(state) {
			pool.run(func() { p.recallOnce(ctx) })
		}
	}
}

// AwaitRecall returns once the mounts of a config that runs show the doubts that they had
// before a restart, or storage has taken too long over that.
func (k *Keeper) AwaitRecall(ctx context.Context) {
	select {
	case <-k.recalled:
	case <-ctx.Done():
	}
}

// Accept is [mount.Mount.Accept], and also brings storage up to date. If only that fails,
// it returns the accepted pair beside an error that wraps ErrNotStored.
func (k *Keeper) Accept(ctx context.Context, m *mount.Mount) (*policy.Entry, error) {
	j := k.jobFor(func(r record) bool {
		p, ok := r.(*PairRecord)
		return ok && p.mount == m
	})
	if j == nil {
		return m.Accept(false) // a tenant has nothing in storage
	}
	defer k.changed(j) // so that a failed write is tried again
	return j.record.(*PairRecord).accept(ctx)
}
