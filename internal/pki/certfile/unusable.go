package certfile

import (
	"bytes"
	"errors"
	"regexp"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// An unusableError describes content that is undamaged, but cannot be used as it is. A fresh copy
// would not help, so each such error has its own remedy.
type unusableError struct{ cause, remedy string }

func (e *unusableError) Error() string { return e.cause }

func isUnusable(err error) bool {
	_, ok := errors.AsType[*unusableError](err)
	return ok
}

// Each command in a remedy has a test that runs it and loads the result.
const (
	convertJKS        = "convert it with `keytool -importkeystore -srckeystore OLD -destkeystore NEW -deststoretype pkcs12`"
	convertKeystore   = "convert it to unencrypted PEM with `openssl pkcs12 -legacy -nodes -in OLD -out NEW`"
	convertTrustStore = "convert it with `openssl pkcs12 -legacy -nokeys -in OLD -out NEW`"
	encryptAgain      = "encrypt the key again with `openssl pkey -provider legacy -provider default -aes256 -in OLD -out NEW`"
	decryptKey        = "decrypt the key with `openssl pkey -provider legacy -provider default -in OLD -out NEW`"
	nameTheCurve      = "convert the key with `openssl pkey -ec_param_enc named_curve -in OLD -out NEW`, and have its certificate issued for the result"
	issueForAnother   = "issue the certificate for another key, such as ECDSA P-256 or RSA 2048"
)

var (
	errJavaKeystore   = &unusableError{"is a Java keystore", convertJKS}
	errSSHKey         = &unusableError{"is an SSH key", "supply the certificate's own key"}
	errUnmarkedUTF16  = &unusableError{"holds UTF-16 with no byte-order mark at the start of the file", "save all of it as UTF-8"}
	errMixedEncodings = &unusableError{"begins as UTF-16, and joins text of different encodings", "save each part as UTF-8, and join them again"}
	errArchive        = &unusableError{"is a compressed archive", "unpack it"}
	errBERKeystore    = &unusableError{"is a PKCS#12 keystore in BER, where only DER is read", convertKeystore}
	errExplicitCurve  = &unusableError{"holds an EC key with explicit curve parameters, which TLS does not allow", nameTheCurve}
	errScheme         = &unusableError{
		"holds a key that is encrypted with a scheme other than PBKDF2 (SHA-1 or SHA-256) and AES or DES in CBC mode", encryptAgain,
	}
)

// recognizeForeign returns an error for the unsupported formats that can be recognized by their
// first bytes.
func recognizeForeign(data []byte) error {
	for _, format := range []struct {
		magic string
		err   error
	}{
		{"\xfe\xed\xfe\xed", errJavaKeystore},
		{"\xce\xce\xce\xce", errJavaKeystore},
		{"\x1f\x8b", errArchive},
		{"PK\x03\x04", errArchive},
		{"\x30\x80\x02\x01\x03", errBERKeystore},
		{"ssh-", errSSHKey},
		{"PuTTY-User-Key-File", errSSHKey},
	} {
		if bytes.HasPrefix(data, []byte(format.magic)) {
			return format.err
		}
	}
	return nil
}

// refusedByGo matches the errors that crypto/x509 gives for some certificates that real CAs issue.
// The errors have no types. Any other error is taken to mean damage.
var refusedByGo = regexp.MustCompile(`negative serial number|unsupported elliptic curve|invalid ECDSA parameters` +
	`|incorrectly marked critical|duplicate extension|missing NULL parameters|unsupported string type|invalid PrintableString`)

// Malformed is the fault of a file that cannot be parsed, with its remedy.
func Malformed(file string, err error) *fault.Fault {
	f := fault.New(fault.Malformed, file, "%v", err)
	if unusable, ok := errors.AsType[*unusableError](err); ok {
		return f.Fix(unusable.remedy)
	}
	return f.Fix("replace it with a whole copy from the issuer")
}
