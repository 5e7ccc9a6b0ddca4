package trust

import (
	"cmp"
	"crypto/x509"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Summarize describes CAs and their revocation lists.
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

// Beyond returns the subjects of the CAs that another trust lacks. Either may be nil.
func (t *Trust) Beyond(other *Trust) (subjects []string) {
	for _, ca := range cmp.Or(t, new(Trust)).CAs {
		if other == nil || !other.has(ca) {
			subjects = append(subjects, fault.Brief(ca.Subject.String()))
		}
	}
	return subjects
}
