package store

import (
	"bytes"
	"context"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A Trust is what is stored of a trust mount: the lists in force, and their signers.
type Trust struct {
	value value
	mount *mount.Trust
}

// Trust returns the record of a mount.
func (k *Keeper) Trust(o mount.TrustOptions) *Trust {
	return &Trust{value: k.value("crls", o.Path, append([]string{o.Bundle, o.CRL}, o.MorePaths...)...)}
}

func (t *Trust) load(ctx context.Context) (text []byte, stored trust.Stored, err error) {
	if text, err = t.value.loadPublic(ctx); err != nil {
		return nil, stored, err
	}
	if stored, err = trust.Decode(text); err != nil {
		_ = t.value.trouble(ctx, "ignoring", err)
	}
	return text, stored, nil
}

// Start starts a mount with the stored lists in force.
func (t *Trust) Start(ctx context.Context, m *mount.Trust) error {
	if !m.HasRecalled() {
		if _, stored, err := t.load(ctx); err == nil { // it has warned
			m.Recall(stored)
		}
	}
	return m.Start()
}

// Follow has the keeper store the changes of a mount.
func (t *Trust) Follow(m *mount.Trust) {
	t.mount = m
	t.value.keeper.add(t)
}

func (t *Trust) follow(_ context.Context, changed func()) (cancel func()) {
	return t.mount.Subscribe(func(*trust.Trust) { changed() })
}

// sync merges under the lock, so that no replica's older list overwrites a later one.
func (t *Trust) sync(ctx context.Context) error {
	next, err := t.merged(ctx)
	if next == nil {
		return err
	}
	return t.value.update(ctx, func() error {
		next, err := t.merged(ctx)
		if next == nil {
			return err
		}
		return t.value.storePublic(ctx, next)
	})
}

func (t *Trust) panicked(err error) { t.mount.Panicked(err) }

// merged returns the value to store, or nil if the stored one will do.
func (t *Trust) merged(ctx context.Context) ([]byte, error) {
	text, stored, err := t.load(ctx)
	if err != nil {
		return nil, err
	}
	if !t.mount.HasRecalled() {
		t.mount.Recall(stored)
	}
	served := t.mount.Current()
	if served == nil {
		return nil, nil
	}
	if next := served.Encode(stored, time.Now()); !bytes.Equal(next, text) {
		return append([]byte{}, next...), nil
	}
	return nil, nil
}
