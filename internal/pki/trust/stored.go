package trust

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// Stored are CRLs in force and kept CAs, as a restart or a reload hands them on.
type Stored struct {
	lists []list
	kept  []keptCA
}

// Adopted returns t's CRLs and kept CAs, for a new mount that has the same bundle and other
// options.
func (t *Trust) Adopted() Stored {
	lists := slices.Clone(t.lists)
	for i := range lists {
		lists[i].adopted = true
	}
	return Stored{lists, t.kept}
}

// A ListID identifies a CRL by its content.
type ListID [sha256.Size]byte

// Without leaves some CRLs out.
func (s Stored) Without(ids map[ListID]bool) Stored {
	return Stored{slices.DeleteFunc(slices.Clone(s.lists), func(l list) bool { return ids[l.id] }), s.kept}
}

// ListsBeyond returns the CRLs that t has and other lacks.
func (t *Trust) ListsBeyond(other *Trust) (ids []ListID) {
	for _, l := range t.lists {
		if !other.hasList(l) {
			ids = append(ids, l.id)
		}
	}
	return ids
}

func (t *Trust) hasList(l list) bool {
	return slices.ContainsFunc(t.byIssuer[l.issuer], func(known list) bool { return known.id == l.id })
}

// AllCRLs returns every CRL in force, also those that a later CRL claims to replace.
func (t *Trust) AllCRLs() []*CRL { return Stored{lists: t.lists}.CRLs() }

// With joins two sets.
func (s Stored) With(other Stored) Stored {
	return Stored{distinct(slices.Concat(s.lists, other.lists)), slices.Concat(s.kept, other.kept)}
}

// CRLs returns the CRLs, in no particular order.
func (s Stored) CRLs() (crls []*CRL) {
	for _, l := range s.lists {
		crls = append(crls, l.CRL)
	}
	return crls
}

// LargeCRLs returns the CRLs that Encode only refers to.
func (s Stored) LargeCRLs() []*CRL {
	return slices.DeleteFunc(s.CRLs(), func(crl *CRL) bool { return !crl.raw.isLarge })
}

// ToStore returns the CRLs in force, and the stored CRLs that they do not replace, which another
// replica may have written. The CRLs in leftOut cannot be stored, so they replace nothing.
func (t *Trust) ToStore(stored Stored, leftOut map[ListID]bool, now time.Time) Stored {
	all := Stored{lists: t.lists}.With(stored).Without(leftOut)
	lists := slices.DeleteFunc(t.settle(all.lists, now).lists, func(l list) bool { return l.damaged })
	slices.SortFunc(lists, func(a, b list) int { return bytes.Compare(a.id[:], b.id[:]) })
	return Stored{lists: lists}
}

// The stored text has one of these lines for each CRL: its file, the origin of its signer, and
// whether it was adopted. A small CRL follows its line as PEM, and a large CRL's line starts with
// its ID. The signer, if known, comes next as PEM. openssl skips the lines, so it can read the text.
const (
	smallLine   = "list %q %q %t\n"
	largePrefix = "large "
	largeLine   = largePrefix + "%x %q %q %t\n"
)

// Encode returns the text to store for the CRLs.
func (s Stored) Encode() (text []byte) {
	for _, l := range s.lists {
		if l.raw.isLarge {
			text = fmt.Appendf(text, largeLine, l.id[:], l.file, l.origin, l.adopted)
		} else {
			text = fmt.Appendf(text, smallLine, l.file, l.origin, l.adopted)
			text = append(text, pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: l.DER()})...)
		}
		if l.signer != nil {
			text = append(text, certfile.EncodeChain(l.signer, nil)...)
		}
	}
	return text
}

// LargeIDs returns the IDs of the large CRLs that a stored text refers to.
func LargeIDs(text []byte) (ids []ListID) {
	for line := range bytes.Lines(text) {
		if id, _, err := parseLargeLine(line); err == nil {
			ids = append(ids, id)
		}
	}
	return ids
}

func parseLargeLine(line []byte) (id ListID, l list, err error) {
	if !bytes.HasPrefix(line, []byte(largePrefix)) {
		return id, l, errNoLargeLine
	}
	var digest []byte
	if _, err = fmt.Sscanf(string(line), largeLine, &digest, &l.file, &l.origin, &l.adopted); err != nil || len(digest) != len(id) {
		return id, l, errNoLargeLine
	}
	return ListID(digest), l, nil
}

var errNoLargeLine = errors.New("is no reference to a large CRL")

// Decode undoes Encode. It also reads text that has large CRLs as PEM, as earlier releases
// wrote it. The CRLs in known are not parsed again, and a large CRL that known lacks is left out.
func Decode(text []byte, known map[ListID]*CRL) (s Stored, err error) {
	for len(text) > 0 {
		var l list
		if l, text, err = decodeCRL(text, known); err != nil {
			return Stored{}, err
		}
		if bytes.HasPrefix(text, []byte("-----BEGIN CERTIFICATE-----")) {
			if text, err = l.restoreSigner(text); err != nil {
				return Stored{}, err
			}
		}
		if l.signer == nil {
			l.origin = ""
		}
		if l.CRL != nil {
			s.lists = append(s.lists, l)
		}
	}
	return s, nil
}

// decodeCRL reads the first CRL of a stored text, up to its signer.
func decodeCRL(text []byte, known map[ListID]*CRL) (l list, rest []byte, err error) {
	line, rest, _ := bytes.Cut(text, []byte("\n"))
	if id, l, err := parseLargeLine(line); err == nil {
		l.CRL = known[id]
		return l, rest, nil
	}
	block, rest := pem.Decode(rest)
	if block == nil {
		return l, nil, errCutShort
	}
	if _, err := fmt.Sscanf(string(line), smallLine, &l.file, &l.origin, &l.adopted); err != nil {
		return l, nil, err
	}
	if l.CRL = known[sha256.Sum256(block.Bytes)]; l.CRL == nil {
		l.CRL, err = parseCRL(block.Bytes)
	}
	return l, rest, err
}

var errCutShort = errors.New("is cut short")

// restoreSigner reads the certificate at the start of text. If the signature does not match, storage
// has damaged the CRL. The CRL then stays unproven, so that it lifts no revocation.
func (e *list) restoreSigner(text []byte) (rest []byte, err error) {
	block, rest := pem.Decode(text)
	if block == nil {
		return nil, errCutShort
	}
	signer, err := x509.ParseCertificate(block.Bytes)
	if err == nil && e.CRL != nil && e.signature.fits(signer) {
		e.signer = signer
	}
	return rest, err
}
