package store

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A TrustRecord is what is stored of a trust mount: the lists in force with their signers,
// and the CAs that keep_removed_cas keeps.
type TrustRecord struct {
	value, kept value
	mount       *mount.Trust
	// syncing keeps the keeper's writes and those of accept in order.
	syncing sync.Mutex
}

func (k *Keeper) trust(m *mount.Trust) *TrustRecord {
	o := m.Source().Options()
	return &TrustRecord{
		value: k.value("crls", m.Path(), append([]string{o.Bundle, o.CRL}, o.MorePaths...)...),
		kept:  k.value("kept", m.Path(), append([]string{o.Bundle}, o.MorePaths...)...),
		mount: m,
	}
}

// recall loads the stored lists and puts them in force.
func (t *TrustRecord) recall(ctx context.Context) (text []byte, stored trust.Stored, err error) {
	if text, err = t.value.loadPublic(ctx); err != nil {
		return nil, stored, err
	}
	if stored, err = trust.Decode(text); err != nil {
		_ = t.value.trouble(ctx, "ignoring", err)
	}
	return text, t.mount.Recall(stored), nil
}

// recallKept loads the kept CAs, unless the mount has had them or keeps none.
func (t *TrustRecord) recallKept(ctx context.Context) error {
	if t.mount.Source().Options().KeepRemovedCAs == 0 || t.mount.SavedKept() != nil {
		return nil
	}
	text, err := t.kept.loadPublic(ctx)
	if err != nil {
		return err
	}
	kept, err := trust.DecodeKept(text)
	if err != nil {
		_ = t.kept.trouble(ctx, "ignoring", err)
	}
	t.mount.SetSavedKept(text, kept)
	return nil
}

// syncKept writes the kept CAs if the mount has changed them. A host that has gone keeps none.
func (t *TrustRecord) syncKept(ctx context.Context) error {
	if err := t.recallKept(ctx); err != nil || t.mount.Source().Options().KeepRemovedCAs == 0 {
		return err
	}
	state := t.mount.State()
	if state.Noted == nil && !state.Removed {
		return nil
	}
	var text []byte
	if !state.Removed {
		text = state.Noted.EncodeKept()
	}
	var err error
	switch {
	case bytes.Equal(text, t.mount.SavedKept()):
	case text == nil:
		err = t.kept.delete(ctx)
	default:
		err = t.kept.storePublic(ctx, text)
	}
	if err == nil {
		t.mount.SetSavedKept(text, trust.Stored{})
	}
	return err
}

func (t *TrustRecord) panicked(err error) { t.mount.Panicked(err) }

func (t *TrustRecord) sync(ctx context.Context) error {
	t.syncing.Lock()
	defer t.syncing.Unlock()
	err := errors.Join(t.syncKept(ctx), t.merge(ctx))
	if ctx.Err() == nil {
		t.mount.SetStorageError(err)
	}
	return err
}

// merge writes under storage's lock, so that no replica's older list overwrites a later one.
func (t *TrustRecord) merge(ctx context.Context) error {
	if t.mount.State().Removed {
		return nil
	}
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

// merged returns the value to store, or nil if the stored one will do.
func (t *TrustRecord) merged(ctx context.Context) ([]byte, error) {
	text, stored, err := t.recall(ctx)
	served := t.mount.State().Noted
	if err != nil || served == nil {
		return nil, err
	}
	if next := served.Encode(stored, time.Now()); !bytes.Equal(next, text) {
		return append([]byte{}, next...), nil
	}
	return nil, nil
}
