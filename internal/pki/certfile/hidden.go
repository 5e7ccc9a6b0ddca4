package certfile

import (
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"slices"
	"strings"

	"software.sslmate.com/src/go-pkcs12"
)

// The structures of RFC 7292, as far as they are needed here.
type (
	pfx struct {
		Version int
		Parts   struct {
			Type asn1.ObjectIdentifier
			DER  []byte `asn1:"explicit,tag:0"`
		}
		MAC asn1.RawValue `asn1:"optional"`
	}
	// A typed is a ContentInfo (a part of the keystore) or a SafeBag (an item in a part).
	typed struct {
		Type  asn1.ObjectIdentifier
		Value asn1.RawValue
	}
	macData struct {
		Digest struct {
			Hash pkix.AlgorithmIdentifier
			Sum  []byte
		}
		Salt []byte
	}
)

var (
	oidData   = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 7, 1}
	oidKeyBag = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 12, 10, 1, 1}
	oidSHA256 = asn1.ObjectIdentifier{2, 16, 840, 1, 101, 3, 4, 2, 1}
)

// secondKey is in the library's error for a keystore with two keys. The library fails before it
// decrypts the second key.
const secondKey = "exactly one key bag"

// hidesKey reports whether a keystore has a key inside an encrypted part. Such a key's iteration
// count cannot be read in advance, and the library cannot be stopped once it has begun to derive
// the key.
//
// So each encrypted part is first decoded in a keystore that starts with a decoy key. If the part
// holds a key, the library fails with secondKey. If this trial fails in any other way, the real
// decoding fails too, before it reaches a key.
func hidesKey(der []byte, password string) (bool, error) {
	parts, err := partsOf(der)
	if err != nil {
		return false, err
	}
	for _, part := range parts {
		if part.Type.Equal(oidData) {
			continue
		}
		for _, encoded := range encodings(password) {
			probe, err := behindDecoy(part, encoded)
			if err != nil {
				return false, err
			}
			if _, _, _, err := pkcs12.DecodeChain(probe, password); err != nil && strings.Contains(err.Error(), secondKey) {
				return true, nil
			}
		}
	}
	return false, nil
}

func partsOf(der []byte) (parts []typed, err error) {
	var store pfx
	if _, err = asn1.Unmarshal(der, &store); err == nil {
		_, err = asn1.Unmarshal(store.Parts.DER, &parts)
	}
	return parts, err
}

// encodings returns the ways to encode the password: UCS-2 with a final zero. Some tools encode
// the empty password as no bytes at all, and the library decrypts with whichever encoding fits the
// MAC.
func encodings(password string) [][]byte {
	if password == "" {
		return [][]byte{{0, 0}, nil}
	}
	var encoded []byte
	for _, r := range password + "\x00" {
		encoded = append(encoded, byte(r>>8), byte(r))
	}
	return [][]byte{encoded}
}

func explicit(der []byte) asn1.RawValue {
	return asn1.RawValue{Class: asn1.ClassContextSpecific, IsCompound: true, Bytes: der}
}

// behindDecoy returns a keystore that holds an unencrypted decoy key, followed by part.
func behindDecoy(part typed, password []byte) ([]byte, error) {
	decoy, err := x509.MarshalPKCS8PrivateKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	encode := func(value any) []byte {
		der, encodeErr := asn1.Marshal(value)
		err = errors.Join(err, encodeErr)
		return der
	}
	bags := encode([]typed{{oidKeyBag, explicit(decoy)}})
	store := pfx{Version: 3}
	store.Parts.Type = oidData
	store.Parts.DER = encode([]typed{{oidData, explicit(encode(bags))}, part})
	store.MAC.FullBytes = encode(macOf(store.Parts.DER, password))
	der := encode(store)
	return der, err
}

// macOf returns the MAC of a keystore. It derives the MAC key as RFC 7292 §B.2 does with no salt
// and one iteration: from a block of threes, and the password repeated to the end of a block.
func macOf(parts, password []byte) (mac macData) {
	input := slices.Repeat([]byte{3}, sha256.BlockSize)
	for i := 0; i < len(password) || i%sha256.BlockSize != 0; i++ {
		input = append(input, password[i%len(password)])
	}
	key := sha256.Sum256(input)
	sum := hmac.New(sha256.New, key[:])
	sum.Write(parts)
	mac.Digest.Hash.Algorithm, mac.Digest.Sum = oidSHA256, sum.Sum(nil)
	return mac
}
