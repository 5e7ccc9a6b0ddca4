package store

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A TrustRecord is what is stored of a trust mount: the CRLs in force with their signers,
// and the CAs that keep_removed_cas keeps.
type TrustRecord struct {
	value, kept value
	mount       *mount.Trust

	// syncing keeps the keeper's writes and accept's writes in order. It guards the fields below.
	syncing sync.Mutex
	// lastStored are the CRLs that the value had when it was last loaded or stored. It spares
	// loading a large CRL again after the mount has replaced it.
	lastStored []*trust.CRL
	// maybeUnused are the large CRLs that may be in storage although the value does not refer to them.
	maybeUnused []trust.ListID
}

func (k *Keeper) trust(m *mount.Trust) *TrustRecord {
	o := m.Source().Options()
	return &TrustRecord{
		value: k.value("crls", m.Path(), append([]string{o.Bundle, o.CRL}, o.MorePaths...)...),
		kept:  k.value("kept", m.Path(), append([]string{o.Bundle}, o.MorePaths...)...),
		mount: m,
	}
}

// storedCRLs is what a mount's crls value holds.
type storedCRLs struct {
	text []byte
	// crls leaves out the CRLs that accept has dropped.
	crls trust.Stored
	// large are the CRLs that text refers to.
	large []trust.ListID
	// unusable has the error of each large CRL that is missing or damaged.
	unusable map[trust.ListID]error
}

// recall loads the stored CRLs and puts them in force. If storage fails for a large CRL,
// the other CRLs still come into force.
func (t *TrustRecord) recall(ctx context.Context) (storedCRLs, error) {
	text, err := t.value.loadPublic(ctx)
	if err != nil {
		return storedCRLs{}, err
	}
	known := make(map[trust.ListID]*trust.CRL)
	for _, crl := range slices.Concat(t.lastStored, t.mount.KnownCRLs()) {
		known[crl.ID()] = crl
	}
	stored := storedCRLs{text: text, large: trust.LargeIDs(text)}
	stored.unusable, err = t.loadLarge(ctx, stored.large, known)
	decoded, decodeErr := trust.Decode(text, known)
	if decodeErr != nil {
		_ = t.value.trouble(ctx, "ignoring", decodeErr)
	}
	t.lastStored = decoded.CRLs()
	stored.crls = t.mount.Recall(decoded)
	return stored, err
}

// recallKept loads the kept CAs, unless they are loaded already or keep_removed_cas is not set.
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

// syncKept writes the kept CAs if the mount has changed them. It deletes them if the host was removed.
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

// merge adds the mount's CRLs to the stored CRLs. It writes under storage's lock, so that one replica's
// older CRL cannot overwrite another replica's newer CRL.
func (t *TrustRecord) merge(ctx context.Context) error {
	if t.mount.State().Removed {
		return nil
	}
	stored, err := t.recall(ctx)
	served := t.mount.State().Noted
	if err != nil || served == nil {
		return err
	}
	if !t.isUpToDate(stored, served.ToStore(stored.crls, nil, time.Now())) {
		err = t.value.update(ctx, func() error { return t.write(ctx) })
	}
	served.ReleaseStoredDER()
	return err
}

func (t *TrustRecord) isUpToDate(stored storedCRLs, next trust.Stored) bool {
	needsStoring := func(crl *trust.CRL) bool { return !t.hasLarge(stored, crl) }
	return bytes.Equal(next.Encode(), stored.text) && !slices.ContainsFunc(next.LargeCRLs(), needsStoring) && len(t.maybeUnused) == 0
}

// write stores the large CRLs, then the value that refers to them, and then deletes the unused large
// CRLs. So even if it is interrupted, the value refers only to CRLs that exist. The caller holds
// storage's lock.
func (t *TrustRecord) write(ctx context.Context) error {
	stored, err := t.recall(ctx) // another replica may have written since the last load
	served := t.mount.State().Noted
	if err != nil || served == nil {
		return err
	}
	// Some modules report an outage as a missing key. But storage has just granted a lock, so it works
	// and these CRLs are really gone. The new value leaves them out.
	for id, err := range stored.unusable {
		_ = t.large(id).trouble(ctx, "ignoring", err)
	}
	next, lost, err := t.storeAllLarge(ctx, served, stored)
	if err != nil {
		return err
	}
	text, format := next.Encode(), plainFormat
	if len(next.LargeCRLs()) > 0 {
		format = largeCRLsFormat
	}
	if !bytes.Equal(text, stored.text) {
		if err := t.value.storeInFormat(ctx, format, text); err != nil {
			return err
		}
	}
	t.lastStored = next.CRLs()
	return errors.Join(lost, t.deleteUnused(ctx, stored, next))
}
