package status

import (
	"time"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Summary describes a certificate or a CA bundle. For a bundle, NotBefore is the earliest among
// its CAs, and NotAfter is the latest.
type Summary struct {
	Serial    string    `json:"serial,omitempty"`
	SHA256    string    `json:"sha256,omitempty"`
	Subject   string    `json:"subject,omitempty"`
	Names     []string  `json:"names,omitempty"`
	Issuer    string    `json:"issuer,omitempty"`
	KeyType   string    `json:"key_type,omitempty"`
	NotBefore time.Time `json:"not_before,omitzero"`
	NotAfter  time.Time `json:"not_after,omitzero"`
	// Temporary marks cert-manager's placeholder.
	Temporary bool `json:"temporary,omitempty"`
	// KeptUntil is set for a CA that was removed from its bundle, and that keep_removed_cas keeps
	// trusted until this time.
	KeptUntil time.Time `json:"kept_until,omitzero"`
	// Chain has the subjects of the certificates sent after the leaf.
	Chain []string `json:"chain,omitempty"`

	CAs  []*Summary   `json:"cas,omitempty"`
	CRLs []CRLSummary `json:"crls,omitempty"`
}

// Printable returns a copy of the texts with their control characters escaped.
func Printable(texts []string) []string {
	out := make([]string, len(texts))
	for i, text := range texts {
		out[i] = fault.Printable(text)
	}
	return out
}

// A CRLSummary describes a CRL.
type CRLSummary struct {
	Issuer     string    `json:"issuer"`
	Number     string    `json:"number,omitempty"`
	ThisUpdate time.Time `json:"this_update"`
	NextUpdate time.Time `json:"next_update,omitzero"`
	Revoked    int       `json:"revoked"`
}
