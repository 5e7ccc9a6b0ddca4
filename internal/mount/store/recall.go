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

// Recall loads the stored chains of the mounts for which wanted returns true, unless they are already
// loaded.
func (k *Keeper) Recall(ctx context.Context, wanted func(*mount.State) bool) {
	pool := newSyncPool()
	defer pool.wait()
	for _, j := range k.pairJobs() {
		p := j.record.(*PairRecord)
		// The stored chain is needed to find doubts, and a verified chain has no doubt.
		state := p.mount.State()
		isUnverified := state.Newest != nil && !state.Newest.Verified
		if isUnverified && !p.mount.Memory().Recalled && wanted(state) {
			pool.run(func() { p.recallOnce(ctx) })
		}
	}
}

// AwaitRecall waits until Run has loaded the stored chains, so that the mounts show the same doubts as
// before a restart. It also returns if storage takes too long.
func (k *Keeper) AwaitRecall(ctx context.Context) {
	select {
	case <-k.recalled:
	case <-ctx.Done():
	}
}

// Accept calls [mount.Mount.Accept], and then updates storage. If only the update fails, it returns the
// accepted pair along with an error that wraps ErrNotStored.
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
