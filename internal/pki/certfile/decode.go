// Package certfile turns bytes into a checked certificate pair or trust bundle. It does no I/O and
// reads no clock.
//
// It accepts any file whose meaning is certain, and says what is wrong with any other file. It
// never skips anything that might be a damaged block.
package certfile

import (
	"bytes"
	"errors"
	"slices"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Limits on what a mount may hold.
const (
	MaxPairFile   = 1 << 20
	MaxBundleFile = 8 << 20
	MaxCRLFile    = 32 << 20
	MaxChain      = 32
)

// A File is a file's content, or the fault that kept it from being read.
type File struct {
	Name  string
	Data  []byte
	Fault *fault.Fault
}

// kind is what a block holds, in the words that a message uses for it.
type kind string

const (
	kindCertificate  kind = "a certificate"
	kindKey          kind = "a private key"
	kindEncryptedKey kind = "an encrypted private key"
	kindKeystore     kind = "a PKCS#12 keystore"
	kindCRL          kind = "a CRL"
	kindParameters   kind = "key parameters"
	kindPublicKey    kind = "a public key"
	kindRequest      kind = "a certificate request"
)

// A block is one DER object of a file.
type block struct {
	kind kind
	der  []byte
	// cipher is the DEK-Info header of a key in OpenSSL's older encryption.
	cipher string
	// rejected is what the trust settings of a certificate rule out.
	rejected purposes
}

// A document is the decoded blocks of a file.
type document struct {
	blocks  []block
	repairs []string
	pkcs7   bool
}

// maxWrappings bounds how often a file may have been base64-encoded.
const maxWrappings = 3

var (
	errBlank   = errors.New("is empty")
	errForeign = errors.New("holds no PEM, DER or PKCS#12 data")
)

// decode splits a file into blocks. With a fault it also returns the whole
// blocks that came before the damage.
func decode(f File) (document, *fault.Fault) {
	var doc document
	if f.Fault != nil {
		return doc, f.Fault
	}
	switch err := doc.read(f.Data, maxWrappings); {
	case errors.Is(err, errBlank):
		return doc, fault.New(fault.Empty, f.Name, "%v", err).Fix("wait for the issuer, or put the content back")
	case err != nil:
		return doc, Malformed(f.Name, err)
	}
	return doc, nil
}

func (d *document) read(data []byte, wrappings int) error {
	if err := recognizeForeign(data); err != nil {
		return err
	}
	if isPKCS7(data) && !looksLikeDER(data) { // BER
		return d.readPKCS7(data)
	}
	if looksLikeDER(data) {
		return d.readDER(data)
	}
	text, err := d.plainText(data)
	if err != nil {
		return err
	}
	if bytes.Contains(text, []byte(dashes)) {
		return d.readPEM(text)
	}
	inner, ok := unwrapBase64(text)
	if !ok || wrappings == 0 {
		return errForeign
	}
	d.repaired("decoded base64")
	return d.read(inner, wrappings-1)
}

func (d *document) repaired(what string) {
	if !slices.Contains(d.repairs, what) {
		d.repairs = append(d.repairs, what)
	}
}

func (d *document) holds(k kind) bool {
	return slices.ContainsFunc(d.blocks, func(b block) bool { return b.kind == k })
}

// lacks describes a file that holds something other than what is wanted.
func (d *document) lacks(file string, wanted kind) *fault.Fault {
	found := kind("nothing usable")
	if len(d.blocks) > 0 {
		found = d.blocks[0].kind
	}
	return fault.New(fault.Malformed, file, "holds %s, where %s belongs", found, wanted).
		Fix("check which file goes under which name")
}

// repairNotes words the repairs of one file for the operator.
func repairNotes(file string, repairs []string) []string {
	var notes []string
	for _, repair := range repairs {
		notes = append(notes, "repaired "+file+": "+repair)
	}
	return notes
}
