// Package certfile turns bytes into a checked certificate pair or trust
// bundle. It does no I/O and reads no clock.
//
// It takes any file whose meaning is certain and refuses the rest by name.
// Nothing that might be a damaged block is ever skipped.
package certfile

import (
	"bytes"
	"errors"
	"slices"

	"github.com/certmount/caddy-certmount/internal/fault"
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
	kindCRL          kind = "a revocation list"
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
}

// A document is a file with its encoding taken off.
type document struct {
	blocks  []block
	repairs []string
}

// maxWrappings bounds how often a file may have been base64-encoded.
const maxWrappings = 3

var errForeign = errors.New("holds no PEM, DER or PKCS#12 data")

// decode splits a file into blocks. With a fault it also returns the whole
// blocks that came before the damage.
func decode(f File) (document, *fault.Fault) {
	var doc document
	if f.Fault != nil {
		return doc, f.Fault
	}
	if len(bytes.Trim(f.Data, " \t\r\n\ufeff")) == 0 || isBlankUTF16(f.Data) {
		return doc, fault.New(fault.Empty, f.Name, "is empty").Fix("wait for the issuer, or put the content back")
	}
	if err := doc.read(f.Data, maxWrappings); err != nil {
		return doc, Malformed(f.Name, err)
	}
	return doc, nil
}

func (d *document) read(data []byte, wrappings int) error {
	if err := recognizeForeign(data); err != nil {
		return err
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

// foreignFormat is a format that we know and do not read.
type foreignFormat struct{ name, remedy string }

func (f *foreignFormat) Error() string { return "is " + f.name }

var (
	errJavaKeystore = &foreignFormat{"a Java keystore", "convert it with keytool -importkeystore -deststoretype pkcs12"}
	errPKCS7        = &foreignFormat{"a PKCS#7 bundle", "convert it with openssl pkcs7 -print_certs"}
	errSSHKey       = &foreignFormat{"an SSH key", "supply the certificate's own key"}
	errTrusted      = &foreignFormat{"an OpenSSL trusted certificate", "convert it with openssl x509"}
	errArchive      = &foreignFormat{"a compressed archive", "unpack it"}
	errBER          = &foreignFormat{"BER data of indefinite length", "export it again with openssl"}
)

func recognizeForeign(data []byte) error {
	for _, format := range []struct {
		magic string
		err   error
	}{
		{"\xfe\xed\xfe\xed", errJavaKeystore},
		{"\xce\xce\xce\xce", errJavaKeystore},
		{"\x1f\x8b", errArchive},
		{"PK\x03\x04", errArchive},
		{"\x30\x80", errBER},
		{"ssh-", errSSHKey},
		{"PuTTY-User-Key-File", errSSHKey},
	} {
		if bytes.HasPrefix(data, []byte(format.magic)) {
			return format.err
		}
	}
	return nil
}

// Malformed is the fault of a file that cannot be parsed, with its remedy.
func Malformed(file string, err error) *fault.Fault {
	f := fault.New(fault.Malformed, file, "%v", err)
	if foreign, ok := errors.AsType[*foreignFormat](err); ok {
		return f.Fix(foreign.remedy)
	}
	return f.Fix("replace it with a whole copy from the issuer")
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
