package certfile

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"slices"
	"strings"
	"testing"

	"go.step.sm/crypto/pemutil"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	root   = pki.NewCA("root")
	upper  = root.Intermediate("upper")
	issuer = upper.Intermediate("issuer")
	leaf   = issuer.Leaf()
)

func parse(certificate, key []byte) Parsed {
	return ParsePair(File{Name: "tls.crt", Data: certificate}, File{Name: "tls.key", Data: key}, nil)
}

func parseOne(data []byte, password string) Parsed {
	file := File{Name: "all", Data: data}
	if password == "" {
		return ParsePair(file, file, nil)
	}
	return ParsePair(file, file, &File{Name: "password", Data: []byte(password)})
}

func hasChain(p Parsed, chain [][]byte) bool {
	return p.Pair != nil && slices.EqualFunc(p.Pair.TLS.Certificate, chain, bytes.Equal)
}

func keystore(encoder *pkcs12.Encoder, password string) []byte {
	return pki.Must(encoder.Encode(leaf.Key, leaf.Certificate, []*x509.Certificate{upper.Certificate, issuer.Certificate}, password))
}

func encryptedKey() []byte {
	return pem.EncodeToMemory(pki.Must(pemutil.EncryptPKCS8PrivateKey(rand.Reader, leaf.KeyDER(), []byte("secret"), x509.PEMCipherAES256)))
}

func TestRefusalsNameFileAndCause(t *testing.T) {
	chain, key := leaf.ChainPEM(), leaf.KeyPEM()
	request := pki.Must(x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, leaf.Key))
	weak := issuer.Leaf(pki.Key(pki.Must(ecdsa.GenerateKey(elliptic.P224(), rand.Reader))))
	flipped := bytes.Clone(leaf.Raw)
	flipped[len(flipped)-5] ^= 1
	crowd := leaf.ChainPEM()
	for range MaxChain {
		crowd = append(crowd, pki.Bundle(pki.NewCA("extra"))...)
	}
	for name, c := range map[string]struct {
		certificate, key []byte
		reason           fault.Reason
		message          string
	}{
		"no content":       {nil, key, fault.Empty, "tls.crt: is empty"},
		"only white space": {chain, []byte(" \r\n"), fault.Empty, "tls.key: is empty"},
		"junk":             {[]byte("hello, world"), key, fault.Malformed, "tls.crt: holds no PEM"},
		"junk beside none": {nil, []byte("hello, world"), fault.Malformed, "tls.key"},
		"cut intermediate": {chain[:len(chain)-200], key, fault.Malformed, "block 3 is cut short"},
		"lost BEGIN line":  {pki.Join(pki.Bundle(leaf), pki.Bundle(issuer)[28:]), key, fault.Malformed, "block 2"},
		"lost line":        {slices.Delete(bytes.Clone(chain), len(chain)-230, len(chain)-165), key, fault.Malformed, "block 3"},
		"hole of zeros":    {pki.Join(pki.Bundle(leaf), make([]byte, 600)), key, fault.Malformed, "zero bytes"},
		"flipped bit":      {pki.Join(pki.PEM("CERTIFICATE", flipped), pki.Bundle(issuer)), key, fault.Malformed, "signature"},
		"swapped files":    {key, chain, fault.Malformed, "holds a private key, where a certificate belongs"},
		"public key":       {chain, pki.PEM("PUBLIC KEY", leaf.RawSubjectPublicKeyInfo), fault.Malformed, "a public key"},
		"request":          {pki.PEM("CERTIFICATE REQUEST", request), key, fault.Malformed, "a certificate request"},
		"request in DER":   {request, key, fault.Malformed, "a certificate request"},
		"Java keystore":    {[]byte("\xfe\xed\xfe\xed\x00\x00\x00\x02"), key, fault.Malformed, "a Java keystore"},
		"SSH key":          {chain, pki.PEM("OPENSSH PRIVATE KEY", []byte("x")), fault.Malformed, "an SSH key"},
		"P-224":            {weak.ChainPEM(), weak.KeyPEM(), fault.Malformed, "P-224"},
		"other key":        {chain, issuer.Leaf().KeyPEM(), fault.KeyMismatch, "tls.key"},
		"no password":      {chain, encryptedKey(), fault.Encrypted, "set password_file"},
		"long chain":       {crowd, key, fault.TooLarge, "more than 32"},
	} {
		t.Run(name, func(t *testing.T) {
			p := parse(c.certificate, c.key)
			if p.Pair != nil || p.Fault.Reason != c.reason || !strings.Contains(p.Fault.Message("/m"), c.message) {
				t.Fatalf("got pair %t and %+v, want %s with %q", p.Pair != nil, p.Fault, c.reason, c.message)
			}
		})
	}
}

