package certfile

import (
	"bytes"
	"crypto/x509"
	"errors"
	"slices"

	"golang.org/x/crypto/cryptobyte"
	"golang.org/x/crypto/cryptobyte/asn1"
)

// looksLikeDER tells a SEQUENCE from text that begins with the digit 0.
func looksLikeDER(data []byte) bool {
	if len(data) <= 2 || data[0] != byte(asn1.SEQUENCE) {
		return false
	}
	hasLongLength := data[1] > 0x80 && data[1] <= 0x84
	return hasLongLength || data[2] == byte(asn1.INTEGER) || isOneDERObject(data)
}

func isOneDERObject(der []byte) bool {
	var (
		input   = cryptobyte.String(der)
		content cryptobyte.String
		tag     asn1.Tag
	)
	return input.ReadAnyASN1(&content, &tag) && input.Empty()
}

// readDER reads one or more concatenated DER objects.
func (d *document) readDER(data []byte) error {
	for input := cryptobyte.String(data); len(bytes.TrimLeft(input, "\r\n")) > 0; {
		var der cryptobyte.String
		if !input.ReadASN1Element(&der, asn1.SEQUENCE) {
			return errors.New("is DER data that is cut short or damaged")
		}
		if isPKCS7(der) {
			if err := d.readPKCS7(der); err != nil {
				return err
			}
			continue
		}
		k, err := classify(der)
		if err != nil {
			return err
		}
		d.blocks = append(d.blocks, block{kind: k, der: der})
	}
	return nil
}

// classify tells the kind of a DER object from the tags of its fields, since DER has no label.
func classify(der []byte) (kind, error) {
	fields, tags := outline(der)
	is := func(want ...asn1.Tag) bool { return slices.Equal(tags, want) }
	switch {
	case is(asn1.SEQUENCE, asn1.SEQUENCE, asn1.BIT_STRING):
		// Only a CRL has a date directly inside its signed part.
		if _, inner := outline(fields[0]); slices.Contains(inner, asn1.UTCTime) || slices.Contains(inner, asn1.GeneralizedTime) {
			return kindCRL, nil
		}
		if _, err := x509.ParseCertificateRequest(der); err == nil {
			return kindRequest, nil
		}
		return kindCertificate, nil
	case is(asn1.SEQUENCE, asn1.OCTET_STRING):
		return kindEncryptedKey, nil
	case is(asn1.SEQUENCE, asn1.BIT_STRING), is(asn1.INTEGER, asn1.INTEGER):
		return kindPublicKey, nil
	case len(tags) == 0:
	case bytes.Equal(fields[0], []byte{byte(asn1.INTEGER), 1, 3}): // version 3
		return kindKeystore, nil
	case tags[0] == asn1.INTEGER:
		return kindKey, nil
	}
	return "", errForeign
}

// outline returns the first few fields of a SEQUENCE, and their tags.
func outline(der cryptobyte.String) (fields []cryptobyte.String, tags []asn1.Tag) {
	var content cryptobyte.String
	if !der.ReadASN1(&content, asn1.SEQUENCE) {
		return nil, nil
	}
	for range 5 {
		var (
			field cryptobyte.String
			tag   asn1.Tag
		)
		if !content.ReadAnyASN1Element(&field, &tag) {
			break
		}
		fields, tags = append(fields, field), append(tags, tag)
	}
	return fields, tags
}
