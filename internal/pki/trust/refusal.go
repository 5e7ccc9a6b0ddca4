package trust

import (
	"crypto/x509"
	"errors"
	"fmt"
)

// A Reason says why a peer was refused. The codes are public interface.
type Reason string

// The reasons.
const (
	Untrusted  Reason = "untrusted"
	Expired    Reason = "expired"
	Revoked    Reason = "revoked"
	WrongUsage Reason = "wrong_usage"
	WrongName  Reason = "wrong_name"
	NoCRL      Reason = "no_crl"
	Denied     Reason = "denied"
)

// Reasons lists them all.
var Reasons = []Reason{Untrusted, Expired, Revoked, WrongUsage, WrongName, NoCRL, Denied}

// A refusal is the error of a peer that does not get in.
type refusal struct {
	reason Reason
	error
}

func (r *refusal) Unwrap() error { return r.error }

func refuse(reason Reason, format string, args ...any) error {
	return &refusal{reason, fmt.Errorf(format, args...)}
}

// ReasonOf names the error of a Verifier, or of crypto/x509.
func ReasonOf(err error) Reason {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r.reason
	}
	if _, ok := errors.AsType[x509.HostnameError](err); ok {
		return WrongName
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok {
		switch invalid.Reason {
		case x509.Expired:
			return Expired
		case x509.IncompatibleUsage:
			return WrongUsage
		}
	}
	return Untrusted
}
