package certfile

import (
	"bytes"
	"cmp"
	"encoding/asn1"
	"errors"
	"math/big"
	"runtime"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

const (
	// MaxIterations bounds the rounds of key derivation that one read of a mount
	// may cost, summed over its files. OpenSSL's default is 2,048 a derivation,
	// and OWASP advises 600,000.
	MaxIterations = 5_000_000
	// cheapIterations is the most that may run without a slot in derivations. That many take some
	// milliseconds.
	cheapIterations = 50_000
)

// derivations is a semaphore that limits how many costly key derivations run at once.
var derivations = make(chan struct{}, max(2, runtime.GOMAXPROCS(0)/2))

// An opener decrypts keys and keystores within one budget of iterations.
type opener struct {
	password    []byte
	hasPassword bool
	spent       int64
}

// newOpener takes the content of the password file, if there is one.
func newOpener(password *File) *opener {
	if password == nil {
		return &opener{}
	}
	return &opener{password: bytes.TrimRight(toText(password.Data), "\r\n"), hasPassword: true}
}

func (o *opener) locked(file string, what kind) *fault.Fault {
	if !o.hasPassword {
		return fault.New(fault.Encrypted, file, "holds %s, and no password is given", what).Fix("set password_file")
	}
	f := fault.New(fault.Encrypted, file, "holds %s that the password does not open", what)
	switch {
	case len(o.password) == 0:
		return f.Fix("check password_file, which is empty")
	case bytes.IndexByte(o.password, 0) >= 0:
		return f.Fix("save password_file as UTF-8: it looks like UTF-16 with no byte-order mark")
	case len(bytes.TrimSpace(o.password)) < len(o.password):
		return f.Fix("check password_file, where the spaces at either end count")
	}
	return f.Fix("check password_file")
}

// derive charges a block's iterations to the budget, and then runs decrypt. A costly derivation
// first waits for a slot in derivations.
func (o *opener) derive(file string, b block, decrypt func() *fault.Fault) (f *fault.Fault) {
	ifCostly, ifForbidden := encryptAgain, decryptKey
	if b.kind == kindKeystore {
		ifCostly, ifForbidden = convertKeystore, convertKeystore
	}
	var cost int64
	if b.cipher == "" { // OpenSSL's older encryption has one round
		cost = iterations(b.der, 0)
	}
	if o.spent+cost > MaxIterations {
		return fault.New(fault.TooLarge, file, "asks for more than %d iterations of key derivation", MaxIterations).Fix(ifCostly)
	}
	o.spent += cost
	if o.spent > cheapIterations {
		derivations <- struct{}{}
		defer func() { <-derivations }()
	}
	// The libraries panic on algorithms that FIPS 140-only mode forbids. They also pass lengths
	// from the file to crypto/cipher, which panics on a wrong length.
	defer func() {
		if failure := recover(); failure != nil {
			f = Malformed(file, cmp.Or(forbiddenBy(failure, ifForbidden), errors.New("holds encrypted data that is damaged")))
		}
	}()
	return decrypt()
}

// iterations sums the iteration counts in a PKCS#8 or PKCS#12 structure. PBKDF2, the older PBE
// schemes and the MAC all write the count as an INTEGER after a salt.
func iterations(der []byte, depth int) (sum int64) {
	const maxDepth = 24
	afterSalt := false
	for len(der) > 0 && depth < maxDepth {
		var (
			value asn1.RawValue
			err   error
		)
		if der, err = asn1.Unmarshal(der, &value); err != nil {
			break
		}
		switch {
		case value.Tag == asn1.TagInteger && afterSalt:
			count := new(big.Int).SetBytes(value.Bytes)
			if count.BitLen() > 32 {
				return MaxIterations + 1
			}
			sum += count.Int64()
		case value.IsCompound, value.Tag == asn1.TagOctetString && isOneDERObject(value.Bytes):
			sum += iterations(value.Bytes, depth+1)
		}
		afterSalt = value.Tag == asn1.TagOctetString
	}
	return sum
}
