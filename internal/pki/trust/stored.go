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

// Stored are lists in force and kept CAs, as a restart or a reload hands them on.
type Stored struct {
	lists []list
	kept  []keptCA
}

// Adopted returns the lists of a mount that had the same bundle and other options.
func (t *Trust) Adopted() Stored {
	lists := slices.Clone(t.lists)
	for i := range lists {
		lists[i].adopted = true
	}
	return Stored{lists, t.kept}
}

// A ListID identifies a revocation list by its content.
type ListID [sha256.Size]byte

// Without leaves some lists out.
func (s Stored) Without(ids map[ListID]bool) Stored {
	return Stored{slices.DeleteFunc(slices.Clone(s.lists), func(l list) bool { return ids[l.id] }), s.kept}
}

// ListsBeyond returns the lists that the trust has and another lacks.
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

// With joins two sets.
func (s Stored) With(other Stored) Stored {
	return Stored{distinct(slices.Concat(s.lists, other.lists)), slices.Concat(s.kept, other.kept)}
}

// Encode returns, as PEM, the lists in force and those of stored that they do not
// replace, which another replica may have written. A signer follows its list.
func (t *Trust) Encode(stored Stored, now time.Time) (text []byte) {
	lists := t.settle(distinct(slices.Concat(t.lists, stored.lists)), now).lists
	slices.SortFunc(lists, func(a, b list) int { return bytes.Compare(a.id[:], b.id[:]) })
	for _, l := range lists {
		if l.damaged {
			continue
		}
		// The text before a block is no part of it, so openssl reads the value as it is.
		text = fmt.Appendf(text, "list %q %q %t\n%s", l.file, l.origin, l.adopted, pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: l.der}))
		if l.signer != nil {
			text = append(text, certfile.EncodeChain(l.signer, nil)...)
		}
	}
	return text
}

// Decode undoes Encode.
func Decode(text []byte) (s Stored, err error) {
	for len(text) > 0 {
		var l list
		line, _, _ := bytes.Cut(text, []byte("\n"))
		block, rest := pem.Decode(text)
		switch {
		case block == nil:
			err = errors.New("is cut short")
		case block.Type == "CERTIFICATE" && len(s.lists) > 0:
			err = s.lists[len(s.lists)-1].restoreSigner(block.Bytes)
		default:
			if _, err = fmt.Sscanf(string(line), "list %q %q %t", &l.file, &l.origin, &l.adopted); err == nil {
				l.CRL, err = parseCRL(block.Bytes)
			}
			s.lists = append(s.lists, l)
		}
		if err != nil {
			return Stored{}, err
		}
		text = rest
	}
	for i, l := range s.lists {
		if l.signer == nil {
			s.lists[i].origin = ""
		}
	}
	return s, nil
}

// restoreSigner leaves a list unproven if storage has damaged it, so that it lifts nothing.
func (e *list) restoreSigner(der []byte) error {
	signer, err := x509.ParseCertificate(der)
	if err == nil && e.signature.fits(signer) {
		e.signer = signer
	}
	return err
}
