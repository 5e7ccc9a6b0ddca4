package certfile

import (
	"cmp"
	"crypto"
	"crypto/x509"
	"errors"
	"slices"
	"strings"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A keyEntry is a keystore's key with all its certificates.
type keyEntry struct {
	key   crypto.Signer
	certs []*x509.Certificate
}

func (o *opener) keystore(file string, b block) (entry keyEntry, f *fault.Fault) {
	f = o.derive(file, b, func() (f *fault.Fault) {
		entry, f = o.decodeKeystore(file, b.der)
		return f
	})
	return entry, f
}

func (o *opener) decodeKeystore(file string, der []byte) (keyEntry, *fault.Fault) {
	hidden, err := hidesKey(der, string(o.password))
	if err != nil {
		return keyEntry{}, Malformed(file, explainKeystore(err))
	}
	if hidden {
		return keyEntry{}, fault.New(fault.TooLarge, file, "hides the iteration count of its key in its encrypted part").Fix(convertKeystore)
	}
	private, first, others, err := pkcs12.DecodeChain(der, string(o.password))
	if errors.Is(err, pkcs12.ErrIncorrectPassword) || errors.Is(err, pkcs12.ErrDecryption) {
		return keyEntry{}, o.locked(file, kindKeystore)
	}
	if err != nil {
		return keyEntry{}, Malformed(file, cmp.Or(forbiddenBy(err, issueForAnother), explainKeystore(err)))
	}
	key, err := usableKey(private)
	if err != nil {
		return keyEntry{}, Malformed(file, err)
	}
	return keyEntry{key, related(key, append([]*x509.Certificate{first}, others...))}, nil
}

// related returns the key's certificate and its ancestors. It leaves out other CAs, since a Java
// keystore also holds the CAs that its owner trusts.
func related(key crypto.Signer, certs []*x509.Certificate) []*x509.Certificate {
	kept := slices.DeleteFunc(slices.Clone(certs), func(c *x509.Certificate) bool { return !samePublicKey(key, c.PublicKey) })
	if len(kept) == 0 {
		return certs
	}
	for i := 0; i < len(kept) && len(kept) <= MaxChain; i++ {
		for _, ca := range certs {
			if len(kept) <= MaxChain && MayHaveIssued(ca, kept[i].RawIssuer, kept[i].AuthorityKeyId) && !slices.ContainsFunc(kept, ca.Equal) {
				kept = append(kept, ca)
			}
		}
	}
	return slices.DeleteFunc(certs, func(c *x509.Certificate) bool { return !slices.Contains(kept, c) })
}

// explainKeystore tells a keystore that the library does not support from a damaged keystore. It
// matches the text of the library's errors, since few have types. It never repeats that text,
// which may quote the key.
func explainKeystore(err error) error {
	const is = "is a PKCS#12 keystore "
	says := func(words string) bool { return strings.Contains(err.Error(), words) }
	_, notImplemented := errors.AsType[pkcs12.NotImplementedError](err)
	switch {
	case says("no MAC"):
		return &unusableError{is + "with a password and no MAC, which is not supported", convertKeystore}
	case says(secondKey):
		return &unusableError{is + "with more than one key", "export only the entry that is to be served"}
	case says("private key missing"), says("certificate missing"):
		return &unusableError{is + "that lacks a key or a certificate", "export the key together with its certificate"}
	case says("PKCS#8 wrapping contained private key with unknown algorithm"), says("unknown elliptic curve"), refusedByGo.MatchString(err.Error()):
		return &unusableError{is + "with a type of key or certificate that Go's TLS cannot use", issueForAnother}
	case notImplemented, says("not supported"), says("indefinite length"), says("cannot be encoded in UCS-2"):
		return &unusableError{is + "with an algorithm, layout or password that is not supported", convertKeystore}
	}
	return errors.New(is + "that is damaged")
}

func (o *opener) trustStore(file string, b block) (certs []*x509.Certificate, f *fault.Fault) {
	f = o.derive(file, b, func() *fault.Fault {
		var err error
		if certs, err = pkcs12.DecodeTrustStore(b.der, ""); err != nil {
			return Malformed(file, &unusableError{"is a PKCS#12 file, but not a Java trust store with an empty password", convertTrustStore})
		}
		return nil
	})
	return certs, f
}
