package testpki

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha1"
	"encoding/asn1"
	"slices"

	"golang.org/x/crypto/cryptobyte"
	tag "golang.org/x/crypto/cryptobyte/asn1"
)

// HidingKeystore returns PKCS#12 with the empty password, whose key is inside
// its encrypted part. The key takes 2,000 iterations, and claims factor times that.
func (c *Cert) HidingKeystore(factor int) []byte {
	pkcs := func(arcs ...int) []byte {
		return Must(asn1.Marshal(append(asn1.ObjectIdentifier{1, 2, 840, 113549, 1}, arcs...)))
	}
	sequence := func(fields ...[]byte) []byte { return der(tag.SEQUENCE, fields...) }
	typed := func(id, value []byte) []byte {
		return sequence(id, der(tag.Tag(0).ContextSpecific().Constructed(), value))
	}
	data := func(content []byte) []byte { return typed(pkcs(7, 1), der(tag.OCTET_STRING, content)) }
	encrypt := func(plain []byte, factor int) (scheme, encrypted []byte) {
		const iterations = 2000
		zeros, padding := make([]byte, aes.BlockSize), aes.BlockSize-len(plain)%aes.BlockSize
		encrypted = slices.Concat(plain, slices.Repeat([]byte{byte(padding)}, padding))
		cipher.NewCBCEncrypter(Must(aes.NewCipher(Must(pbkdf2.Key(sha1.New, "", zeros, iterations, 16)))), zeros).CryptBlocks(encrypted, encrypted)
		kdf := sequence(pkcs(5, 12), sequence(der(tag.OCTET_STRING, zeros), Must(asn1.Marshal(iterations*factor))))
		aes128 := Must(asn1.Marshal(asn1.ObjectIdentifier{2, 16, 840, 1, 101, 3, 4, 1, 2}))
		return sequence(pkcs(5, 13), sequence(kdf, sequence(aes128, der(tag.OCTET_STRING, zeros)))), encrypted
	}

	var certBags [][]byte
	for _, cert := range c.Chain() {
		certBags = append(certBags, typed(pkcs(12, 10, 1, 3), typed(pkcs(9, 22, 1), der(tag.OCTET_STRING, cert))))
	}
	scheme, key := encrypt(c.KeyDER(), factor)
	scheme, keyBags := encrypt(sequence(typed(pkcs(12, 10, 1, 2), sequence(scheme, der(tag.OCTET_STRING, key)))), 1)
	hidden := typed(pkcs(7, 6), sequence(der(tag.INTEGER, []byte{0}), sequence(pkcs(7, 1), scheme, der(tag.Tag(0).ContextSpecific(), keyBags))))
	return sequence(der(tag.INTEGER, []byte{3}), data(sequence(data(sequence(certBags...)), hidden)))
}

func der(t tag.Tag, content ...[]byte) []byte {
	var b cryptobyte.Builder
	b.AddASN1(t, func(b *cryptobyte.Builder) { b.AddBytes(slices.Concat(content...)) })
	return b.BytesOrPanic()
}
