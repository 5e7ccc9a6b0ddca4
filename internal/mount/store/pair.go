package store

import (
	"bytes"
	"context"
	"errors"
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

// A Pair is what is stored of a pair mount: its last good chain, and what the
// options persist and bootstrap add.
type Pair struct {
	keeper  *Keeper
	options *mount.PairOptions
	mount   *mount.Pair
}

// Pair returns the record of a mount.
func (k *Keeper) Pair(o mount.PairOptions) *Pair { return &Pair{keeper: k, options: &o} }

// value tells mounts apart by their files, and their names or else their hosts.
func (p *Pair) value(purpose string) value {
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

// load returns what it could read, also with an error. It leaves the chain as text,
// since that is mostly just compared.
func (p *Pair) load(ctx context.Context) (chain []byte, pair *certfile.Pair, err error) {
	chain, err = p.value("chain").loadPublic(ctx)
	if !p.options.Persist {
		return chain, nil, err
	}
	pair, pairErr := p.value("persist").loadPair(ctx, p.options.Names)
	return chain, pair, errors.Join(err, pairErr)
}

// HasWorked reports whether this is a server mount that storage knows.
func (p *Pair) HasWorked(ctx context.Context) bool {
	chain, pair, _ := p.load(ctx) // it has warned
	return p.options.Role == status.RoleServer && (decode(chain).Leaf != nil || pair != nil)
}

// Start starts a mount, with what storage can offer it. It stores nothing.
func (p *Pair) Start(ctx context.Context, m *mount.Pair) error {
	if _, recalled := m.Memory(); !recalled && m.Current() == nil {
		chain, pair, err := p.load(ctx)
		m.Recall(mount.Memory{LastGood: decode(chain), Pair: pair}, err == nil)
	}
	err := m.Start()
	failed, ok := errors.AsType[*mount.StartError](err)
	switch memory, _ := m.Memory(); {
	case !ok:
	case p.options.Bootstrap && failed.Fault.Absent():
		pair, err := p.initialBootstrap(ctx)
		if err != nil {
			return err
		}
		m.SetBootstrap(pair)
		return m.Start()
	case p.options.Role == status.RoleServer && memory.LastGood.Leaf != nil:
		// Its options are known to be right, so the other sites need not fail with it.
		m.StartDegraded()
		return nil
	}
	return err
}

// Follow has the keeper store the changes of a mount.
func (p *Pair) Follow(m *mount.Pair) {
	p.mount, p.options = m, m.Group().Options()
	p.keeper.add(p)
}

func (p *Pair) follow(ctx context.Context, changed func()) (cancel func()) {
	changed()
	unsubscribe := p.mount.Subscribe(func(*mount.Pair) { changed() })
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

func (p *Pair) panicked(err error) { p.mount.Panicked(err) }

// sync writes over no value that it could not read, and which may be the only good one.
func (p *Pair) sync(ctx context.Context) error {
	chain, pair, err := p.load(ctx)
	if err != nil {
		return err
	}
	if _, recalled := p.mount.Memory(); !recalled {
		p.mount.Recall(mount.Memory{LastGood: decode(chain), Pair: pair}, true)
	}
	now, _ := p.mount.Memory()
	if now.Pair == nil {
		return nil
	}
	if p.options.Persist && !now.Pair.Equal(pair) && certfile.InDate(now.Pair.Leaf(), time.Now()) {
		err = p.value("persist").storePair(ctx, now.Pair)
	}
	if text := encode(now.LastGood); !bytes.Equal(text, chain) {
		err = errors.Join(err, p.value("chain").storePublic(ctx, text))
	}
	return err
}

func encode(good policy.LastGood) (text []byte) {
	if good.Leaf == nil {
		return nil
	}
	if good.Public {
		text = []byte(publicLine)
	}
	return append(text, certfile.EncodeChain(good.Leaf, good.Issuers)...)
}

// decode returns the zero value for text that is no chain.
func decode(text []byte) policy.LastGood {
	text, public := bytes.CutPrefix(text, []byte(publicLine))
	chain, f := certfile.ParseChain(certfile.File{Data: text})
	if f != nil {
		return policy.LastGood{}
	}
	return policy.LastGood{Leaf: chain[0], Issuers: chain[1:], Public: public}
}
