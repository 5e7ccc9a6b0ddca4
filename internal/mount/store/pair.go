package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// publicLine marks a chain that verified against the system's CAs.
const publicLine = "verified by the system's CAs\n"

// A PairRecord is what is stored for a single pair mount: its last good chain, and the pairs that the
// persist and bootstrap options store.
type PairRecord struct {
	keeper  *Keeper
	options *mount.PairOptions
	mount   *mount.Mount
	// syncing keeps the keeper's writes and accept's writes in order.
	syncing sync.Mutex
	// foundStored is the revision that recallOnce found in storage. It spares the first sync a
	// load. syncing guards it.
	foundStored *mount.Revision
}

// Pair returns the record of a mount.
func (k *Keeper) Pair(o *mount.PairOptions) *PairRecord { return &PairRecord{keeper: k, options: o} }

// value returns the mount's stored value for a purpose. The key depends on the mount's files and names,
// or on its hosts if it has no names.
func (p *PairRecord) value(purpose string) value {
	o := p.options
	fields, names := []string{o.Certificate, o.Key, o.PasswordFile}, o.GivenNames
	if purpose == "chain" {
		fields, names = append(fields, o.Chain, string(o.Role)), o.Names
	}
	if len(names) == 0 {
		names = o.Hosts
	}
	return p.keeper.value(purpose, o.Path, append(fields, slices.Sorted(slices.Values(names))...)...)
}

// stored is what storage has for a mount. Either part may be nil.
type stored struct {
	chain []byte
	pair  *certfile.Pair
}

// load returns whatever it could read, even if it also returns an error.
func (p *PairRecord) load(ctx context.Context) (s stored, err error) {
	s.chain, err = p.value("chain").loadPublic(ctx)
	if p.options.Persist {
		var pairErr error
		s.pair, pairErr = p.value("persist").loadPair(ctx, p.options.Names)
		err = errors.Join(err, pairErr)
	}
	return s, err
}

// recall loads the stored values, and gives them to the mount unless the mount already has them.
func (p *PairRecord) recall(ctx context.Context, m *mount.Mount) (stored, error) {
	s, err := p.load(ctx)
	switch now := m.Memory(); {
	case now.Recalled:
	case s.pair == nil && isEncodingOf(now.LastGood, s.chain): // as after most restarts
		m.Recall(policy.Chain{}, nil, err == nil)
	default:
		m.Recall(decode(s.chain), s.pair, err == nil)
	}
	return s, err
}

// recallOnce is recall for a mount that a sync may be recalling at the same time.
func (p *PairRecord) recallOnce(ctx context.Context) {
	p.syncing.Lock()
	defer p.syncing.Unlock()
	if p.mount.Memory().Recalled {
		return
	}
	s, err := p.recall(ctx, p.mount) // it has logged any error
	if now := p.mount.Memory(); err == nil && !p.options.Persist && isEncodingOf(now.LastGood, s.chain) {
		p.foundStored = new(now.Revision)
	}
}

// FailsAlone reports whether the config loads even if the mount is unusable. That is true for a server
// mount that has worked before, since its options are known to be right. It is also true for a server
// mount if storage fails at process start, since the mount may have worked before.
func (p *PairRecord) FailsAlone(ctx context.Context) bool {
	s, err := p.load(ctx)
	return p.failsAlone(decode(s.chain).Pair != nil || s.pair != nil, err)
}

func (p *PairRecord) failsAlone(hasWorked bool, loadErr error) bool {
	mayHaveWorked := loadErr != nil && p.keeper.AtProcessStart
	return p.options.Role == status.RoleServer && (hasWorked || mayHaveWorked)
}

// Prepare gives a mount what it needs from storage, after it has read its files and before it starts. It
// fails if the mount has nothing to serve, except as [PairRecord.FailsAlone] allows. It stores nothing.
func (p *PairRecord) Prepare(ctx context.Context, m *mount.Mount) error {
	var loadErr error
	if !m.Memory().Recalled && (p.options.Persist || m.Unusable() != nil) {
		_, loadErr = p.recall(ctx, m)
	}
	err := m.Unusable()
	unusable, ok := errors.AsType[*mount.StartError](err)
	switch {
	case !ok:
	case p.options.Bootstrap && unusable.Fault.Absent():
		pair, err := p.initialBootstrap(ctx)
		if err == nil {
			m.SetBootstrap(pair)
		}
		return err
	case p.failsAlone(m.Memory().LastGood.Pair != nil, loadErr):
		return nil
	}
	return err
}

// Follow makes the keeper store the changes of a mount.
func (p *PairRecord) Follow(m *mount.Mount) {
	p.mount, p.options = m, m.Source().Options()
	p.keeper.add(p, p.follow)
}

