package certfile

import (
	"bytes"
	"crypto/x509"
	"slices"

	"github.com/certmount/caddy-certmount/internal/fault"
)

// A Bundle is a set of trusted CAs. It never changes.
type Bundle struct {
	// CAs are sorted and distinct, so that their order in a file means nothing.
	CAs []*x509.Certificate
	// HasCRLs is set if the file also holds revocation lists.
	HasCRLs bool
	Repairs []string
}

// ParseBundle reads every CA of a file, or none.
func ParseBundle(file File) (*Bundle, *fault.Fault) {
	doc, f := decode(file)
	if f != nil {
		return nil, f
	}
	bundle := &Bundle{Repairs: repairNotes(file.Name, doc.repairs)}
	o := newOpener(nil)
	for i, b := range doc.blocks {
		switch b.kind {
		case kindCertificate:
			cert, f := parseCertificate(file.Name, i+1, b.der)
			if f != nil {
				return nil, f
			}
			bundle.CAs = append(bundle.CAs, cert)
		case kindKeystore:
			certs, f := o.trustStore(file.Name, b)
			if f != nil {
				return nil, f
			}
			bundle.CAs = append(bundle.CAs, certs...)
		case kindCRL:
			bundle.HasCRLs = true
		}
	}
	if len(bundle.CAs) == 0 {
		return nil, doc.lacks(file.Name, kindCertificate)
	}
	slices.SortFunc(bundle.CAs, func(a, b *x509.Certificate) int { return bytes.Compare(a.Raw, b.Raw) })
	bundle.CAs = slices.CompactFunc(bundle.CAs, (*x509.Certificate).Equal)
	return bundle, nil
}
