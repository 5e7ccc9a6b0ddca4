package store

import (
	"context"
	"errors"
	"sync"

	"github.com/certmount/caddy-certmount/internal/mount"
)

// Stores are those of one mount. Either may be nil.
type Stores struct{ Persist, Bootstrap *Store }

// New returns the stores that the options ask for.
func New(storage Storage, o mount.PairOptions, warn func(error)) (s Stores) {
	if o.Persist {
		s.Persist = newStore(storage, "persist", o, warn)
	}
	if o.Bootstrap {
		s.Bootstrap = newStore(storage, "bootstrap", o, warn)
	}
	return s
}

// Start starts a mount, with what storage can offer it. It stores nothing.
func (s Stores) Start(ctx context.Context, m *mount.Pair) error {
	if inherited, _ := m.Served(); s.Persist != nil && inherited == nil {
		if pair, _ := s.Persist.load(ctx); pair != nil { // it has warned
			m.Restore(pair)
		}
	}
	err := m.Start()
	// Any fault but absence fails the start, so that a broken Secret stops a rollout.
	if failed, ok := errors.AsType[*mount.StartError](err); !ok || s.Bootstrap == nil || !failed.Fault.Absent() {
		return err
	}
	pair, err := s.Bootstrap.initial(ctx)
	if err != nil {
		return err
	}
	m.SetBootstrap(pair)
	return m.Start()
}

// Follow keeps storage up to date. It returns when ctx has ended and no call to
// storage is under way.
func (s Stores) Follow(ctx context.Context, m *mount.Pair) {
	var group sync.WaitGroup
	defer group.Wait()
	if s.Persist != nil {
		group.Go(func() { s.Persist.persist(ctx, m) })
	}
	if s.Bootstrap != nil {
		group.Go(func() { s.Bootstrap.share(ctx, m) })
	}
}
