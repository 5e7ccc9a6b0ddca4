package certfile

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/smallstep/pkcs7"
	"software.sslmate.com/src/go-pkcs12"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func seeds(text []byte) [][]byte {
	all := [][]byte{text, text[:len(text)/2]}
	for _, stage := range manglings {
		for _, mangling := range stage {
			all = append(all, []byte(mangling(string(text))))
		}
	}
	return all
}

// checkParsed holds the reader to crypto/tls, which must take what it makes.
func checkParsed(t *testing.T, p Parsed) {
	if (p.Pair == nil) == (p.Fault == nil) {
		t.Fatalf("got both a pair and a fault, or neither: %+v", p)
	}
	if p.Fault != nil {
		if message := p.Fault.Message("/m"); strings.ContainsFunc(message, func(r rune) bool { return r < ' ' }) {
			t.Fatalf("the message %q has a control character", message)
		}
		return
	}
	text := pki.Must(p.Pair.PEM())
	if _, err := tls.X509KeyPair(text, text); err != nil {
		t.Fatalf("crypto/tls refuses the pair: %v", err)
	}
	if again := parseOne(text, ""); !p.Pair.Equal(again.Pair) {
		t.Fatalf("the pair does not survive being stored: %+v", again.Fault)
	}
}

func FuzzPair(f *testing.F) {
	for _, seed := range seeds(pki.Join(leaf.ChainPEM(), leaf.KeyPEM())) {
		f.Add(seed)
	}
	f.Add(pki.Join(append(leaf.Chain(), leaf.KeyDER())...))
	f.Add(pki.Must(pkcs7.DegenerateCertificate(pki.Join(leaf.Chain()...))))
	f.Add(pki.PEM("TRUSTED CERTIFICATE", pki.Join(leaf.Raw, []byte{0x30, 0})))
	f.Fuzz(func(t *testing.T, data []byte) { checkParsed(t, parseOne(data, "")) })
}

func FuzzEncrypted(f *testing.F) {
	for _, encoder := range []*pkcs12.Encoder{pkcs12.Modern, pkcs12.LegacyRC2, pkcs12.LegacyDES} {
		f.Add(keystore(encoder.WithIterations(1), "secret"))
	}
	f.Add(keystore(pkcs12.Passwordless, ""))
	pkcs8, _ := decode(File{Data: encryptedKey()})
	// pemutil writes 600,000 iterations, which would starve the fuzzer.
	f.Add(pki.Join(bytes.Replace(pkcs8.blocks[0].der, []byte("\x02\x03\x09\x27\xc0"), []byte("\x02\x03\x00\x80\x00"), 1), leaf.Raw))
	legacy := pki.Must(x509.EncryptPEMBlock(strings.NewReader(strings.Repeat("iv", 8)), "EC PRIVATE KEY", leaf.KeyDER(), []byte("secret"), x509.PEMCipherAES128)) //nolint:staticcheck // people still have such keys
	f.Add(pki.Join(pem.EncodeToMemory(legacy), leaf.ChainPEM()))
	f.Fuzz(func(t *testing.T, data []byte) {
		if iterations(data, 0) > 50_000 {
			t.Skip("too slow to fuzz")
		}
		checkParsed(t, parseOne(data, "secret"))
		checkParsed(t, parseOne(data, ""))
	})
}

func FuzzDetect(f *testing.F) {
	f.Add(leaf.ChainPEM(), leaf.KeyPEM(), pki.Bundle(leaf))
	f.Add(pki.Join(root.KeyPEM(), pki.Bundle(root)), leaf.KeyDER(), leaf.Raw)
	f.Add([]byte("README"), []byte{}, keystore(pkcs12.Passwordless, ""))
	f.Fuzz(func(t *testing.T, a, b, c []byte) {
		checkParsed(t, Search{Files: []File{{Name: "a.pem", Data: a}, {Name: "b.key", Data: b}, {Name: "c", Data: c}}}.Detect())
	})
}

func FuzzBundle(f *testing.F) {
	for _, seed := range seeds(pki.Join(pki.Bundle(root, upper), root.CRL(1))) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if bundle, fault := ParseBundle(File{Data: data}); (bundle == nil) == (fault == nil) || bundle != nil && len(bundle.CAs) == 0 {
			t.Fatalf("got %+v and %+v", bundle, fault)
		}
	})
}

// BenchmarkHostileText shows by its MB/s that parse time is linear in size.
func BenchmarkHostileText(b *testing.B) {
	for name, unit := range map[string][]byte{
		"certificates": pki.Bundle(root), "markers": []byte("-----BEGIN "), "backslashes": []byte(`\`),
		"base64": []byte("QUJD"), "padding": []byte("QQ=="), "comments": []byte("BEGIN A MI ----- "), "UTF-16": {'-', 0},
	} {
		for _, size := range []int{1 << 20, MaxBundleFile} {
			file := File{Data: slices.Repeat(unit, size/len(unit))}
			b.Run(fmt.Sprintf("%s/%dMiB", name, size>>20), func(b *testing.B) {
				b.SetBytes(int64(len(file.Data)))
				for b.Loop() {
					_, _ = ParseBundle(file)
				}
			})
		}
	}
}
