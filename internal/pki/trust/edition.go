package trust

import (
	"bytes"
	"crypto/x509"
)

// An edition is a list in force, with what the bundle has proven about it.
type edition struct {
	*CRL
	// file is where the list was last seen.
	file string
	// signer is the CA that signed the list, if it is or was in the bundle.
	signer *x509.Certificate
	// signerChain is the signer and its issuers, as far as any bundle has had them.
	signerChain []*x509.Certificate
	// damaged is set if the signature does not fit the CA that the list names.
	// Such a list still revokes while it is on disk, and lifts nothing.
	damaged bool
	// foundLate is set if that showed only when the CA joined the bundle. Good
	// editions may have been dropped for this one, so it stays until it is replaced.
	foundLate bool
	// adopted is set for a list that was read only under earlier options.
	adopted bool
	// baseless is set for a delta whose complete list is not in force.
	baseless bool
	// latest is set if the list is undamaged, and none claims to replace it.
	latest bool
}

// equal leaves out the file, which bears on no peer.
func (e edition) equal(other edition) bool {
	return e.id == other.id && e.signer.Equal(other.signer) &&
		e.damaged == other.damaged && e.adopted == other.adopted && e.baseless == other.baseless && e.latest == other.latest
}

// sameScope reports whether two lists speak of the same certificates, going by names.
func (e edition) sameScope(other edition) bool {
	return e.issuer == other.issuer && e.scope.key == other.scope.key
}

// sameSeries also asks for the same key. Many CAs keep one list for each of
// their keys, so the list of one key must not lift what another's revokes.
func (e edition) sameSeries(other edition) bool {
	switch {
	case !e.sameScope(other):
		return false
	case e.signer != nil && other.signer != nil:
		return sameKey(e.signer, other.signer)
	}
	return len(e.keyID) == 0 || len(other.keyID) == 0 || bytes.Equal(e.keyID, other.keyID)
}

// compare orders two lists by number and by date. A missing number agrees with the date.
func (e edition) compare(other edition) (byNumber, byDate int) {
	byDate = e.ThisUpdate.Compare(other.ThisUpdate)
	if e.Number == nil || other.Number == nil {
		return byDate, byDate
	}
	return e.Number.Cmp(other.Number), byDate
}

func (e edition) laterThan(other edition) bool {
	byNumber, byDate := e.compare(other)
	return byNumber+byDate > 0
}

// contradicts reports whether number and date disagree on which list is later.
func (e edition) contradicts(other edition) bool {
	byNumber, byDate := e.compare(other)
	return byNumber*byDate < 0 && e.sameSeries(other) && (e.base == nil) == (other.base == nil)
}

// replaces reports whether e claims to make old needless.
func (e edition) replaces(old edition) bool {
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
	return old.base != nil && e.laterThan(old) && (!e.baseless || e.base.Cmp(old.base) <= 0)
}

// buildsOn reports whether e is a delta that may be combined with a complete
// list (RFC 5280 §5.2.4).
func (e edition) buildsOn(complete edition) bool {
	return e.base != nil && complete.base == nil && !e.damaged && e.sameSeries(complete) &&
		e.Number != nil && complete.Number != nil && complete.Number.Cmp(e.base) >= 0 && e.laterThan(complete)
}

// sharesSigner reports whether the key that signed e also stands behind old.
func (e edition) sharesSigner(old edition, signer *x509.Certificate) bool {
	if old.signer != nil {
		return sameKey(old.signer, signer)
	}
	return len(old.keyID) > 0 && bytes.Equal(e.keyID, old.keyID) || old.signature.fits(signer)
}
