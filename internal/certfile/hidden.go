package certfile

import (
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"slices"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/internal/fault"
)

// A keystore has plain and encrypted parts. Nearly all keep their key, which
// has its own encryption, in a plain part, where its iteration count can be
// read. A key in an encrypted part hides its count, and the library cannot be
// stopped once it has begun. Such keystores are opened one at a time, so that
// together they take one core at most, and delay no other kind of file.
var hiddenDerivation = make(chan struct{}, 1)

// hiddenTimeout covers MaxIterations, and is less than a read may take.
const hiddenTimeout = 5 * time.Second

func (o *opener) decodeOrAbandon(file string, der []byte) (keyEntry, *fault.Fault) {
	if o.hiddenDeadline.IsZero() {
		o.hiddenDeadline = time.Now().Add(hiddenTimeout)
	}
	timeout := time.After(time.Until(o.hiddenDeadline))
	select {
	case hiddenDerivation <- struct{}{}:
	case <-timeout:
		return keyEntry{}, fault.New(fault.TooLarge, file,
			"hides the iteration count of its key, and another such keystore has not finished its key derivation").Fix(convertKeystore)
	}

	var entry keyEntry
	done := make(chan *fault.Fault, 1)
	go func() {
		defer func() { <-hiddenDerivation }()
		done <- recovering(file, kindKeystore, func() (f *fault.Fault) {
			entry, f = o.decodeKeystore(file, der)
			return f
		})
	}()
	select {
	case f := <-done:
		return entry, f
	case <-timeout:
		return keyEntry{}, fault.New(fault.TooLarge, file,
			"hides the iteration count of its key, whose derivation was abandoned after %v", hiddenTimeout).Fix(convertKeystore)
	}
}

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
	// A typed is a part or a bag.
	typed struct {
		Type  asn1.ObjectIdentifier
		Value asn1.RawValue
	}
)

var (
	oidData   = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 7, 1}
	oidKeyBag = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 12, 10, 1, 1}
	oidPBKDF2 = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 5, 12}
	oidPBMAC1 = asn1.ObjectIdentifier{1, 2, 840, 113549, 1, 5, 14}
)

// showsAllCounts reports whether the encrypted parts of a keystore are proven
// to hold no key. The library refuses a second key without decrypting it, so
// each part is decoded in a keystore that begins with a decoy.
func showsAllCounts(der []byte, password string) bool {
	var (
		store pfx
		parts []typed
	)
	if _, err := asn1.Unmarshal(der, &store); err != nil {
		return false
	}
	if _, err := asn1.Unmarshal(store.Parts.DER, &parts); err != nil {
		return false
	}
	return !slices.ContainsFunc(parts, func(part typed) bool {
		if part.Type.Equal(oidData) {
			return false
		}
		probe, err := behindDecoy(part, password)
		if err == nil {
			_, _, _, err = pkcs12.DecodeChain(probe, password)
		}
		return err != nil
	})
}

func explicit(der []byte) asn1.RawValue {
	return asn1.RawValue{Class: asn1.ClassContextSpecific, IsCompound: true, Bytes: der}
}

// behindDecoy returns a keystore of an unencrypted key and the part.
func behindDecoy(part typed, password string) ([]byte, error) {
	decoy, err := x509.MarshalPKCS8PrivateKey(ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	encode := func(der []byte, encodeErr error) []byte {
		err = errors.Join(err, encodeErr)
		return der
	}
	bags := encode(asn1.Marshal([]typed{{oidKeyBag, explicit(decoy)}}))
	store := pfx{Version: 3}
	store.Parts.Type = oidData
	store.Parts.DER = encode(asn1.Marshal([]typed{{oidData, explicit(encode(asn1.Marshal(bags)))}, part}))

	// The library insists on a MAC, and RFC 9579's needs only the standard library.
	var mac struct {
		Digest struct {
			ID struct {
				ID     asn1.ObjectIdentifier
				Params struct {
					KDF  pbkdf2Algorithm
					Hash pkix.AlgorithmIdentifier
				}
			}
			Sum []byte
		}
		Salt []byte
	}
	mac.Digest.ID.ID = oidPBMAC1
	params, kdf := &mac.Digest.ID.Params, &mac.Digest.ID.Params.KDF.Params
	params.KDF.ID, params.Hash.Algorithm = oidPBKDF2, oidHMACWithSHA256
	kdf.Salt, kdf.Iterations, kdf.KeyLength, kdf.PRF = make([]byte, 16), 1, sha256.Size, params.Hash
	sum := hmac.New(sha256.New, encode(pbkdf2.Key(sha256.New, password, kdf.Salt, kdf.Iterations, kdf.KeyLength)))
	sum.Write(store.Parts.DER)
	mac.Digest.Sum = sum.Sum(nil)
	store.MAC.FullBytes = encode(asn1.Marshal(mac))
	der := encode(asn1.Marshal(store))
	return der, err
}
