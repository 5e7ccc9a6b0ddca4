package trust

import (
	"bytes"
	"crypto/x509"
)

// A list is a CRL in force, with what is known of its signer.
type list struct {
	*CRL
	// file is where it was last seen, and onDisk is set while it is there.
	file   string
	onDisk bool
	// signer is nil, and origin empty, until a certificate proves the list or shows it to be damaged.
	signer  *x509.Certificate
	origin  origin
	damaged bool
	// adopted is set for a list that was read only under earlier options.
	adopted bool
	// stray is set for a list that has left the disk and has no signer under the current CAs.
	// Nobody is expected to publish it again.
	stray bool
}

// An origin says how a list's signer is known.
type origin string

const (
	bundled   origin = "bundled"
	presented origin = "presented"
	// departed is a CA that is no longer trusted. Peers may still bring it, cross-signed.
	departed origin = "departed"
)

func (e list) proven() bool { return e.signer != nil && !e.damaged }

// equal leaves out the file, which bears on no peer.
func (e list) equal(other list) bool {
	sameProof := e.signer.Equal(other.signer) && e.origin == other.origin && e.damaged == other.damaged
	return e.id == other.id && sameProof && e.onDisk == other.onDisk && e.stray == other.stray
}

// sameScope reports whether two lists speak of the same certificates, going by names.
func (e list) sameScope(other list) bool {
	return e.issuer == other.issuer && e.scope.key == other.scope.key
}

// sameSeries also asks for the same key. Many CAs keep one list for each of
// their keys, so the list of one key must not lift what another's revokes.
func (e list) sameSeries(other list) bool {
	switch {
	case !e.sameScope(other):
		return false
	case e.signer != nil && other.signer != nil:
		return sameKey(e.signer, other.signer)
	}
	return len(e.keyID) == 0 || len(other.keyID) == 0 || bytes.Equal(e.keyID, other.keyID)
}

// compare orders two lists by number and by date. A missing number agrees with the date.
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

// contradicts reports whether number and date disagree on which list is later.
func (e list) contradicts(other list) bool {
	byNumber, byDate := e.compare(other)
	return byNumber*byDate < 0 && e.sameSeries(other) && (e.base == nil) == (other.base == nil)
}

// supersedes reports whether e claims to make old needless.
func (e list) supersedes(old list) bool {
	switch {
	case e.damaged || !e.sameSeries(old):
		return false
	case e.base == nil && old.base != nil:
		// A complete list shares its number with the delta that is issued with it.
		byNumber, byDate := e.compare(old)
		return byNumber >= 0 && byDate >= 0
	case e.base == nil:
		return e.laterThan(old)
	}
	// A delta on a later base leaves out what that base has taken in.
	return old.base != nil && e.laterThan(old) && e.base.Cmp(old.base) <= 0
}

// buildsOn reports whether e is a delta that may be combined with a complete
// list (RFC 5280 §5.2.4).
func (e list) buildsOn(complete list) bool {
	return e.base != nil && complete.base == nil && !e.damaged && e.sameSeries(complete) &&
		e.Number != nil && complete.Number != nil && complete.Number.Cmp(e.base) >= 0 && e.laterThan(complete)
}
