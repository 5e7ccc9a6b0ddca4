package store

import (
	"context"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// persist stores what the mount serves until ctx ends. A swap only signals this
// goroutine, so slow storage delays no swap.
func (s *Store) persist(ctx context.Context, m *mount.Pair) {
	changed := make(chan struct{}, 1)
	cancel := m.Subscribe(func(*mount.Pair) {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	defer cancel()

	var again <-chan time.Time
	for {
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
			return
		}
		again = nil
		pair, bootstrap := m.Served()
		switch {
		case bootstrap, time.Now().After(pair.Leaf().NotAfter):
		case time.Now().Before(pair.Leaf().NotBefore):
			again = time.After(time.Until(pair.Leaf().NotBefore))
		case s.save(ctx, pair) != nil:
			again = time.After(retryInterval)
		}
	}
}

func (s *Store) save(ctx context.Context, pair *certfile.Pair) error {
	stored, err := s.load(ctx)
	if err != nil || stored.Equal(pair) {
		return err
	}
	return s.store(ctx, pair)
}
