package status

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Summary describes a certificate, or a trust bundle. A bundle's dates run
// from its first CA's start to its last CA's end.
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
	// Chain has the subjects of the certificates sent after the leaf.
	Chain []string `json:"chain,omitempty"`

	CAs  []*Summary   `json:"cas,omitempty"`
	CRLs []CRLSummary `json:"crls,omitempty"`
}

// Summarize describes a certificate, which may be nil.
func Summarize(cert *x509.Certificate) *Summary {
	if cert == nil {
		return nil
	}
	sum := sha256.Sum256(cert.Raw)
	return &Summary{
		Serial:    cert.SerialNumber.Text(16),
		SHA256:    hex.EncodeToString(sum[:]),
		Subject:   fault.Printable(cert.Subject.String()),
		Names:     Printable(certfile.Names(cert)),
		Issuer:    fault.Printable(cert.Issuer.String()),
		KeyType:   certfile.KeyType(cert),
		NotBefore: cert.NotBefore,
		NotAfter:  cert.NotAfter,
		Temporary: IsTemporary(cert),
	}
}

// IsTemporary reports whether a certificate is cert-manager's placeholder.
func IsTemporary(cert *x509.Certificate) bool { return cert.Issuer.CommonName == "cert-manager.local" }

// SummarizePair describes a pair, which may be nil.
func SummarizePair(pair *certfile.Pair) *Summary {
	if pair == nil {
		return nil
	}
	s := Summarize(pair.Leaf())
	s.Chain = Printable(pair.ExtraSubjects())
	return s
}

// Printable returns a copy of the texts with their control characters escaped.
func Printable(texts []string) []string {
	out := make([]string, len(texts))
	for i, text := range texts {
		out[i] = fault.Printable(text)
	}
	return out
}
