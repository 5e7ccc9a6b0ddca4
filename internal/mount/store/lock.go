package store

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// lockTimeout outlasts the lock of a replica that died holding it.
	lockTimeout = 30 * time.Second
	// Some modules fail where others wait for a lock, so it is asked for a few times.
	lockTries = 4
	lockPause = 100 * time.Millisecond
)

// withLock runs f under storage's lock for a key, which keeps other replicas from the
// value between its load and its store.
func (c Client) withLock(ctx context.Context, key string, f func()) error {
	name := strings.ReplaceAll(key, "/", "_")
	for try := 1; ; try++ {
		unlock, err := c.lock(ctx, name)
		if err == nil {
			defer unlock()
			f()
			return nil
		}
		if try == lockTries || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, panics.ErrPanic) || !Sleep(ctx, lockPause) {
			return err
		}
	}
}

// lock asks for a lock once. If it gives up waiting, it unlocks when the lock is granted.
func (c Client) lock(ctx context.Context, name string) (func(), error) {
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	own, err := c.calls.begin(ctx, name)
	if err != nil {
		return nil, err
	}
	// This context lives until Lock has returned, since one module spins on a cancelled
	// context. It also lives while the lock is held, since others refresh the lock by it.
	held, release := context.WithCancel(context.WithoutCancel(ctx))
	unlock := func() {
		defer release()
		_, _ = c.call(held, "unlock "+name, func(ctx context.Context) ([]byte, error) {
			return nil, c.storage.Unlock(ctx, name) // failing that, the lock goes stale
		})
	}

	answer := make(chan error)
	go func() {
		defer c.calls.end(name, own)
		err := panics.Try(func() error { return c.storage.Lock(held, name) })
		if err != nil {
			release()
		}
		select {
		case answer <- err:
		case <-ctx.Done():
			if err == nil {
				unlock()
			}
		}
	}()
	select {
	case err := <-answer:
		return unlock, err
	case <-ctx.Done():
		// The next config may wait for a Lock that only this config's end has cut short.
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			c.calls.abandon(name, own)
		}
		return nil, ctx.Err()
	}
}
