// Package fault names what can be wrong with a mount. One reason code stands
// for a fault in errors, logs, status, metrics and events alike.
package fault

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// A Reason is the code of a fault. Users depend on the codes, so they must not change.
type Reason string

// Reasons that make the files unusable.
const (
	Missing     Reason = "missing"
	Empty       Reason = "empty"
	Unreadable  Reason = "unreadable"
	TooLarge    Reason = "too_large"
	Unstable    Reason = "unstable"
	Malformed   Reason = "malformed"
	Encrypted   Reason = "encrypted"
	Ambiguous   Reason = "ambiguous"
	KeyMismatch Reason = "key_mismatch"
	MissingName Reason = "missing_name"

	NameConflict Reason = "name_conflict"
	OlderCRL     Reason = "older_crl"
	CacheLocked  Reason = "cache_locked"
	// InternalError is a panic in the work for a mount.
	InternalError Reason = "internal_error"
)

// Reasons why a certificate that was parsed, and fits its key, may still fail for clients. The
// allow option can turn each of them off.
const (
	Expired          Reason = "expired"
	NotYetValid      Reason = "not_yet_valid"
	Temporary        Reason = "temporary"
	WrongUsage       Reason = "wrong_usage"
	WrongKeyType     Reason = "wrong_key_type"
	NoStaple         Reason = "no_staple"
	LostIntermediate Reason = "lost_intermediate"
	LostName         Reason = "lost_name"
	Untrusted        Reason = "untrusted"
	Revoked          Reason = "revoked"
)

// ExpiresSoon is reported only by the command line, for --valid-for.
const ExpiresSoon Reason = "expires_soon"

// CheckAllowable returns an error unless the allow option accepts this reason.
func (r Reason) CheckAllowable() error {
	allowed := []Reason{Expired, NotYetValid, Temporary, WrongUsage, WrongKeyType, NoStaple, LostIntermediate, LostName, Untrusted, Revoked}
	if !slices.Contains(allowed, r) {
		return fmt.Errorf("%q cannot be allowed; choose from %v", r, allowed)
	}
	return nil
}

// Reasons returns the codes as reasons.
func Reasons(codes []string) (reasons []Reason) {
	for _, code := range codes {
		reasons = append(reasons, Reason(code))
	}
	return reasons
}

// A Fault says what is wrong with a file. It never quotes the file's bytes,
// which may be a key.
type Fault struct {
	Reason Reason
	File   string // empty when the directory as a whole is at fault
	Cause  string
	Remedy string
}

// New returns a fault with a formatted cause.
func New(reason Reason, file, format string, args ...any) *Fault {
	return &Fault{Reason: reason, File: file, Cause: fmt.Sprintf(format, args...)}
}

// Fix adds the remedy.
func (f *Fault) Fix(remedy string) *Fault {
	f.Remedy = remedy
	return f
}

// In returns a copy of the fault that is attributed to file.
func (f Fault) In(file string) *Fault {
	f.File = file
	return &f
}

// Absent reports whether the fault is only that nothing has arrived yet.
func (f *Fault) Absent() bool {
	return f != nil && (f.Reason == Missing || f.Reason == Empty)
}

// InContent reports whether the fault lies in the file's content, so that reading the same bytes
// again cannot clear it.
func (f *Fault) InContent() bool {
	return f.Reason != Missing && f.Reason != Unreadable && f.Reason != Unstable
}

// Message describes the fault of the mount at path.
func (f *Fault) Message(path string) string {
	msg := path + ": "
	if f.File != "" {
		msg += f.File + ": "
	}
	msg += cut(f.Cause, maxCause) + " (" + string(f.Reason) + ")"
	if f.Remedy != "" {
		msg += "; " + f.Remedy
	}
	return Printable(msg)
}

// Gravest returns the first fault that is not [Fault.Absent], or else the first fault. A missing
// file may be excused, so it must not hide a broken file beside it.
func Gravest(faults ...*Fault) *Fault {
	var first *Fault
	for _, f := range faults {
		if f != nil && !f.Absent() {
			return f
		}
		if first == nil {
			first = f
		}
	}
	return first
}

// Bounds on text from certificates, which can be as long as a file.
const maxField, maxCause = 256, 2048

// Brief is Printable for one field of a certificate, cut to a bounded length.
func Brief(s string) string { return Printable(cut(s, maxField)) }

// BriefError is Brief for an error that may quote several fields, so its limit is higher.
func BriefError(err error) string { return Printable(cut(err.Error(), maxCause)) }

func cut(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	return strings.ToValidUTF8(s[:limit], "") + "..."
}

// Printable escapes control characters and invalid UTF-8. Names and paths
// come from files that others write, and end up in terminals and labels.
func Printable(s string) string {
	if !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' }) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if r != utf8.RuneError && strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			quoted := strconv.QuoteToASCII(s[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		s = s[size:]
	}
	return b.String()
}