func (p *PairRecord) follow(ctx context.Context, changed func()) (cancel func()) {
	changed()
	unsubscribe := p.mount.Source().OnChange(func(_, _ *mount.State) { changed() })
	if !p.options.Bootstrap {
		return unsubscribe
	}
	var sharing sync.WaitGroup
	sharing.Go(func() {
		for {
			err := panics.Catch(func() { p.shareBootstrap(ctx) })
			if err == nil {
				return
			}
			p.panicked(err)
			if !Sleep(ctx, retryInterval) {
				return
			}
		}
	})
	return func() {
		unsubscribe()
		sharing.Wait()
	}
}

func (p *PairRecord) panicked(err error) { p.mount.Panicked(err) }

// sync writes a value only if it is absent from storage or the mount has changed it, so a lagging
// replica does not overwrite a newer value. It never overwrites a value that it could not read.
func (p *PairRecord) sync(ctx context.Context) error {
	p.syncing.Lock()
	defer p.syncing.Unlock()
	found := p.foundStored
	p.foundStored = nil
	if found != nil && *found == p.mount.Memory().Revision {
		p.mount.Saved(*found)
		return nil
	}
	s, err := p.recall(ctx, p.mount)
	if err != nil {
		return err
	}
	now := p.mount.Memory()
	if err := errors.Join(p.syncPair(ctx, s.pair, now), p.syncChain(ctx, s.chain, now)); err != nil {
		return err
	}
	p.mount.Saved(now.Revision)
	return nil
}

func (p *PairRecord) syncChain(ctx context.Context, stored []byte, now mount.Memory) error {
	text := encode(now.LastGood)
	switch {
	case bytes.Equal(text, stored):
	case text == nil && now.Accepted:
		return p.value("chain").delete(ctx)
	case text != nil && (stored == nil || now.ChainChanged):
		return p.value("chain").storePublic(ctx, text)
	}
	return nil
}

func (p *PairRecord) syncPair(ctx context.Context, stored *certfile.Pair, now mount.Memory) error {
	if !p.options.Persist {
		return nil
	}
	own := now.Sound
	isFit := own != nil && certfile.InDate(own.Pair.Leaf(), time.Now())
	mustStore := stored == nil || now.Accepted
	switch {
	case isFit && own.Pair.Equal(stored):
	case !isFit && now.Accepted:
		return p.value("persist").delete(ctx)
	case !isFit:
	case mustStore, now.PairChanged && !p.coversMoreHosts(stored, own):
		return p.value("persist").storePair(ctx, own.Pair)
	}
	return nil
}

func (p *PairRecord) coversMoreHosts(stored *certfile.Pair, own *policy.Entry) bool {
	hosts := p.options.Hosts
	return policy.CoverageOf(stored.Leaf()).Count(hosts) > own.Names.Count(hosts) && !own.OnlySPIFFE
}

// ErrNotStored is wrapped by the error of an accept that took effect only in memory.
var ErrNotStored = errors.New("the files are accepted in memory, but storage could not be updated, so a restart may undo that; Caddy keeps trying")

// accept calls [mount.Mount.Accept], and then updates storage.
func (p *PairRecord) accept(ctx context.Context) (*policy.Entry, error) {
	s, _ := p.recall(ctx, p.mount) // if storage is down, sync reports it below
	// A stored pair that is newer than the served pair is another replica's renewal. It is no reason to
	// accept, since the new files may simply not have reached this replica yet.
	own := p.mount.State().Newest
	storedCoversMore := s.pair != nil && own != nil && p.coversMoreHosts(s.pair, own)
	storedDiffers := storedCoversMore && !s.pair.Leaf().NotBefore.After(own.NotBefore)
	accepted, err := p.mount.Accept(storedDiffers)
	if err != nil {
		return nil, err
	}
	if err := p.sync(ctx); err != nil {
		return accepted, fmt.Errorf("%w: %w", ErrNotStored, err)
	}
	return accepted, nil
}

func encode(chain policy.Chain) (text []byte) {
	if chain.Pair == nil {
		return nil
	}
	if chain.Public {
		text = []byte(publicLine)
	}
	return append(text, chain.Pair.ChainPEM()...)
}

func isEncodingOf(chain policy.Chain, text []byte) bool {
	return text != nil && bytes.Equal(text, encode(chain))
}

// decode is the reverse of encode. It returns the zero value if text is not a chain.
func decode(text []byte) policy.Chain {
	text, public := bytes.CutPrefix(text, []byte(publicLine))
	chain, f := certfile.ParseChain(certfile.File{Data: text})
	if f != nil {
		return policy.Chain{}
	}
	return policy.Chain{Pair: certfile.NewPair(nil, chain...), Public: public}
}
