package certfile

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/hex"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Summarize describes a certificate, which may be nil.
func Summarize(cert *x509.Certificate) *status.Summary {
	if cert == nil {
		return nil
	}
	sum := sha256.Sum256(cert.Raw)
	return &status.Summary{
		Serial:    fault.Brief(cert.SerialNumber.Text(16)),
		SHA256:    hex.EncodeToString(sum[:]),
		Subject:   fault.Brief(cert.Subject.String()),
		Names:     brief(Names(cert)),
		Issuer:    fault.Brief(cert.Issuer.String()),
		KeyType:   KeyType(cert),
		NotBefore: cert.NotBefore,
		NotAfter:  cert.NotAfter,
		Temporary: IsTemporary(cert),
	}
}

// IsTemporary reports whether a certificate is cert-manager's placeholder.
func IsTemporary(cert *x509.Certificate) bool { return cert.Issuer.CommonName == "cert-manager.local" }

// SummarizePair describes a pair, which may be nil.
func SummarizePair(pair *Pair) *status.Summary {
	if pair == nil {
		return nil
	}
	s := Summarize(pair.Leaf())
	s.Chain = brief(pair.ExtraSubjects())
	return s
}

func brief(texts []string) []string {
	for i, text := range texts {
		texts[i] = fault.Brief(text)
	}
	return texts
}
