package testpki

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/des"
	"crypto/hmac"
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
	parts := sequence(dataPart(c.certBags()), encryptedPart(pbes2(keyBags(pbes2(c.KeyDER(), factor)), 1)))
	return sequence(der(tag.INTEGER, []byte{3}), dataPart(parts))
}

// NullPasswordKeystore returns legacy PKCS#12 whose empty password is encoded as no bytes at all.
// The openssl command encodes it as two zero bytes. With hiding, the key is in the encrypted part
// and the certificates are not.
func (c *Cert) NullPasswordKeystore(hiding bool) []byte {
	plain, secret := keyBags(tripleDES(c.KeyDER())), c.certBags()
	if hiding {
		plain, secret = secret, plain
	}
	parts := sequence(encryptedPart(tripleDES(secret)), dataPart(plain))
	mac := hmac.New(sha1.New, nullKey(3, sha1.Size))
	mac.Write(parts)
	digest := sequence(sequence(Must(asn1.Marshal(asn1.ObjectIdentifier{1, 3, 14, 3, 2, 26}))), octets(mac.Sum(nil)))
	return sequence(der(tag.INTEGER, []byte{3}), dataPart(parts), sequence(digest, octets(nullSalt)))
}

// nullSalt is all ones, which is -1 as a number. That cancels the +1 in the derivation, so nullKey
// needs no arithmetic.
var nullSalt = slices.Repeat([]byte{0xff}, sha1.BlockSize)

// nullKey is the derivation of RFC 7292 §B.2 with no password and one iteration.
func nullKey(purpose byte, size int) []byte {
	id := slices.Repeat([]byte{purpose}, sha1.BlockSize)
	first := sha1.Sum(slices.Concat(id, nullSalt))
	second := sha1.Sum(slices.Concat(id, slices.Repeat(first[:], 4)[:sha1.BlockSize]))
	return slices.Concat(first[:], second[:])[:size]
}

func tripleDES(plain []byte) (scheme, encrypted []byte) {
	block := Must(des.NewTripleDESCipher(nullKey(1, 24)))
	return sequence(pkcs(12, 1, 3), sequence(octets(nullSalt), der(tag.INTEGER, []byte{1}))), cbc(block, nullKey(2, des.BlockSize), plain)
}

func pbes2(plain []byte, factor int) (scheme, encrypted []byte) {
	const iterations = 2000
	zeros := make([]byte, aes.BlockSize)
	block := Must(aes.NewCipher(Must(pbkdf2.Key(sha1.New, "", zeros, iterations, 16))))
	kdf := sequence(pkcs(5, 12), sequence(octets(zeros), Must(asn1.Marshal(iterations*factor))))
	aes128 := Must(asn1.Marshal(asn1.ObjectIdentifier{2, 16, 840, 1, 101, 3, 4, 1, 2}))
	return sequence(pkcs(5, 13), sequence(kdf, sequence(aes128, octets(zeros)))), cbc(block, zeros, plain)
}

func cbc(block cipher.Block, iv, plain []byte) []byte {
	padding := block.BlockSize() - len(plain)%block.BlockSize()
	encrypted := slices.Concat(plain, slices.Repeat([]byte{byte(padding)}, padding))
	cipher.NewCBCEncrypter(block, iv).CryptBlocks(encrypted, encrypted)
	return encrypted
}

func (c *Cert) certBags() []byte {
	var bags [][]byte
	for _, cert := range c.Chain() {
		bags = append(bags, typed(pkcs(12, 10, 1, 3), typed(pkcs(9, 22, 1), octets(cert))))
	}
	return sequence(bags...)
}

func keyBags(scheme, encrypted []byte) []byte {
	return sequence(typed(pkcs(12, 10, 1, 2), sequence(scheme, octets(encrypted))))
}

func dataPart(content []byte) []byte { return typed(pkcs(7, 1), octets(content)) }

func encryptedPart(scheme, encrypted []byte) []byte {
	return typed(pkcs(7, 6), sequence(der(tag.INTEGER, []byte{0}), sequence(pkcs(7, 1), scheme, der(tag.Tag(0).ContextSpecific(), encrypted))))
}

func typed(id, value []byte) []byte {
	return sequence(id, der(tag.Tag(0).ContextSpecific().Constructed(), value))
}

func pkcs(arcs ...int) []byte {
	return Must(asn1.Marshal(append(asn1.ObjectIdentifier{1, 2, 840, 113549, 1}, arcs...)))
}

func sequence(fields ...[]byte) []byte { return der(tag.SEQUENCE, fields...) }

func octets(content []byte) []byte { return der(tag.OCTET_STRING, content) }

func der(t tag.Tag, content ...[]byte) []byte {
	var b cryptobyte.Builder
	b.AddASN1(t, func(b *cryptobyte.Builder) { b.AddBytes(slices.Concat(content...)) })
	return b.BytesOrPanic()
}
