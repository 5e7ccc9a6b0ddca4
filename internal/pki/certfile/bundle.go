package certfile

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"slices"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Bundle is a set of trusted CAs. It never changes.
type Bundle struct {
	// CAs are sorted and distinct, so that their order in a file means nothing. If the file's
	// trust settings reject a CA for servers or for clients, the CA's ExtKeyUsage has only the
	// other purpose.
	CAs []*x509.Certificate
	// HasCRLs is set if the file also holds CRLs.
	HasCRLs bool
	// Repairs are warnings about the file, including any certificates that were skipped.
	Repairs []string
}

// ParseBundle reads the CAs of a file. It skips an undamaged certificate that Go cannot use. Any
// damage makes it refuse the whole file.
func ParseBundle(file File) (*Bundle, *fault.Fault) {
	doc, f := decode(file)
	if f != nil {
		return nil, f
	}
	var (
		bundle   = &Bundle{Repairs: repairNotes(file.Name, doc.repairs), HasCRLs: doc.holds(kindCRL)}
		o        = newOpener(nil)
		rejected = make(map[string]purposes) // by DER: a rejection also holds for a plain copy
		skipped  []*fault.Fault
	)
	for i, b := range doc.blocks {
		switch b.kind {
		case kindCertificate:
			cert, err := parseCertificate(i+1, b.der)
			if isUnusable(err) {
				skipped = append(skipped, Malformed(file.Name, err))
				continue
			}
			if err != nil {
				return nil, Malformed(file.Name, err)
			}
			bundle.CAs = append(bundle.CAs, cert)
			if b.rejected != 0 {
				rejected[string(b.der)] |= b.rejected
			}
		case kindKeystore:
			certs, f := o.trustStore(file.Name, b)
			if f != nil {
				return nil, f
			}
			bundle.CAs = append(bundle.CAs, certs...)
		}
	}
	slices.SortFunc(bundle.CAs, func(a, b *x509.Certificate) int { return bytes.Compare(a.Raw, b.Raw) })
	bundle.CAs = slices.CompactFunc(bundle.CAs, (*x509.Certificate).Equal)
	switch {
	case len(bundle.CAs) == 0 && len(skipped) > 0:
		return nil, skipped[0]
	case len(bundle.CAs) == 0:
		return nil, doc.lacks(file.Name, kindCertificate)
	case len(skipped) > 0:
		bundle.Repairs = append(bundle.Repairs, fmt.Sprintf("skipped %d of the certificates in %s: %s", len(skipped), file.Name, skipped[0].Cause))
	}

	for i, ca := range bundle.CAs {
		bundle.CAs[i] = restrict(ca, rejected[string(ca.Raw)])
	}
	bundle.CAs = slices.DeleteFunc(bundle.CAs, func(ca *x509.Certificate) bool { return ca == nil })
	if len(bundle.CAs) == 0 {
		return nil, fault.New(fault.Malformed, file.Name, "its trust settings reject every CA in it for TLS").Fix("supply a CA to trust")
	}
	return bundle, nil
}
