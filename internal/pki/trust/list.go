package trust

import (
	"bytes"
	"crypto/x509"
)

// A list is a CRL in force, with what is known of its signer.
type list struct {
	*CRL
	// file is where the CRL was last seen, and onDisk is set while the CRL is still there.
	file   string
	onDisk bool
	// signer is nil, and origin empty, until the signer's certificate is found. damaged is set if the
	// CRL names that signer but the signature does not match.
	signer  *x509.Certificate
	origin  origin
	damaged bool
	// adopted is set for a CRL that was taken over from a mount with other options, and that this
	// mount has not read from disk.
	adopted bool
	// stray is set for a CRL that has left the disk and whose signer does not chain to the current
	// CAs. Nobody is expected to publish that CRL again.
	stray bool
}

// An origin says how a CRL's signer is known.
type origin string

const (
	bundled   origin = "bundled"
	presented origin = "presented"
	// departed is a CA that has left the bundle. Peers may still present it, cross-signed.
	departed origin = "departed"
)

func (e list) proven() bool { return e.signer != nil && !e.damaged }

// equal ignores the name of the file, which affects no verdict.
func (e list) equal(other list) bool {
	sameProof := e.signer.Equal(other.signer) && e.origin == other.origin && e.damaged == other.damaged
	samePresence := e.onDisk == other.onDisk && e.stray == other.stray
	return e.id == other.id && sameProof && samePresence
}

// sameScope reports whether two CRLs have the same issuer name and cover the same certificates.
func (e list) sameScope(other list) bool {
	return e.issuer == other.issuer && e.scope.key == other.scope.key
}

// sameSeries is sameScope for CRLs that are also signed by the same key. Many CAs keep one CRL for
// each of their keys, so the CRL of one key must not lift the revocations of another key.
func (e list) sameSeries(other list) bool {
	switch {
	case !e.sameScope(other):
		return false
	case e.signer != nil && other.signer != nil:
		return sameKey(e.signer, other.signer)
	}
	return len(e.keyID) == 0 || len(other.keyID) == 0 || bytes.Equal(e.keyID, other.keyID)
}

// compare orders two CRLs by number and by date. If either has no number, both results go by the
// date.
func (e list) compare(other list) (byNumber, byDate int) {
	byDate = e.ThisUpdate.Compare(other.ThisUpdate)
	if e.Number == nil || other.Number == nil {
		return byDate, byDate
	}
	return e.Number.Cmp(other.Number), byDate
}

func (e list) laterThan(other list) bool {
	byNumber, byDate := e.compare(other)
	return byNumber+byDate > 0
}

// contradicts reports whether number and date disagree on which CRL is later.
func (e list) contradicts(other list) bool {
	byNumber, byDate := e.compare(other)
	return byNumber*byDate < 0 && e.sameSeries(other) && (e.base == nil) == (other.base == nil)
}

// supersedes reports whether e claims to replace old. It does not ask whether e is proven.
func (e list) supersedes(old list) bool {
	switch {
	case e.damaged || !e.sameSeries(old):
		return false
	case e.base == nil && old.base != nil:
		// A complete CRL shares its number with the delta that is issued with it.
		byNumber, byDate := e.compare(old)
		return byNumber >= 0 && byDate >= 0
	case e.base == nil:
		return e.laterThan(old)
	}
	// A delta on a later base omits the entries that moved into that base, so it cannot replace old.
	return old.base != nil && e.laterThan(old) && e.base.Cmp(old.base) <= 0
}

// buildsOn reports whether e is a delta that may be combined with a complete
// CRL (RFC 5280 §5.2.4).
func (e list) buildsOn(complete list) bool {
	isDeltaAndComplete := e.base != nil && complete.base == nil
	areNumbered := e.Number != nil && complete.Number != nil
	if !isDeltaAndComplete || !areNumbered || e.damaged {
		return false
	}
	return e.sameSeries(complete) && complete.Number.Cmp(e.base) >= 0 && e.laterThan(complete)
}
