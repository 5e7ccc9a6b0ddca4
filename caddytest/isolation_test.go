package caddytest

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/x509"
	"encoding/asn1"
	"fmt"
	"slices"
	"strings"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// wantResponsive goes through all that one tenant must not stop for the others.
func wantResponsive(t *testing.T, c *Caddy, config, dir string) {
	t.Helper()
	c.AwaitServed(tenant(dir, 0))
	if s := c.Statuses(dir + "/" + tenantName(0)); len(s) != 1 || s[0].State != "current" {
		t.Errorf("the healthy tenant's status is %+v", s)
	}
	if out, ok := c.Run("certmount", "status", "--probe"); !ok {
		t.Errorf("the probe fails: %.500s", out)
	}
	c.Load(config)
	c.AwaitServed(tenant(dir, 0), tenant(dir, 1_000_000))
}

// Work that is quadratic in the names would take longer than any wait here.
func TestTenantWithManyNames(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	deliver := func(domain string) *pki.Cert {
		names := make([]string, 30_000)
		for i := range names {
			names[i] = fmt.Sprintf("%d.%s.test", i, domain)
		}
		cert := Issuer.Leaf(pki.Names(names...))
		cert.Secret().Publish(dir + "/huge")
		return cert
	}
	deliver("a")
	config := site("", mount(dir+"/*", "exclusive_names"))
	c := Start(t, config)
	next := deliver("b")
	c.Await(dir+"/huge", "has the new names", func(s Status) bool { return s.Served.Serial == next.SerialNumber.Text(16) })
	wantResponsive(t, c, config, dir)
}

// It is not parallel, since key derivation would starve the other tests.
func TestSlowKeystoresDelayNoOtherTenant(t *testing.T) {
	const slow, password = 8, "secret"
	dir := t.TempDir()
	deliver := func(i int) *pki.Cert {
		cert := Issuer.Leaf(pki.Names(tenantName(i)))
		cert.Secret().With("password", []byte(password)).Publish(dir + "/" + tenantName(i))
		return cert
	}
	for i := range slow + 1 {
		deliver(i)
	}
	c := Start(t, site("", mount(dir+"/*", eventsOnly, "password_file password")))

	iterations := 1_600_000 // for each of the MAC, the certificates and the key: near the limit
	if race {
		iterations /= 8 // the detector makes up for the rest
	}
	cert := Issuer.Leaf(pki.Names("slow.test"))
	store := pki.Must(pkcs12.Modern2023.WithIterations(iterations).Encode(cert.Key, cert.Certificate, []*x509.Certificate{Issuer.Certificate}, password))
	for i := range slow {
		pki.Files{"keystore.p12": store, "password": []byte(password)}.Publish(dir + "/" + tenantName(i+1))
	}
	c.AwaitServed(deliver(0))
	if c.Cached("slow.test") > 0 {
		t.Error("the healthy tenant was served only after a keystore had been opened")
	}
	Eventually(t, "a keystore is opened", func() bool { return c.Cached("slow.test") > 0 })
}

// endlessKeystore has an empty password. Its key asks for two billion
// iterations, which shows only after the part around it has been decrypted.
func endlessKeystore() []byte {
	der := func(tag, class int, parts ...[]byte) []byte {
		return pki.Must(asn1.Marshal(asn1.RawValue{Class: class, Tag: tag, IsCompound: true, Bytes: slices.Concat(parts...)}))
	}
	var (
		sequence = func(parts ...[]byte) []byte { return der(asn1.TagSequence, asn1.ClassUniversal, parts...) }
		explicit = func(part []byte) []byte { return der(0, asn1.ClassContextSpecific, part) }
		oid      = func(id ...int) []byte { return pki.Must(asn1.Marshal(asn1.ObjectIdentifier(id))) }
		rsadsi   = func(id ...int) []byte { return oid(append([]int{1, 2, 840, 113549}, id...)...) }
		octets   = func(content []byte) []byte { return pki.Must(asn1.Marshal(content)) }
		integer  = func(n int) []byte { return pki.Must(asn1.Marshal(n)) }
		zeros    = make([]byte, aes.BlockSize) // the salt, the IV and the encrypted key
	)
	pbes2 := func(iterations int) []byte {
		kdf := sequence(rsadsi(1, 5, 12), sequence(octets(zeros), integer(iterations), sequence(rsadsi(2, 9), asn1.NullBytes)))
		return sequence(rsadsi(1, 5, 13), sequence(kdf, sequence(oid(2, 16, 840, 1, 101, 3, 4, 1, 42), octets(zeros))))
	}

	bags := sequence(sequence(rsadsi(1, 12, 10, 1, 2), explicit(sequence(pbes2(2_000_000_000), octets(zeros)))))
	padding := aes.BlockSize - len(bags)%aes.BlockSize
	bags = append(bags, slices.Repeat([]byte{byte(padding)}, padding)...)
	cipher.NewCBCEncrypter(pki.Must(aes.NewCipher(pki.Must(pbkdf2.Key(sha256.New, "", zeros, 1, 32)))), zeros).CryptBlocks(bags, bags)

	content := pki.Must(asn1.Marshal(asn1.RawValue{Class: asn1.ClassContextSpecific, Bytes: bags}))
	encrypted := sequence(rsadsi(1, 7, 6), explicit(sequence(integer(0), sequence(rsadsi(1, 7, 1), pbes2(1), content))))
	data := func(content []byte) []byte { return sequence(rsadsi(1, 7, 1), explicit(octets(content))) }
	return sequence(integer(3), data(sequence(encrypted, data(sequence()))))
}

func TestEndlessKeystoreIsAbandoned(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir))
	v.put(pki.Files{"keystore.p12": endlessKeystore()})
	s := c.Await(v.dir, "is stale", func(s Status) bool { return s.State == "stale" })
	if !strings.Contains(s.Error, "iteration") {
		t.Errorf("the message does not name the cause: %s", s.Error)
	}
	c.AwaitServed(v.rotate())
}
