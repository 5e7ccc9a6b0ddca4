package keep

import (
	"context"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/reload"
)

// persist stores what the mount serves until ctx ends. A swap only leaves word
// for it, so storage can delay none.
func (k *Keeper) persist(ctx context.Context, mount *reload.Pair) {
	changed := make(chan struct{}, 1)
	defer mount.Subscribe(func(string, *certfile.Pair) {
		select {
		case changed <- struct{}{}:
		default:
		}
	})()

	var again <-chan time.Time
	for {
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
			return
		}
		again = nil
		pair, standIn := mount.Served()
		switch {
		case standIn, time.Now().After(pair.Leaf().NotAfter):
		case time.Now().Before(pair.Leaf().NotBefore):
			again = time.After(time.Until(pair.Leaf().NotBefore))
		case k.save(ctx, pair) != nil:
			again = time.After(retryInterval)
		}
	}
}

func (k *Keeper) save(ctx context.Context, pair *certfile.Pair) error {
	stored, err := k.load(ctx)
	if err != nil || stored.Equal(pair) {
		return err
	}
	return k.store(ctx, pair)
}
