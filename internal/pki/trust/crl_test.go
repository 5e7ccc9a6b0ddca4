package trust

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"math/big"
	"runtime"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func parse(t *testing.T, text []byte) *CRL {
	t.Helper()
	file := ParseListFile(certfile.File{Data: text})
	if file.Fault != nil {
		t.Fatal(file.Fault.Message(""))
	}
	return file.Lists[0]
}

func TestSignatures(t *testing.T) {
	rsaKey := pki.Must(rsa.GenerateKey(rand.Reader, 2048))
	for algorithm, key := range map[x509.SignatureAlgorithm]crypto.Signer{
		x509.SHA1WithRSA: rsaKey, x509.SHA256WithRSA: rsaKey, x509.SHA512WithRSA: rsaKey, x509.SHA384WithRSAPSS: rsaKey,
		x509.ECDSAWithSHA384: pki.Must(ecdsa.GenerateKey(elliptic.P384(), rand.Reader)),
		x509.PureEd25519:     ed25519.NewKeyFromSeed([]byte(rand.Text() + rand.Text())[:ed25519.SeedSize]),
	} {
		t.Run(algorithm.String(), func(t *testing.T) {
			ca := pki.NewCA("ca", pki.Key(key))
			list := ca.List(1, func(list *x509.RevocationList, _ *x509.Certificate) { list.SignatureAlgorithm = algorithm })
			if !parse(t, list).signature.fits(ca.Certificate) {
				t.Error("the signature does not fit its signer")
			}
			if parse(t, list).signature.fits(root.Certificate) {
				t.Error("the signature fits another CA")
			}
			if parse(t, pki.Damaged(list)).signature.fits(ca.Certificate) {
				t.Error("a damaged signature fits")
			}
		})
	}
}

// version1 is what "openssl ca -gencrl" writes with no crlnumber file.
func version1(ca *pki.Cert, age time.Duration, serial *big.Int) []byte {
	algorithm := pkix.AlgorithmIdentifier{Algorithm: asn1.ObjectIdentifier{1, 2, 840, 10045, 4, 3, 2}}
	date := time.Now().Add(-age).UTC()
	type entry struct {
		Serial *big.Int
		Date   time.Time
	}
	signed := pki.Must(asn1.Marshal(struct {
		Algorithm  pkix.AlgorithmIdentifier
		Issuer     asn1.RawValue
		ThisUpdate time.Time
		Entries    []entry
	}{algorithm, asn1.RawValue{FullBytes: ca.RawSubject}, date, []entry{{serial, date}}}))
	digest := sha256.Sum256(signed)
	signature := pki.Must(ca.Key.Sign(rand.Reader, digest[:], crypto.SHA256))
	return pki.Must(asn1.Marshal(struct {
		Signed    asn1.RawValue
		Algorithm pkix.AlgorithmIdentifier
		Signature asn1.BitString
	}{asn1.RawValue{FullBytes: signed}, algorithm, asn1.BitString{Bytes: signature, BitLength: 8 * len(signature)}}))
}

func TestVersion1ListsFollowTheirDates(t *testing.T) {
	inAndOutOfTheBundle(t, func(t *testing.T, bundle []*pki.Cert, _ bool) {
		r := newRig().deliver(secret(bundle, version1(issuer, time.Hour, leaf.SerialNumber)))
		r.wantPeer(t, leaf, Revoked)
		r.deliver(secret(bundle, version1(issuer, time.Minute, new(big.Int).Neg(leaf.SerialNumber))))
		r.wantFault(t, "")
		r.wantPeer(t, leaf, accepted)
	})
}

func TestNamesCompareAsInRFC5280(t *testing.T) {
	encode := func(tag int, value string) certfile.Name {
		return certfile.NameOf(pki.Must(asn1.Marshal(pkix.RDNSequence{{{Type: asn1.ObjectIdentifier{2, 5, 4, 3}, Value: asn1.RawValue{Tag: tag, Bytes: []byte(value)}}}})))
	}
	for test, c := range map[string]struct {
		tag   int
		value string
		same  bool
	}{
		"case and spaces": {asn1.TagPrintableString, " my   ca ", true},
		"UTF8String":      {asn1.TagUTF8String, "My CA", true},
		"BMPString":       {asn1.TagBMPString, "\x00M\x00y\x00 \x00C\x00A", true},
		"wide letters":    {asn1.TagUTF8String, "My\u00a0ＣＡ\u200b", true},
		"no space":        {asn1.TagUTF8String, "MyCA", false},
	} {
		t.Run(test, func(t *testing.T) {
			if same := encode(c.tag, c.value) == encode(asn1.TagPrintableString, "My CA"); same != c.same {
				t.Errorf("same is %t", same)
			}
		})
	}
}

func TestListKeepsLittleBesideItsDER(t *testing.T) {
	const entries = 50_000
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heap()
	list := parse(t, issuer.List(1, pki.Padded(entries)))
	if each := (heap() - before - len(list.DER())) / list.Len(); each > 20 {
		t.Errorf("each entry takes %d bytes beside its DER", each)
	}
	runtime.KeepAlive(list)
}

func FuzzLists(f *testing.F) {
	for _, list := range [][]byte{
		issuer.List(2, pki.Revoking(leaf), pki.Shard("a:1")), issuer.List(3, pki.DeltaOf(2), pki.Releasing(leaf)),
		root.List(1, pki.Indirect, pki.RevokingFor(leaf)),
	} {
		block, _ := pem.Decode(list)
		f.Add(block.Bytes)
	}
	f.Add(version1(root, 0, big.NewInt(1)))
	revoked := issuer.Leaf()
	start := newRig().deliver(secret(cas(root), issuer.List(5, pki.Revoking(revoked))))
	start.options.RequireCRL = true
	f.Fuzz(func(t *testing.T, data []byte) {
		r := *start
		r.deliver(secret(cas(root), data)).wantPeer(t, revoked, Revoked)
		if r.verify(leaf.Chain()) == accepted {
			t.Error("require_crl is satisfied with no list of the upper CA")
		}
	})
}
