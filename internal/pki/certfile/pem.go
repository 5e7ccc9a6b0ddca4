package certfile

import (
	"bytes"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"slices"
)

const (
	dashes      = "-----"
	beginMarker = dashes + "BEGIN"
	endMarker   = dashes + "END"
)

// labels maps PEM labels to kinds. The labels have no spaces here, since some tools turn spaces
// into line breaks.
var labels = map[string]kind{
	"CERTIFICATE":           kindCertificate,
	"X509CERTIFICATE":       kindCertificate,
	trustedLabel:            kindCertificate,
	"PKCS7":                 kindCertificate,
	"PKCS#7SIGNEDDATA":      kindCertificate,
	"CMS":                   kindCertificate,
	"PRIVATEKEY":            kindKey,
	"RSAPRIVATEKEY":         kindKey,
	"ECPRIVATEKEY":          kindKey,
	"DSAPRIVATEKEY":         kindKey,
	"ENCRYPTEDPRIVATEKEY":   kindEncryptedKey,
	"PKCS12":                kindKeystore,
	"X509CRL":               kindCRL,
	"ECPARAMETERS":          kindParameters,
	"DHPARAMETERS":          kindParameters,
	"PUBLICKEY":             kindPublicKey,
	"RSAPUBLICKEY":          kindPublicKey,
	"CERTIFICATEREQUEST":    kindRequest,
	"NEWCERTIFICATEREQUEST": kindRequest,
}

const trustedLabel, sshLabel = "TRUSTEDCERTIFICATE", "OPENSSHPRIVATEKEY"

var (
	// The length of the IV is spelled out because line breaks may be lost.
	encryptionHeader = regexp.MustCompile(
		`^Proc-Type:4,ENCRYPTEDDEK-Info:(DES[A-Z0-9-]*,[[:xdigit:]]{16}|[A-Z0-9-]+,[[:xdigit:]]{32})`)

	// debris matches what is left of a block whose first line was damaged: a piece of a marker, the
	// base64 of the start of a DER object, or the base64 of a PEM marker.
	debris = regexp.MustCompile(`-----B(E(G(IN?)?)?)?(\s|$|-)|(--|[–—])(BEGIN|END)\b|\b(BEGIN|END) [A-Z0-9 ]+(--|[–—])` +
		`|\bMI[A-Za-z0-9+/]{40}|LS0tLS1[A-Za-z0-9]`)

	errCutShort = errors.New("is cut short")
)

// readPEM is stricter than encoding/pem, which silently skips a damaged block. It is more lenient
// about line breaks and indentation.
func (d *document) readPEM(text []byte) error {
	for n := 1; ; n++ {
		gap, rest, found := bytes.Cut(text, []byte(beginMarker))
		if isDebris(gap) {
			return fmt.Errorf("PEM block %d is cut short, or its BEGIN line is damaged", n)
		}
		if !found {
			if n == 1 {
				return errForeign
			}
			return nil
		}
		var err error
		if text, err = d.readBlock(rest); err != nil {
			return fmt.Errorf("PEM block %d %w", n, err)
		}
	}
}

// readBlock reads from just after "-----BEGIN" and returns what follows the block.
func (d *document) readBlock(text []byte) ([]byte, error) {
	label, text, _ := bytes.Cut(text, []byte(dashes))
	body, text, _ := bytes.Cut(text, []byte(endMarker))
	endLabel, text, closed := bytes.Cut(text, []byte(dashes))
	if !closed || bytes.Contains(body, []byte(beginMarker)) {
		return nil, errCutShort
	}
	name := withoutSpace(label)
	if !bytes.Equal(label, endLabel) && !bytes.Equal(name, withoutSpace(endLabel)) {
		return nil, errors.New("has a BEGIN and an END line that differ")
	}
	if string(name) == sshLabel {
		return nil, errSSHKey
	}
	b := block{kind: labels[string(name)]}
	if b.kind == "" {
		return nil, errors.New("is of a type that has no use in TLS")
	}

	// The decoder skips line ends, so a tidy block needs no copy.
	encoded := body
	if slices.ContainsFunc([]byte(" \t\v\f:"), func(c byte) bool { return bytes.IndexByte(body, c) >= 0 }) {
		encoded = withoutSpace(body)
		if header := encryptionHeader.FindSubmatch(encoded); header != nil && b.kind == kindKey {
			b.kind, b.cipher = kindEncryptedKey, string(header[1])
			encoded = encoded[len(header[0]):]
		}
	}
	var err error
	b.der, err = base64.RawStdEncoding.AppendDecode(nil, bytes.TrimRight(encoded, "=\r\n"))
	if err != nil {
		return nil, errors.New("holds characters that are not base64")
	}
	if !bytes.HasPrefix(bytes.TrimPrefix(body, []byte("\r")), []byte("\n")) || !bytes.HasSuffix(body, []byte("\n")) {
		d.repaired("restored the line breaks and indentation")
	}
	switch {
	case b.kind == kindCertificate && isPKCS7(b.der):
		return text, d.readPKCS7(b.der)
	case string(name) == trustedLabel:
		return text, d.readTrusted(b.der)
	case b.cipher == "" && !isOneDERObject(b.der):
		return nil, errors.New("has lost or gained bytes")
	}
	d.blocks = append(d.blocks, b)
	return text, nil
}

// isDebris tells the remains of a block from a comment between blocks.
func isDebris(gap []byte) bool {
	gap = bytes.TrimSuffix(gap, []byte{0}) // a C program may write the end of its string
	if len(bytes.TrimSpace(gap)) == 0 {
		return false
	}
	const escape, endOfFile = 0x1b, 0x1a // terminal colours, and DOS's copy
	binary := bytes.ContainsFunc(gap, func(r rune) bool {
		return r < ' ' && !isSpace(byte(r)) && r != escape && r != endOfFile
	})
	return binary || bytes.HasSuffix(gap, []byte("-")) || debris.Match(gap)
}

// onlyBlocks returns a PEM file without the blocks that are labelled as another kind, whether or
// not those are damaged. If keys are wanted, it keeps only the first key.
func onlyBlocks(f File, wanted kind) File {
	pieces := bytes.SplitAfter(f.Data, []byte(beginMarker))
	f.Data = bytes.Clone(bytes.TrimSuffix(pieces[0], []byte(beginMarker)))
	kept := 0
	for _, piece := range pieces[1:] {
		piece = bytes.TrimSuffix(piece, []byte(beginMarker))
		label, _, _ := bytes.Cut(piece, []byte(dashes))
		_, after, closed := bytes.Cut(piece, slices.Concat([]byte(endMarker), label, []byte(dashes)))
		k := labels[string(withoutSpace(label))]
		isWanted := k == wanted && (wanted != kindKey || kept == 0)
		hasDoubtfulLabel := !closed && (k == "" || bytes.Contains(piece, []byte(endMarker)))
		if isWanted || hasDoubtfulLabel {
			f.Data, kept = append(append(f.Data, beginMarker...), piece...), kept+1
		} else {
			f.Data = append(f.Data, after...)
		}
	}
	return f
}
