package certfile

import (
	"bytes"
	"crypto/fips140"
	"crypto/sha256"
	"crypto/x509"
	"runtime"
	"sync"
	"sync/atomic"
	"weak"
)

// sharedCAs holds the parsed CA certificates. Thousands of leaves often have only a handful of CAs, so
// each CA is parsed and checked once, and kept for as long as anything refers to it.
var sharedCAs = struct {
	sync.RWMutex
	byHash map[[sha256.Size]byte]*sharedCA
}{byHash: make(map[[sha256.Size]byte]*sharedCA)}

type sharedCA struct {
	cert weak.Pointer[x509.Certificate]
	// signer is the hash of the public key that has verified cert's signature, or nil.
	signer atomic.Pointer[[sha256.Size]byte]
}

func findShared(hash [sha256.Size]byte) *sharedCA {
	sharedCAs.RLock()
	defer sharedCAs.RUnlock()
	return sharedCAs.byHash[hash]
}

// parseShared is x509.ParseCertificate, but a CA that it returns may be in use
// elsewhere and must not be changed.
func parseShared(der []byte) (*x509.Certificate, error) {
	hash := sha256.Sum256(der)
	if entry := findShared(hash); entry != nil {
		if cert := entry.cert.Value(); cert != nil {
			return cert, nil
		}
	}
	// The copy keeps the certificate from holding on to the rest of its file.
	cert, err := x509.ParseCertificate(bytes.Clone(der))
	if err != nil || !cert.IsCA {
		return cert, err
	}

	entry := &sharedCA{cert: weak.Make(cert)}
	runtime.AddCleanup(cert, func(entry *sharedCA) {
		sharedCAs.Lock()
		defer sharedCAs.Unlock()
		if sharedCAs.byHash[hash] == entry {
			delete(sharedCAs.byHash, hash)
		}
	}, entry)
	sharedCAs.Lock()
	defer sharedCAs.Unlock()
	sharedCAs.byHash[hash] = entry
	return cert, nil
}

// checkSignature verifies that ca's key signed cert. If cert is a shared CA, a success is cached.
func checkSignature(ca, cert *x509.Certificate) error {
	var entry *sharedCA
	if cert.IsCA {
		entry = findShared(sha256.Sum256(cert.Raw))
	}
	if entry == nil {
		return checkInAnyMode(ca, cert)
	}
	signer := sha256.Sum256(ca.RawSubjectPublicKeyInfo)
	if known := entry.signer.Load(); known != nil && *known == signer {
		return nil
	}
	err := checkInAnyMode(ca, cert)
	if err == nil {
		entry.signer.Store(&signer)
	}
	return err
}

// checkInAnyMode checks a signature even where FIPS 140-only mode would panic, as on SHA-1. This grants
// no trust: the result only serves to find issuers and to detect damage, and crypto/x509 still verifies
// the chains.
func checkInAnyMode(ca, cert *x509.Certificate) (err error) {
	fips140.WithoutEnforcement(func() {
		err = ca.CheckSignature(cert.SignatureAlgorithm, cert.RawTBSCertificate, cert.Signature)
	})
	return err
}
