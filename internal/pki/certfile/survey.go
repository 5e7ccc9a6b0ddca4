package certfile

import (
	"bytes"
	"crypto/x509"
	"slices"
)

// A Survey is what can be learned about a file without a password or a signature check. It decides
// which other files are read together with the file.
type Survey struct {
	// HasKey is set for a key or a keystore, encrypted or not.
	HasKey bool
	// MayLackIssuer is set if a leaf comes without its issuer, or is encrypted.
	MayLackIssuer bool
	// NoLeaf is set if the file is undamaged and has nothing to serve: only a
	// key, only CAs, or such things as DH parameters.
	NoLeaf bool
	// Foreign is set if the file is in no format for certificates or keys.
	Foreign bool
	// DNSNames are the DNS names of the file's leaf certificates.
	DNSNames []string
}

// Survey returns the file's survey.
func (f File) Survey() Survey {
	doc, damage := decode(f)
	keystore := doc.holds(kindKeystore)
	s := Survey{HasKey: doc.holdsKey(), MayLackIssuer: keystore}
	s.Foreign = damage != nil && damage.Cause == errForeign.Error()
	var certs, leaves []*x509.Certificate
	unparsed := false
	for _, b := range doc.blocks {
		if b.kind != kindCertificate {
			continue
		}
		cert, err := parseShared(b.der)
		if err != nil {
			unparsed = true
			continue
		}
		// openssl req -x509 marks a server's own certificate as a CA.
		if certs = append(certs, cert); !cert.IsCA || len(cert.DNSNames)+len(cert.IPAddresses) > 0 {
			leaves, s.DNSNames = append(leaves, cert), append(s.DNSNames, cert.DNSNames...)
		}
	}
	mayBePair := s.HasKey && len(certs) > 0
	mayHaveUnparsedLeaf := unparsed && len(certs) <= MaxChain
	mayHaveLeaf := keystore || mayBePair || mayHaveUnparsedLeaf
	s.NoLeaf = damage == nil && len(leaves) == 0 && !mayHaveLeaf
	if len(certs) <= MaxChain && slices.ContainsFunc(leaves, func(leaf *x509.Certificate) bool { return !namesIssuer(leaf, certs) }) {
		s.MayLackIssuer = true
	}
	return s
}

// HoldsKey returns [Survey.HasKey] without parsing any certificate.
func (f File) HoldsKey() bool {
	doc, _ := decode(f)
	return doc.holdsKey()
}

func (d *document) holdsKey() bool {
	return d.holds(kindKeystore) || d.holds(kindKey) || d.holds(kindEncryptedKey)
}

// MayLackIssuer returns [Survey.MayLackIssuer]. It runs for every tenant, so it recognizes the
// usual chain, a leaf followed by shared CAs, without parsing the leaf.
func (f File) MayLackIssuer() bool {
	doc, _ := decode(f)
	named := false
	for i := 1; i < len(doc.blocks); i++ {
		ca, err := parseShared(doc.blocks[i].der)
		if err != nil || !ca.IsCA {
			return f.Survey().MayLackIssuer
		}
		first := doc.blocks[0].der
		named = named || len(ca.SubjectKeyId) > 0 && bytes.Contains(first, ca.SubjectKeyId) && bytes.Contains(first, ca.RawSubject)
	}
	return !named && f.Survey().MayLackIssuer
}

// namesIssuer reports whether one of the certificates may have issued cert.
func namesIssuer(cert *x509.Certificate, certs []*x509.Certificate) bool {
	return slices.ContainsFunc(certs, func(ca *x509.Certificate) bool { return MayHaveIssued(ca, cert.RawIssuer, cert.AuthorityKeyId) })
}
