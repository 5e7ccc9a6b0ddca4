package certfile

import (
	"crypto/x509"
	"time"
)

// NextDate returns the first moment after now at which one of the certificates becomes valid or
// expires, or the zero time.
func NextDate(certs []*x509.Certificate, now time.Time) time.Time {
	var next time.Time
	for _, cert := range certs {
		next = Soonest(now, next, cert.NotBefore, cert.NotAfter.Add(time.Nanosecond))
	}
	return next
}

// Soonest returns the first of the times that is after now, or the zero time.
func Soonest(now time.Time, times ...time.Time) time.Time {
	var first time.Time
	for _, t := range times {
		if t.After(now) && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}
