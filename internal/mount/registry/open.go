package registry

import (
	"context"
	"fmt"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/status"
)

// OpenSource opens a mount or a glob of pairs. It fails if a single mount has nothing to serve and has
// never worked before, or if a glob has too many matches. It passes the source's changes to report,
// which must not call a mount.
func (s *Scope) OpenSource(ctx context.Context, o mount.PairOptions, keeper *store.Keeper, report func(status.Change)) (*Handle[*mount.Source], error) {
	var trust *Handle[*mount.TrustSource]
	if o.Trust != nil {
		var err error
		if trust, err = s.openTrustOption(ctx, &o, keeper, report); err != nil {
			return nil, fmt.Errorf("%s: trust: %w", o.Path, err)
		}
	}
	h, err := open(s, &o, report, func(env mount.Env, old *mount.Source) (*mount.Source, error) {
		if trust != nil {
			env.Trust = trust.Source.Single()
		}
		source := mount.NewSource(env, &o, old)
		return source, s.start(ctx, source, keeper, old == nil)
	})
	if err != nil {
		trust.Close()
		return nil, err
	}
	h.trust = trust // so that the trust mount runs for as long as the pairs do
	if o := h.Source.Options(); o.Glob {
		keeper.Glob(o).Follow(h.Source)
	} else {
		keeper.Pair(o).Follow(h.Source.Single())
	}
	return h, nil
}

// start reads a source, gives it what it needs from storage, and lets it serve.
func (s *Scope) start(ctx context.Context, source *mount.Source, keeper *store.Keeper, isNew bool) error {
	if err := source.Read(); err != nil {
		return err
	}
	var holders map[string]string
	if o := source.Options(); !o.Glob {
		if err := keeper.Pair(o).Prepare(ctx, source.Single()); err != nil && !s.Lenient {
			return err
		}
	} else if isNew {
		holders = keeper.Glob(o).Holders(ctx)
	}
	source.Start(holders)
	return nil
}

// openTrustOption opens the trust mount that pairs are verified against. If the pair mount may fail
// without failing the config, a trust mount with no CAs is accepted too, and o.Trust is marked as
// degraded.
func (s *Scope) openTrustOption(ctx context.Context, o *mount.PairOptions, keeper *store.Keeper, report func(status.Change)) (*Handle[*mount.TrustSource], error) {
	trust, err := s.OpenTrust(ctx, *o.Trust, keeper, report)
	if err == nil || o.Glob || !keeper.Pair(o).FailsAlone(ctx) {
		return trust, err
	}
	// Setting Degraded changes the options, so this mount is not shared with a module that needs CAs.
	degraded := *o.Trust
	degraded.Degraded, o.Trust = true, &degraded
	return s.OpenTrust(ctx, degraded, keeper, report)
}

// OpenTrust opens a mount or a glob of CAs and CRLs. It fails if a single mount has no usable bundle.
func (s *Scope) OpenTrust(ctx context.Context, o mount.TrustOptions, keeper *store.Keeper, report func(status.Change)) (*Handle[*mount.TrustSource], error) {
	o.Degraded = o.Degraded || s.Lenient
	h, err := open(s, o, report, func(env mount.Env, old *mount.TrustSource) (*mount.TrustSource, error) {
		source := mount.NewTrustSource(env, o, old)
		return source, s.startTrust(ctx, source, keeper)
	})
	s.registry.mu.Lock()
	defer s.registry.mu.Unlock()
	if err == nil && !s.trusts[h.Source] {
		s.trusts[h.Source] = true
		keeper.FollowTrust(h.Source)
	}
	return h, err
}

func (s *Scope) startTrust(ctx context.Context, source *mount.TrustSource, keeper *store.Keeper) error {
	if err := source.Read(); err != nil {
		return err
	}
	keeper.PrepareTrust(ctx, source)
	for _, m := range source.Mounts() {
		m.Adopt(s.activeTrusts())
	}
	// Only a single mount can fail the config. An unusable host of a glob affects only that host.
	if m := source.Single(); m != nil && !source.Options().Degraded {
		if err := m.Unusable(); err != nil {
			return err
		}
	}
	source.Start()
	return nil
}

// activeTrusts returns the states of the active config's trust mounts, by their bundle.
func (r *Registry) activeTrusts() map[string][]*mount.TrustState {
	states := make(map[string][]*mount.TrustState)
	for _, source := range r.Sources() {
		trust, ok := source.(*mount.TrustSource)
		if !ok {
			continue
		}
		for _, m := range trust.Mounts() {
			if state := m.State(); state.Noted != nil {
				states[state.Bundle] = append(states[state.Bundle], state)
			}
		}
	}
	return states
}
