package staple

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/certmagic"
	"golang.org/x/crypto/ocsp"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

const (
	requestTimeout = 30 * time.Second
	maxAnswerSize  = 1 << 20
	// defaultLife is the lifetime of a response that has no nextUpdate.
	defaultLife = 2 * time.Hour
)

// fetch returns the newest of three responses: the known one, the one in storage and the
// responder's. The result is valid even with an error, which then says why there is no newer
// response.
func (f *Fetcher) fetch(ctx context.Context, cert tls.Certificate, responder string, known policy.OCSP) (policy.OCSP, error) {
	// Storage is only a cache here, so its errors are ignored. Caddy already trusts storage with
	// private keys, so a stored response's signature is not checked.
	key := storageKey(cert)
	value, _ := f.storage.Load(ctx, key)
	if resp, err := ocsp.ParseResponseForCert(value, cert.Leaf, nil); err == nil && !known.Revoked {
		if stored, err := resultOf(resp, cert.Leaf); err == nil && stored.ThisUpdate.After(known.ThisUpdate) {
			known = stored
		}
	}
	if untilRefresh(known) > 0 {
		return known, nil
	}

	result, err := f.ask(ctx, cert, responder)
	switch {
	case err != nil:
		return known, err
	case result.Revoked:
		_ = f.storage.Delete(ctx, key)
	case !result.ThisUpdate.After(known.ThisUpdate):
		return known, errors.New("the responder has no newer response")
	default:
		_ = f.storage.Store(ctx, key, result.Staple)
	}
	return result, nil
}

func (f *Fetcher) ask(ctx context.Context, cert tls.Certificate, responder string) (policy.OCSP, error) {
	issuer, err := f.issuer(ctx, cert)
	if err != nil {
		return policy.OCSP{}, err
	}
	request, err := ocsp.CreateRequest(cert.Leaf, issuer, nil)
	if err != nil {
		return policy.OCSP{}, err
	}
	answer, err := f.get(ctx, strings.TrimSuffix(responder, "/")+"/"+url.QueryEscape(base64.StdEncoding.EncodeToString(request)))
	if err != nil {
		return policy.OCSP{}, err
	}
	// Given an issuer, the parser would refuse a response that embeds that issuer.
	resp, err := ocsp.ParseResponseForCert(answer, cert.Leaf, nil)
	if err != nil {
		return policy.OCSP{}, fmt.Errorf("reading the response: %w", err)
	}
	if err := checkSigner(resp, issuer); err != nil {
		return policy.OCSP{}, fmt.Errorf("the response is not from the issuer or its responder: %w", err)
	}
	return resultOf(resp, cert.Leaf)
}

// issuer returns the leaf's issuer from the chain, or else downloads it from the URL in the leaf.
func (f *Fetcher) issuer(ctx context.Context, cert tls.Certificate) (*x509.Certificate, error) {
	parse := func(der []byte) (*x509.Certificate, error) {
		issuer, err := x509.ParseCertificate(der)
		if err != nil {
			return nil, err
		}
		return issuer, checkIssued(cert.Leaf, issuer)
	}
	for _, der := range cert.Certificate[1:] {
		if issuer, err := parse(der); err == nil {
			return issuer, nil
		}
	}
	if len(cert.Leaf.IssuingCertificateURL) == 0 {
		return nil, errors.New("the chain lacks the issuer, and the certificate gives no address for it")
	}
	der, err := f.get(ctx, cert.Leaf.IssuingCertificateURL[0])
	if err != nil {
		return nil, fmt.Errorf("fetching the issuer: %w", err)
	}
	issuer, err := parse(der)
	if err != nil {
		return nil, fmt.Errorf("reading the fetched issuer: %w", err)
	}
	return issuer, nil
}

// get makes all of the fetcher's requests. It never uses POST: a certificate chooses the address,
// and could otherwise drive a local service such as Caddy's admin API.
func (f *Fetcher) get(ctx context.Context, address string) ([]byte, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	resp, err := f.client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s answered %s", req.URL.Host, resp.Status)
	}
	return io.ReadAll(io.LimitReader(resp.Body, maxAnswerSize))
}

func checkIssued(cert, issuer *x509.Certificate) error {
	return issuer.CheckSignature(cert.SignatureAlgorithm, cert.RawTBSCertificate, cert.Signature)
}

// checkSigner follows RFC 6960 §4.2.2.2. The parser has already checked the
// signature against the embedded certificate, if there is one.
func checkSigner(resp *ocsp.Response, issuer *x509.Certificate) error {
	if resp.CheckSignatureFrom(issuer) == nil {
		return nil
	}
	if resp.Certificate == nil {
		return errors.New("its signature is invalid")
	}
	if !slices.Contains(resp.Certificate.ExtKeyUsage, x509.ExtKeyUsageOCSPSigning) {
		return errors.New("its signer's certificate is not for OCSP signing")
	}
	return checkIssued(resp.Certificate, issuer)
}

// resultOf converts a response. It returns an error if the response is neither a revocation nor
// usable as a staple.
func resultOf(resp *ocsp.Response, leaf *x509.Certificate) (policy.OCSP, error) {
	result := policy.OCSP{ThisUpdate: resp.ThisUpdate, Expires: resp.NextUpdate}
	if resp.NextUpdate.IsZero() {
		result.Expires = resp.ThisUpdate.Add(defaultLife)
	}
	if signer := resp.Certificate; signer != nil && signer.NotAfter.Before(result.Expires) {
		result.Expires = signer.NotAfter
	}
	switch {
	case resp.Status == ocsp.Revoked:
		result.Revoked = true
	case resp.Status != ocsp.Good:
		return policy.OCSP{}, errors.New("the responder does not know the certificate")
	case !time.Now().Before(result.Expires):
		return policy.OCSP{}, errors.New("the response has expired")
	case resp.NextUpdate.After(leaf.NotAfter.Add(time.Second)): // some clients refuse that
		return policy.OCSP{}, errors.New("the response outlives the certificate")
	default:
		result.Staple = resp.Raw
	}
	return result, nil
}

// storageKey is the key under which CertMagic keeps the same chain's staple.
func storageKey(cert tls.Certificate) string {
	leaf := cert.Leaf
	names := slices.Clone(leaf.DNSNames)
	if leaf.Subject.CommonName != "" {
		names = slices.Insert(names, 0, leaf.Subject.CommonName)
	}
	for _, ip := range leaf.IPAddresses {
		names = append(names, ip.String())
	}
	names = append(names, leaf.EmailAddresses...)
	for _, uri := range leaf.URIs {
		names = append(names, uri.String())
	}
	var chain []byte
	for _, der := range cert.Certificate {
		chain = append(chain, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return certmagic.StorageKeys.OCSPStaple(&certmagic.Certificate{Names: names}, chain)
}
