package store

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// lockTimeout is long enough for a lock to go stale if a replica died while holding it.
	lockTimeout = 30 * time.Second
	// Some storage modules return an error instead of waiting for a lock, so withLock tries several
	// times.
	lockTries = 4
	lockPause = 100 * time.Millisecond
)

// withLock runs f under storage's lock for a key, so that no other replica writes the value between f's
// load and f's store.
func (c Client) withLock(ctx context.Context, key string, f func()) error {
	name := strings.ReplaceAll(key, "/", "_")
	for try := 1; ; try++ {
		unlock, err := c.lock(ctx, name)
		if err == nil {
			defer unlock()
			f()
			return nil
		}
		isFinal := errors.Is(err, context.DeadlineExceeded) || errors.Is(err, panics.ErrPanic)
		if try == lockTries || isFinal || !Sleep(ctx, lockPause) {
			return err
		}
	}
}

// lock asks for a lock once, and returns the function that unlocks it. If lock gives up waiting and the
// lock is granted later, it is released at once.
func (c Client) lock(ctx context.Context, name string) (func(), error) {
	ctx, cancel := context.WithTimeout(ctx, lockTimeout)
	defer cancel()
	own, err := c.calls.begin(ctx, name)
	if err != nil {
		return nil, err
	}
	// held is not cancelled before Lock has returned, since one storage module spins on a cancelled
	// context. Nor is it cancelled while the lock is held, since other modules use it to refresh the
	// lock.
	held, release := context.WithCancel(context.WithoutCancel(ctx))
	unlock := func() {
		defer release()
		_, _ = c.call(held, "unlock "+name, func(ctx context.Context) ([]byte, error) {
			return nil, c.storage.Unlock(ctx, name) // if this fails, the lock goes stale by itself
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
		// Only a timeout marks the call as hanging. If this config has merely ended, the next config may
		// wait for the call.
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			c.calls.abandon(name, own)
		}
		return nil, ctx.Err()
	}
}
