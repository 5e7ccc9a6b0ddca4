package status

import (
	"crypto/x509"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A CRLSummary describes a revocation list.
type CRLSummary struct {
	Issuer     string    `json:"issuer"`
	Number     string    `json:"number,omitempty"`
	ThisUpdate time.Time `json:"this_update"`
	NextUpdate time.Time `json:"next_update,omitzero"`
	Revoked    int       `json:"revoked"`
}

// SummarizeTrust describes CAs and their revocation lists.
func SummarizeTrust(cas []*x509.Certificate, lists []*trust.CRL) *Summary {
	s := new(Summary)
	for i, ca := range cas {
		s.CAs = append(s.CAs, Summarize(ca))
		if i == 0 || ca.NotBefore.Before(s.NotBefore) {
			s.NotBefore = ca.NotBefore
		}
		if ca.NotAfter.After(s.NotAfter) {
			s.NotAfter = ca.NotAfter
		}
	}
	for _, list := range lists {
		c := CRLSummary{Issuer: fault.Printable(list.Issuer), ThisUpdate: list.ThisUpdate, NextUpdate: list.NextUpdate, Revoked: list.Len()}
		if list.Number != nil {
			c.Number = list.Number.String()
		}
		s.CRLs = append(s.CRLs, c)
	}
	return s
}
