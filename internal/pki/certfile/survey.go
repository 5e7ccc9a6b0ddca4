package certfile

import (
	"bytes"
	"crypto/x509"
	"slices"
)

// A Survey is what can be told of a file with no password and no signature
// check. It decides which other files are read together with it.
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
	// DNSNames are those of its leaves.
	DNSNames []string
}

// Survey looks the file over.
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
	mayBePair := s.HasKey && len(certs) > 0 || unparsed && len(certs) <= MaxChain
	s.NoLeaf = damage == nil && !keystore && len(leaves) == 0 && !mayBePair
	if len(certs) <= MaxChain && slices.ContainsFunc(leaves, func(leaf *x509.Certificate) bool { return !namesIssuer(leaf, certs) }) {
		s.MayLackIssuer = true
	}
	return s
}

// HoldsKey is that part of the survey, and parses no certificate.
func (f File) HoldsKey() bool {
	doc, _ := decode(f)
	return doc.holdsKey()
}

func (d *document) holdsKey() bool {
	return d.holds(kindKeystore) || d.holds(kindKey) || d.holds(kindEncryptedKey)
}

// MayLackIssuer is that part of the survey. It is asked of every tenant, so the
// usual chain, a leaf and then shared CAs, is told without parsing the leaf.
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
