package trust

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Summarize describes CAs and their CRLs.
func Summarize(cas []*x509.Certificate, lists []*CRL) *status.Summary {
	s := new(status.Summary)
	for i, ca := range cas {
		s.CAs = append(s.CAs, certfile.Summarize(ca))
		if i == 0 || ca.NotBefore.Before(s.NotBefore) {
			s.NotBefore = ca.NotBefore
		}
		if ca.NotAfter.After(s.NotAfter) {
			s.NotAfter = ca.NotAfter
		}
	}
	for _, list := range lists {
		c := status.CRLSummary{Issuer: fault.Printable(list.Issuer), ThisUpdate: list.ThisUpdate, NextUpdate: list.NextUpdate, Revoked: list.Len()}
		if list.Number != nil {
			c.Number = list.Number.String()
		}
		s.CRLs = append(s.CRLs, c)
	}
	return s
}

// Beyond names the CAs that t has and other lacks. Either trust may be nil.
func (t *Trust) Beyond(other *Trust) []string {
	t, other = cmp.Or(t, new(Trust)), cmp.Or(other, new(Trust))
	return labels(slices.DeleteFunc(slices.Clone(t.CAs), other.has), slices.Concat(t.CAs, other.CAs))
}

// labels names CAs by their subjects. If a different CA in cas or others has the same subject, the
// label also has the start of the fingerprint.
func labels(cas, others []*x509.Certificate) (labels []string) {
	first, isShared := make(map[string]*x509.Certificate), make(map[string]bool)
	for _, ca := range slices.Concat(cas, others) {
		subject := ca.Subject.String()
		first[subject] = cmp.Or(first[subject], ca)
		isShared[subject] = isShared[subject] || !first[subject].Equal(ca)
	}
	for _, ca := range cas {
		label := fault.Brief(ca.Subject.String())
		if isShared[ca.Subject.String()] {
			sum := sha256.Sum256(ca.Raw)
			label += fmt.Sprintf(" (SHA-256 %x)", sum[:4])
		}
		labels = append(labels, label)
	}
	return labels
}
