package store

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A TrustRecord is what is stored of a trust mount: the lists in force, and their signers.
type TrustRecord struct {
	value value
	mount *mount.Trust
	// syncing keeps the keeper's writes and those of accept in order.
	syncing sync.Mutex
}

// Trust returns the record of a mount.
func (k *Keeper) Trust(m *mount.Trust) *TrustRecord {
	o := m.Source().Options()
	return &TrustRecord{value: k.value("crls", m.Path(), append([]string{o.Bundle, o.CRL}, o.MorePaths...)...), mount: m}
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

// Prepare gives a mount its stored lists before it starts.
func (t *TrustRecord) Prepare(ctx context.Context) {
	if !t.mount.HasRecalled() {
		_, _, err := t.recall(ctx)
		t.mount.SetStorageError(err)
	}
}

// Follow has the keeper store the changes of the mount, and read its lists again now and
// then. Another replica may have stored a later list, and some modules report an outage
// as a value that does not exist.
func (t *TrustRecord) Follow() { t.value.keeper.add(t).rereads = true }

func (t *TrustRecord) follow(_ context.Context, changed func()) (cancel func()) {
	return t.mount.Source().Subscribe(func(old, next *mount.TrustState) {
		if next.Noted != old.Noted {
			changed()
		}
	})
}

func (t *TrustRecord) panicked(err error) { t.mount.Panicked(err) }

func (t *TrustRecord) sync(ctx context.Context) error {
	t.syncing.Lock()
	defer t.syncing.Unlock()
	err := t.merge(ctx)
	if ctx.Err() == nil {
		t.mount.SetStorageError(err)
	}
	return err
}

// merge writes under storage's lock, so that no replica's older list overwrites a later one.
func (t *TrustRecord) merge(ctx context.Context) error {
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

// AcceptTrust is [mount.Trust.Accept], and also brings storage up to date. If only that
// fails, the error wraps ErrNotStored.
func (k *Keeper) AcceptTrust(ctx context.Context, m *mount.Trust) error {
	j := k.jobFor(func(r record) bool {
		t, ok := r.(*TrustRecord)
		return ok && t.mount == m
	})
	if j == nil {
		return m.Accept()
	}
	t := j.record.(*TrustRecord)
	_, _, _ = t.recall(ctx) // so that a list which only storage has is forgotten too
	if err := m.Accept(); err != nil {
		return err
	}
	defer k.changed(j) // so that a failed write is tried again
	if err := t.sync(ctx); err != nil {
		return fmt.Errorf("%w: %w", ErrNotStored, err)
	}
	return nil
}
