package certfile

import (
	"crypto/x509"
	"encoding/asn1"
	"errors"
	"slices"
)

// purposes is a set of the two things that a CA is trusted for in TLS.
type purposes uint8

const (
	forServers purposes = 1 << iota
	forClients
	forBoth = forServers | forClients
)

var purposesByOID = map[string]purposes{"1.3.6.1.5.5.7.3.1": forServers, "1.3.6.1.5.5.7.3.2": forClients, "2.5.29.37.0": forBoth}

func purposesOf(usages []asn1.ObjectIdentifier) (p purposes) {
	for _, usage := range usages {
		p |= purposesByOID[usage.String()]
	}
	return p
}

// readTrusted reads OpenSSL's TRUSTED CERTIFICATE: a certificate, followed by its trust settings.
// As in OpenSSL, if the settings list trusted purposes, every other purpose is rejected.
func (d *document) readTrusted(data []byte) error {
	var (
		cert     asn1.RawValue
		settings struct {
			Trust  []asn1.ObjectIdentifier `asn1:"optional"`
			Reject []asn1.ObjectIdentifier `asn1:"optional,tag:0"`
			Alias  string                  `asn1:"optional,utf8"`
			KeyID  []byte                  `asn1:"optional"`
			Other  []asn1.RawValue         `asn1:"optional,tag:1"`
			// Unknown catches a field with a damaged tag, which may have been Reject.
			Unknown asn1.RawValue `asn1:"optional"`
		}
	)
	rest, err := asn1.Unmarshal(data, &cert)
	if err == nil && len(rest) > 0 {
		rest, err = asn1.Unmarshal(rest, &settings)
	}
	if err != nil || len(rest) > 0 || settings.Unknown.FullBytes != nil {
		return errors.New("has lost or gained bytes, or its trust settings are damaged")
	}
	rejected := purposesOf(settings.Reject)
	if settings.Trust != nil {
		rejected |= forBoth &^ purposesOf(settings.Trust)
	}
	d.blocks = append(d.blocks, block{kind: kindCertificate, der: cert.FullBytes, rejected: rejected})
	return nil
}

// restrict returns the CA without the rejected purposes, or nil if no purpose is left. crypto/x509
// enforces a root's extended key usage on the whole chain, so a copy of the CA with a narrower
// usage is enough.
func restrict(ca *x509.Certificate, rejected purposes) *x509.Certificate {
	usage := x509.ExtKeyUsageServerAuth
	switch rejected {
	case 0:
		return ca
	case forBoth:
		return nil
	case forServers:
		usage = x509.ExtKeyUsageClientAuth
	}
	limited := len(ca.ExtKeyUsage)+len(ca.UnknownExtKeyUsage) > 0 && !slices.Contains(ca.ExtKeyUsage, x509.ExtKeyUsageAny)
	if limited && !slices.Contains(ca.ExtKeyUsage, usage) {
		return nil
	}
	narrow := *ca
	narrow.ExtKeyUsage, narrow.UnknownExtKeyUsage = []x509.ExtKeyUsage{usage}, nil
	return &narrow
}
