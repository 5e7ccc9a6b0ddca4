package trust

import (
	"crypto/sha256"
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"math/big"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// billing has a value for each kind of pattern.
var billing = root.Leaf(pki.Names("Billing.test", "10.0.0.7", "spiffe://td/ns/billing"), func(c *pki.Cert) {
	c.Subject = pkix.Name{CommonName: "Büro #1", Organization: []string{"corp"}, OrganizationalUnit: []string{"payments", "night shift"}}
	c.SerialNumber, c.EmailAddresses = big.NewInt(0x0a009f94), []string{"ann@corp.test"}
})

func TestPatternsForSubjectSerialAndKey(t *testing.T) {
	key, fingerprint := sha256.Sum256(billing.RawSubjectPublicKeyInfo), sha256.Sum256(billing.Raw)
	for name, test := range map[string]struct {
		pattern string
		want    bool
	}{
		"the common name":              {"cn:Büro #1", true},
		"the prefix in capitals":       {"CN:Büro #1", true},
		"the common name in lowercase": {"cn:büro #1", false},
		"a part of the common name":    {"cn:Büro", false},
		"a unit as the common name":    {"cn:payments", false},
		"a DNS name as common name":    {"cn:Billing.test", false},
		"the issuer's common name":     {"cn:root", false},

		"one unit":                  {"ou:payments", true},
		"another unit":              {"Ou:night shift", true},
		"a unit in capitals":        {"ou:Payments", false},
		"the organization":          {"ou:corp", false},
		"the common name as a unit": {"ou:Büro #1", false},

		"the serial as status prints it":  {"serial:a009f94", true},
		"the serial as openssl prints it": {"SERIAL:0A009F94", true},
		"the serial with colons":          {"serial:00:0a:00:9f:94", true},
		"the serial with trailing zeros":  {"serial:a009f9400", false},
		"the serial without inner zeros":  {"serial:a9f94", false},
		"the serial in decimal":           {fmt.Sprint("serial:", 0x0a009f94), false},
		"the serial zero":                 {"serial:00", false},

		"the key in base64":       {"spki:" + base64.StdEncoding.EncodeToString(key[:]), true},
		"the key without padding": {"spki:" + base64.RawStdEncoding.EncodeToString(key[:]), true},
		"the key in hex":          {fmt.Sprintf("SPKI:%x", key), true},
		"the key with colons":     {"spki:" + strings.ReplaceAll(fmt.Sprintf("% X", key), " ", ":"), true},
		"the fingerprint":         {fmt.Sprintf("spki:%x", fingerprint), false},
	} {
		t.Run(name, func(t *testing.T) {
			if got := pki.Must(ParsePeers([]string{test.pattern})).match(billing.Certificate); got != test.want {
				t.Errorf("as a peer, %s matches: %t", test.pattern, got)
			}
			if _, got := pki.Must(ParseDeny([]string{test.pattern})).find(billing.Certificate, true); got != test.want {
				t.Errorf("as a denial, %s matches: %t", test.pattern, got)
			}
		})
	}
}

func TestPrefixWithABadValueIsRefused(t *testing.T) {
	for _, pattern := range []string{
		"cn:", "ou:", "cn: ", `cn:"ann"`, "cn:a*", "cn:a\x00b", "cn:a\u200bb", "cn:B\xfcro", "cn:" + strings.Repeat("a", maxPattern),
		"serial:", "serial:::", "serial:4g", "serial:-1", "serial:4a,4b", "serial:1.2e+10",
		"spki:", "spki:abcd", "spki:" + strings.Repeat("ab", 20), "spki:" + strings.Repeat("ab", 33),
	} {
		t.Run(fmt.Sprintf("%.30q", pattern), func(t *testing.T) {
			if _, err := ParsePeers([]string{pattern}); err == nil {
				t.Error("peers took it")
			}
			if _, err := ParseDeny([]string{pattern}); err == nil {
				t.Error("deny took it")
			}
		})
	}
}

func TestDenialNeedsAPrefixOrLooksLikeAName(t *testing.T) {
	for pattern, want := range map[string]bool{
		"cn:billing": true, "a.test": true, "*.test": true, "10.0.0.7": true, "ann@corp": true, "spiffe://td": true,
		"billing": false, "4a009f94": false, "4a:00:9f:94": false, "sha256:abcd": false, "serial=4a009f94": false,
		// A serial number of eight bytes reads as an IPv6 address.
		"4a:00:9f:94:4a:00:9f:94": false,
	} {
		t.Run(pattern, func(t *testing.T) {
			if _, err := ParseDeny([]string{pattern}); (err == nil) != want {
				t.Errorf("got the error %v, want it taken: %t", err, want)
			}
		})
	}
}

func TestURIThatClimbsIsDeniedByItsPrefix(t *testing.T) {
	climber := root.Leaf(pki.Names("https://a.test/x/../y"))
	if _, denied := pki.Must(ParseDeny([]string{"https://a.test/x/*"})).find(climber.Certificate, true); !denied {
		t.Error("it is not denied")
	}
}

func TestPatternsForALeaf(t *testing.T) {
	key := sha256.Sum256(billing.RawSubjectPublicKeyInfo)
	want := []string{
		"10.0.0.7", "ann@corp.test", "billing.test", "cn:Büro #1", "ou:night shift", "ou:payments", "serial:a009f94",
		"spiffe://td/ns/billing", "spki:" + base64.StdEncoding.EncodeToString(key[:]),
	}
	if got := slices.Sorted(slices.Values(PatternsFor(billing.Certificate))); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
