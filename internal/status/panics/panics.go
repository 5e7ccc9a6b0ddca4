// Package panics keeps a bug in the plugin, or in a module that it calls, from crashing Caddy.
// Start every goroutine and timer through this package, unless it does only bookkeeping.
package panics

import (
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"
)

// ErrPanic is wrapped by the error of a recovered panic.
var ErrPanic = errors.New("panic")

var logger atomic.Pointer[func(err error, stack []byte)]

// SetLogger turns recovery on. Without a logger, as in unit tests, panics are not recovered, so
// that no test can miss one.
func SetLogger(log func(err error, stack []byte)) (restore func()) {
	old := logger.Swap(&log)
	return func() { logger.Store(old) }
}

// Try returns the error of f. If f panics, Try logs the panic and returns it as an error.
func Try(f func() error) (err error) {
	log := logger.Load()
	if log == nil {
		return f()
	}
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("%w: %v", ErrPanic, value)
			(*log)(err, debug.Stack())
		}
	}()
	return f()
}

// Catch is Try for a function that returns nothing.
func Catch(f func()) error {
	return Try(func() error {
		f()
		return nil
	})
}

// Logged returns f with recovery, for work that belongs to no mount.
func Logged(f func()) func() {
	return func() { _ = Catch(f) } // Catch has logged the panic
}

// Go is the go statement with recovery.
func Go(f func()) { go Logged(f)() }

// AfterFunc is time.AfterFunc with recovery.
func AfterFunc(d time.Duration, f func()) *time.Timer { return time.AfterFunc(d, Logged(f)) }
