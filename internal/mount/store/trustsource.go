package store

import (
	"context"
	"errors"
	"fmt"

	"github.com/certmount/caddy-certmount/internal/mount"
)

// PrepareTrust gives the mounts of a source what is stored for them, before they start.
func (k *Keeper) PrepareTrust(ctx context.Context, source *mount.TrustSource) {
	pool := newSyncPool()
	defer pool.wait()
	for _, m := range source.Mounts() {
		pool.run(func() {
			t := k.trust(m)
			err := t.recallKept(ctx)
			if !m.HasRecalled() {
				_, listsErr := t.recall(ctx)
				m.SetStorageError(errors.Join(err, listsErr))
			}
		})
	}
}

// FollowTrust makes the keeper store the changes of a source's mounts, and reload their stored CRLs
// periodically. Reloading is needed because another replica may have stored a newer CRL, and because
// some modules report an outage as a missing value.
func (k *Keeper) FollowTrust(source *mount.TrustSource) {
	k.follow(func(context.Context) (cancel func()) {
		return source.Subscribe(func(old, next *mount.TrustState) {
			if next.Noted != old.Noted {
				k.changed(k.trustJob(next.Mount))
			}
		})
	})
}

// trustJob returns a mount's job. Hosts come and go, so the job is made when it is first needed.
func (k *Keeper) trustJob(m *mount.Trust) *job {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.trustJobs[m] == nil {
		k.trustJobs[m] = &job{record: k.trust(m)}
	}
	return k.trustJobs[m]
}

// AcceptTrust calls [mount.Trust.Accept], and then updates storage. If only the update fails, the error
// wraps ErrNotStored.
func (k *Keeper) AcceptTrust(ctx context.Context, m *mount.Trust) error {
	j := k.trustJob(m)
	t := j.record.(*TrustRecord)
	t.syncing.Lock()
	_, _ = t.recall(ctx) // so that a CRL which only storage has is forgotten too
	t.syncing.Unlock()
	if err := m.Accept(); err != nil {
		return err
	}
	defer k.changed(j) // so that a failed write is tried again
	if err := t.sync(ctx); err != nil {
		return fmt.Errorf("%w: %w", ErrNotStored, err)
	}
	return nil
}
