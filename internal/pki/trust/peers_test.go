package trust

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"testing"

	cbasn1 "golang.org/x/crypto/cryptobyte/asn1"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestPeersMatch(t *testing.T) {
	for _, c := range []struct {
		pattern string
		tag     cbasn1.Tag
		name    string
		want    bool
	}{
		{"a.test", tagDNS, "A.Test", true},
		{"a.test", tagDNS, "b.a.test", false},
		{"a.test", tagDNS, "*.test", false},
		{"a.test", tagURI, "a.test", false},
		{"*.a.test", tagDNS, "b.a.test", true},
		{"*.a.test", tagDNS, "a.test", false},
		{"*.a.test", tagDNS, ".a.test", false},
		{"*.a.test", tagDNS, "c.b.a.test", false},
		{"*.a.test", tagDNS, "b.xa.test", false},
		{"10.0.0.1", tagIP, "\x0a\x00\x00\x01", true},
		{"10.0.0.1", tagIP, "\x0a\x00\x00\x02", false},
		{"10.0.0.1", tagDNS, "10.0.0.1", false},
		{"::1", tagIP, string(make([]byte, 15)) + "\x01", true},
		{"ann@a.test", tagEmail, "ann@A.test", true},
		{"ann@a.test", tagEmail, "Ann@a.test", false},
		{"ann@a.test", tagEmail, "ann@a.test@b.test", false},
		{"urn:device:7a", tagURI, "urn:device:7a", true},
		{"spiffe://td/web", tagURI, "spiffe://td/web", true},
		{"spiffe://td/web", tagURI, "SPIFFE://td/web", false},
		{"spiffe://td/web", tagURI, "spiffe://td/web#", false},
		{"spiffe://td/web", tagURI, "spiffe://td/web/x", false},
		{"spiffe://td/*", tagURI, "spiffe://td/ns/web", true},
		{"spiffe://td/*", tagURI, "spiffe://td.evil/web", false},
		{"spiffe://td/ns/*", tagURI, "spiffe://td/ns", false},
		{"spiffe://td/ns/*", tagURI, "spiffe://td/ns/", false},
		{"spiffe://td/ns/*", tagURI, "spiffe://td/ns2/web", false},
		{"spiffe://td/ns/*", tagURI, "spiffe://td/ns/../admin", false},
		{"https://a.test/x/*", tagURI, "https://a.test/x/y/z", true},
		{"https://a.test/x/*", tagURI, "https://a.test/x/%2e%2e/y", false},
		{"https://a.test/x/*", tagURI, "https://a.test/x/?y", false},
	} {
		t.Run(c.pattern+" "+c.name, func(t *testing.T) {
			names := pki.Must(asn1.Marshal([]asn1.RawValue{{FullBytes: append([]byte{byte(c.tag), byte(len(c.name))}, c.name...)}}))
			cert := &x509.Certificate{Extensions: []pkix.Extension{{Id: oidSubjectAltName, Value: names}}}
			if got := pki.Must(ParsePeers([]string{c.pattern})).match(cert); got != c.want {
				t.Errorf("got %t", got)
			}
		})
	}
}

func TestPatternThatCanMatchNothingIsRefused(t *testing.T) {
	for _, pattern := range []string{
		"", "*", "*.", "a*.test", "*.*.test", "a.test.", "a..test", "a.test,", "a.test:443", "bücher.test", "CN=ann", "DNS:a.test",
		"10.0.0.0/8", "10.0.0.256", "fe80::1%eth0", "[::1]", "fd00::/8", "*@a.test", "@a.test", "ann@", "URI:spiffe://td/web", "https:///*", "https://a.test/?q/*",
		"spiffe://*", "spiffe:///*", "spiffe://TD/web", "SPIFFE://td/web", "spiffe://td/web/", "spiffe://td/*/web", "spiffe://td/web*", "spiffe://td:80/web",
	} {
		t.Run(pattern, func(t *testing.T) {
			if _, err := ParsePeers([]string{pattern}); err == nil {
				t.Error("it was taken")
			}
		})
	}
}
