package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// A large CRL is stored once, as DER, under certmount/v1/large-crls/<id>-<SHA-256 of the DER>.crl.
// The id is that of the crls value that refers to it. No other value refers to that key, so the
// lock of the crls value is enough to store and delete it safely.

var errLost = errors.New("storage has lost this CRL, and it is no longer on disk")

// large returns the value that holds a large CRL.
func (t *TrustRecord) large(id trust.ListID) value {
	v := t.value
	v.purpose, v.name = "large-crls", fmt.Sprintf("%s-%x.crl", strings.TrimSuffix(v.name, ".pem"), id[:])
	return v
}

// loadLarge loads the CRLs in ids that are not in known, and adds them to known. It returns an error
// only if storage failed.
func (t *TrustRecord) loadLarge(ctx context.Context, ids []trust.ListID, known map[trust.ListID]*trust.CRL) (unusable map[trust.ListID]error, err error) {
	unusable = make(map[trust.ListID]error)
	for _, id := range ids {
		if known[id] != nil {
			continue
		}
		v := t.large(id)
		der, loadErr := v.load(ctx)
		if loadErr != nil {
			err = loadErr
			continue
		}
		if crl, parseErr := trust.ParseLargeCRL(id, v.key(), der); parseErr != nil {
			unusable[id] = parseErr
		} else {
			known[id] = crl
		}
	}
	return unusable, err
}

// hasLarge reports whether the value refers to a large CRL, and this process has stored or read its DER.
func (t *TrustRecord) hasLarge(stored storedCRLs, crl *trust.CRL) bool {
	return slices.Contains(stored.large, crl.ID()) && slices.Contains(crl.StorageKeys(), t.large(crl.ID()).key())
}

// storeAllLarge stores the large CRLs that storage lacks, and returns all CRLs for the next value. It
// leaves out a CRL whose DER is neither in memory nor in storage, and reports that in lost.
func (t *TrustRecord) storeAllLarge(ctx context.Context, served *trust.Trust, stored storedCRLs) (next trust.Stored, lost, err error) {
	leftOut := make(map[trust.ListID]bool)
	for {
		next = served.ToStore(stored.crls, leftOut, time.Now())
		large := next.LargeCRLs()
		i := slices.IndexFunc(large, func(crl *trust.CRL) bool { return !t.hasLarge(stored, crl) })
		if i < 0 {
			return next, lost, nil
		}
		switch id, err := large[i].ID(), t.storeLarge(ctx, stored, large[i]); {
		case errors.Is(err, errLost):
			leftOut[id], lost = true, err
		case err != nil:
			return trust.Stored{}, nil, err
		default:
			stored.large = append(slices.Clip(stored.large), id)
		}
	}
}

// storeLarge makes sure that storage has the DER of a CRL.
func (t *TrustRecord) storeLarge(ctx context.Context, stored storedCRLs, crl *trust.CRL) error {
	id, v := crl.ID(), t.large(crl.ID())
	if slices.Contains(stored.large, id) {
		// Another process has stored the CRL. It is written again only if that copy is unusable.
		if der, err := v.load(ctx); err == nil && id.Identifies(der) {
			crl.NoteStored(v.key())
			return nil
		}
	}
	der, err := t.findDER(ctx, crl)
	if err != nil {
		return v.trouble(ctx, "storing", err)
	}
	if !slices.Contains(t.maybeUnused, id) {
		t.maybeUnused = append(t.maybeUnused, id)
	}
	if err := v.store(ctx, der); err != nil {
		return err
	}
	crl.NoteStored(v.key())
	return nil
}

// findDER returns a CRL's DER, loading it from storage if it is no longer in memory. The DER may be
// stored under a key from the mount's earlier options.
func (t *TrustRecord) findDER(ctx context.Context, crl *trust.CRL) ([]byte, error) {
	if der := crl.DER(); der != nil {
		return der, nil
	}
	for _, key := range crl.StorageKeys() {
		if der, err := t.value.keeper.load(ctx, key); err != nil || crl.ID().Identifies(der) {
			return der, err
		}
	}
	return nil, errLost
}

// deleteUnused deletes the large CRLs that the new value does not refer to. A failed deletion
// is tried again at the next sync.
func (t *TrustRecord) deleteUnused(ctx context.Context, before storedCRLs, next trust.Stored) (err error) {
	candidates := slices.Concat(t.maybeUnused, before.large)
	t.maybeUnused = nil
	handled := make(map[trust.ListID]bool)
	for _, crl := range next.LargeCRLs() {
		handled[crl.ID()] = true
	}
	for _, id := range candidates {
		if handled[id] {
			continue
		}
		handled[id] = true
		if deleteErr := t.large(id).delete(ctx); deleteErr != nil {
			t.maybeUnused, err = append(t.maybeUnused, id), deleteErr
		}
	}
	return err
}
