package certfile

import (
	"crypto/x509"
	"runtime"
	"testing"
	"weak"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestPairKeepsNoParsedLeafAndCanParseItAgain(t *testing.T) {
	cert := pki.NewCA("root").Leaf()
	leaf := pki.Must(x509.ParseCertificate(cert.Raw))
	pair, parsed := NewPair(cert.Key, leaf), weak.Make(leaf)
	runtime.GC()

	if parsed.Value() != nil {
		t.Error("the parsed leaf is still in memory")
	}
	if !pair.Leaf().Equal(cert.Certificate) {
		t.Error("the pair returns another leaf")
	}
}