func TestBinaryAndEncryptedFormats(t *testing.T) {
	modern := keystore(pkcs12.Modern, "secret")
	for name, c := range map[string]struct {
		data     []byte
		password string
		reason   fault.Reason
	}{
		"DER":                 {data: pki.Join(append(leaf.Chain(), leaf.KeyDER())...)},
		"modern keystore":     {data: modern, password: "secret\r\n"},
		"legacy keystore":     {data: keystore(pkcs12.LegacyRC2, "secret"), password: "secret\n"},
		"empty password":      {data: keystore(pkcs12.Modern, "")},
		"keystore in base64":  {data: base64.StdEncoding.AppendEncode(nil, modern), password: "secret"},
		"encrypted key":       {data: pki.Join(encryptedKey(), leaf.ChainPEM()), password: "secret"},
		"needless password":   {data: pki.Join(leaf.KeyPEM(), leaf.ChainPEM()), password: "secret"},
		"a space at the end":  {data: modern, password: "secret \n", reason: fault.Encrypted},
		"keystore, no passwd": {data: modern, reason: fault.Encrypted},
		"wrong password":      {data: pki.Join(encryptedKey(), leaf.ChainPEM()), password: "other", reason: fault.Encrypted},
		"cut keystore":        {data: modern[:len(modern)-9], password: "secret", reason: fault.Malformed},
	} {
		t.Run(name, func(t *testing.T) {
			p := parseOne(c.data, c.password)
			if c.reason == "" && !hasChain(p, leaf.Chain()) || c.reason != "" && (p.Fault == nil || p.Fault.Reason != c.reason) {
				t.Fatalf("got %+v, want the reason %q", p.Fault, c.reason)
			}
		})
	}
}

func TestAbsurdIterationCountIsRefusedUnopened(t *testing.T) {
	// Both take three bytes, so the structure stays whole.
	const honest, absurd = "\x02\x03\x01\x00\x00", "\x02\x03\x7f\xff\xff"
	store := keystore(pkcs12.Modern.WithIterations(1<<16), "secret")
	if p := parseOne(store, "secret"); p.Pair == nil {
		t.Fatal(p.Fault)
	}
	p := parseOne(bytes.ReplaceAll(store, []byte(honest), []byte(absurd)), "secret")
	if p.Fault == nil || p.Fault.Reason != fault.TooLarge || !strings.Contains(p.Fault.Cause, "5000000 iterations") {
		t.Fatalf("got %+v", p.Fault)
	}
}

func TestCrossSignedCopyIsKept(t *testing.T) {
	next := pki.NewCA("next")
	crossSigned := root.Intermediate("next", pki.Key(next.Key))
	server := next.Leaf()
	p := parse(pki.Bundle(next, crossSigned, server, crossSigned), server.KeyPEM())
	if !hasChain(p, [][]byte{server.Raw, next.Raw, crossSigned.Raw}) {
		t.Fatalf("got %+v", p)
	}
}

func TestCleanFilesNeedNoRepair(t *testing.T) {
	if p := parse(leaf.ChainPEM(), leaf.KeyPEM()); !hasChain(p, leaf.Chain()) || len(p.Repairs) > 0 {
		t.Fatalf("got %+v", p)
	}
	p := parse(pki.Join([]byte("\ufeff"), pki.Bundle(upper, issuer, leaf)), leaf.KeyPEM())
	if want := []string{"repaired tls.crt: dropped a byte-order mark", "repaired tls.crt: put the chain in order"}; !slices.Equal(p.Repairs, want) {
		t.Fatalf("got %q, want %q", p.Repairs, want)
	}
}
