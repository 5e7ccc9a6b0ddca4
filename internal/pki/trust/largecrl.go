package trust

import (
	"crypto/sha256"
	"errors"
	"slices"
	"sync"
)

// This file is about CRLs that are stored under a key of their own. Their DER is only
// needed for storing them, so it can leave memory once storage has it.

// largeCRLSize is the size of DER above which a CRL is stored under a key of its own.
const largeCRLSize = 256 << 10

// A rawCRL is the DER of a CRL, and the places in storage that are known to have it.
type rawCRL struct {
	isLarge bool

	mu sync.Mutex
	// der is nil once it has been released.
	der         []byte
	storageKeys []string
}

// ID returns the SHA-256 of the CRL's DER.
func (l *CRL) ID() ListID { return l.id }

// DER returns nil if the CRL's DER has been released. StorageKeys then says where to find it.
func (l *CRL) DER() []byte {
	l.raw.mu.Lock()
	defer l.raw.mu.Unlock()
	return l.raw.der
}

// StorageKeys returns the keys under which the CRL's DER has been stored or found.
func (l *CRL) StorageKeys() []string {
	l.raw.mu.Lock()
	defer l.raw.mu.Unlock()
	return slices.Clone(l.raw.storageKeys)
}

// NoteStored records that storage has the CRL's DER under a key.
func (l *CRL) NoteStored(key string) {
	l.raw.mu.Lock()
	defer l.raw.mu.Unlock()
	if !slices.Contains(l.raw.storageKeys, key) {
		l.raw.storageKeys = append(l.raw.storageKeys, key)
	}
}

// releaseDER frees the DER of a large CRL that storage has. It keeps the DER if the
// signature refers to it anyway.
func (l *CRL) releaseDER() {
	l.raw.mu.Lock()
	defer l.raw.mu.Unlock()
	if l.raw.isLarge && len(l.raw.storageKeys) > 0 && l.signature.isCheckedByDigest() {
		l.raw.der = nil
	}
}

// ReleaseStoredDER frees the DER of the large CRLs that storage has and the disk no longer has.
// A CRL that is on disk keeps its DER, so that it can be stored again if storage loses it.
func (t *Trust) ReleaseStoredDER() {
	for _, l := range t.lists {
		if !l.onDisk {
			l.releaseDER()
		}
	}
}

// Identifies reports whether der is the DER of the CRL that has this ID.
func (id ListID) Identifies(der []byte) bool { return sha256.Sum256(der) == id }

// ParseLargeCRL parses the DER that was loaded from a key in storage, and releases that DER.
func ParseLargeCRL(id ListID, key string, der []byte) (*CRL, error) {
	if !id.Identifies(der) {
		return nil, errors.New("is missing or damaged")
	}
	crl, err := parseCRL(der)
	if err != nil {
		return nil, err
	}
	crl.NoteStored(key)
	crl.releaseDER()
	return crl, nil
}
