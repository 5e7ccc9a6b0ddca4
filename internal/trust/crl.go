package trust

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"math/big"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
)

// A CRL is one revocation list.
type CRL struct {
	Issuer                 string
	Number                 *big.Int // nil if the list has none
	ThisUpdate, NextUpdate time.Time

	id        [sha256.Size]byte
	rawIssuer []byte
	keyID     []byte
	// scope differs between lists that add to each other and do not replace
	// each other: the shards of a partitioned list, or a base and its delta.
	scope   string
	revoked map[string]struct{}
	check   func(issuer *x509.Certificate) error
	// signer is known once a signature was checked. For an intermediate
	// outside the bundle, that takes a peer who presents it.
	signer atomic.Pointer[x509.Certificate]
	// anchor is the CA of the bundle that such a peer's chain led to.
	anchor atomic.Pointer[x509.Certificate]
}

// ParseCRLs reads every list of a file, or none. It also returns the repairs.
func ParseCRLs(file certfile.File) ([]*CRL, []string, *fault.Fault) {
	encoded, repairs, f := certfile.SplitCRLs(file)
	if f != nil {
		return nil, nil, f
	}
	lists := make([]*CRL, len(encoded))
	for i, der := range encoded {
		var err error
		if lists[i], err = parseCRL(der); err != nil {
			return nil, nil, certfile.Malformed(file.Name, fmt.Errorf("block %d is no valid revocation list: %w", i+1, err))
		}
		lists[i].id = sha256.Sum256(der)
	}
	return lists, repairs, nil
}

func parseCRL(der []byte) (*CRL, error) {
	parsed, err := x509.ParseRevocationList(der)
	if err != nil {
		if list := parseVersion1CRL(der); list != nil {
			return list, nil
		}
		return nil, err
	}
	algorithm, signedPart, signature := parsed.SignatureAlgorithm, parsed.RawTBSRevocationList, parsed.Signature
	list := &CRL{
		Issuer: parsed.Issuer.String(), Number: parsed.Number,
		ThisUpdate: parsed.ThisUpdate, NextUpdate: parsed.NextUpdate,
		rawIssuer: parsed.RawIssuer, keyID: parsed.AuthorityKeyId,
		revoked: make(map[string]struct{}, len(parsed.RevokedCertificateEntries)),
		check: func(issuer *x509.Certificate) error {
			return issuer.CheckSignature(algorithm, signedPart, signature)
		},
	}
	for _, ext := range parsed.Extensions {
		switch ext.Id.String() {
		case "2.5.29.27": // delta CRL indicator
			list.scope += "delta"
		case "2.5.29.28": // issuing distribution point
			list.scope += string(ext.Value)
		}
	}
	const removeFromCRL = 8
	for _, entry := range parsed.RevokedCertificateEntries {
		if entry.ReasonCode != removeFromCRL {
			list.revoked[serialKey(entry.SerialNumber)] = struct{}{}
		}
	}
	return list, nil
}

// parseVersion1CRL reads what "openssl ca -gencrl" writes with no crlnumber
// file. Only the deprecated functions of crypto/x509 take it.
//
//nolint:staticcheck
func parseVersion1CRL(der []byte) *CRL {
	parsed, err := x509.ParseDERCRL(der)
	if err != nil || parsed.TBSCertList.Version != 0 {
		return nil
	}
	tbs := parsed.TBSCertList
	var head struct {
		Algorithm pkix.AlgorithmIdentifier
		Issuer    asn1.RawValue
	}
	if _, err := asn1.Unmarshal(tbs.Raw, &head); err != nil {
		return nil
	}
	list := &CRL{
		Issuer: tbs.Issuer.String(), ThisUpdate: tbs.ThisUpdate, NextUpdate: tbs.NextUpdate,
		rawIssuer: head.Issuer.FullBytes,
		revoked:   make(map[string]struct{}, len(tbs.RevokedCertificates)),
		check:     func(issuer *x509.Certificate) error { return issuer.CheckCRLSignature(parsed) },
	}
	for _, entry := range tbs.RevokedCertificates {
		list.revoked[serialKey(entry.SerialNumber)] = struct{}{}
	}
	return list
}

func serialKey(serial *big.Int) string { return string(serial.Bytes()) }

// Len returns how many certificates the list revokes.
func (l *CRL) Len() int { return len(l.revoked) }

func (l *CRL) signedBy(issuer *x509.Certificate) bool {
	if !bytes.Equal(issuer.RawSubject, l.rawIssuer) {
		return false
	}
	if signer := l.signer.Load(); signer != nil {
		return bytes.Equal(signer.RawSubjectPublicKeyInfo, issuer.RawSubjectPublicKeyInfo)
	}
	if l.check(issuer) != nil {
		return false
	}
	l.signer.Store(issuer)
	return true
}

// follows reports whether l claims to be a later edition of other.
func (l *CRL) follows(other *CRL) bool {
	if !l.sameSeries(other) {
		return false
	}
	if l.Number != nil && other.Number != nil && l.Number.Cmp(other.Number) != 0 {
		return l.Number.Cmp(other.Number) > 0
	}
	return l.ThisUpdate.After(other.ThisUpdate)
}

func (l *CRL) sameSeries(other *CRL) bool {
	if l.scope != other.scope || !bytes.Equal(l.rawIssuer, other.rawIssuer) {
		return false
	}
	if a, b := l.signer.Load(), other.signer.Load(); a != nil && b != nil {
		return bytes.Equal(a.RawSubjectPublicKeyInfo, b.RawSubjectPublicKeyInfo)
	}
	return len(l.keyID) == 0 || len(other.keyID) == 0 || bytes.Equal(l.keyID, other.keyID)
}
