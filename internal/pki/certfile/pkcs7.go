package certfile

import (
	"bytes"
	encasn1 "encoding/asn1"
	"errors"

	"github.com/smallstep/pkcs7"
	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

var errDamagedPKCS7 = errors.New("is PKCS#7 data that is cut short or damaged")

// isPKCS7 goes by content, since CAs also label such data CERTIFICATE.
func isPKCS7(data []byte) bool {
	const (
		signedData = "\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x02" // OID 1.2.840.113549.1.7.2
		maxHeader  = 6
	)
	head := data[:min(len(data), maxHeader+len(signedData))]
	return bytes.Contains(head, []byte(signedData)) && data[0] == byte(asn1.SEQUENCE)
}

// readPKCS7 reads the certificates and CRLs of a PKCS#7 bundle.
func (d *document) readPKCS7(data []byte) error {
	const maxDepth = 24
	if rest, ok := skipBER(data, maxDepth); !ok || len(bytes.Trim(rest, "\r\n")) > 0 {
		return errDamagedPKCS7
	}
	bundle, err := pkcs7.Parse(data)
	if err != nil && refusedByGo.MatchString(err.Error()) {
		return &unusableError{"is PKCS#7 data with a certificate that Go cannot use: " + err.Error(), "supply the certificates as PEM"}
	}
	if err != nil {
		return errDamagedPKCS7
	}
	d.pkcs7 = true
	for _, cert := range bundle.Certificates {
		d.blocks = append(d.blocks, block{kind: kindCertificate, der: cert.Raw})
	}
	for _, crl := range bundle.CRLs {
		der, err := encasn1.Marshal(crl)
		if err != nil {
			return errDamagedPKCS7
		}
		d.blocks = append(d.blocks, block{kind: kindCRL, der: der})
	}
	return nil
}

// skipBER returns the data that follows one well-formed BER value. It limits depth and size before
// the PKCS#7 library sees the data: the library recurses without limit, and takes quadratic time
// on a value of indefinite length.
func skipBER(data []byte, depth int) (rest []byte, ok bool) {
	const indefinite, constructed, longTag, maxFields = 0x80, 0x20, 0x1f, 1000
	if depth == 0 || len(data) < 2 || data[0]&longTag == longTag {
		return nil, false
	}
	if data[1] == indefinite {
		data = data[2:]
		for range maxFields {
			if data, ok = skipBER(data, depth-1); !ok {
				break
			}
			if rest, ended := bytes.CutPrefix(data, []byte{0, 0}); ended {
				return rest, true
			}
		}
		return nil, false
	}

	var (
		input  = cryptobyte.String(data)
		fields cryptobyte.String
		tag    asn1.Tag
	)
	ok = input.ReadAnyASN1(&fields, &tag)
	for ok && tag&constructed != 0 && !fields.Empty() {
		fields, ok = skipBER(fields, depth-1)
	}
	return input, ok
}
