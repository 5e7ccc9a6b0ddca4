// Package staple keeps OCSP staples fresh in the background, so that neither a
// handshake nor a rotation waits for a responder.
package staple

import (
	"context"
	"crypto/fips140"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
)

// pauses lie between failed tries. The last one repeats.
var pauses = [...]time.Duration{2 * time.Second, 10 * time.Second, time.Minute, 10 * time.Minute, time.Hour}

// quietFailures are not warned of: a responder may not know a new certificate yet.
const quietFailures = 3

var errExpired = errors.New("the staple expired before the responder gave a newer one")

// A Result is what is known of a certificate's status. The zero value is nothing.
type Result struct {
	// Staple is an unexpired response that says "good", or nil.
	Staple []byte
	// Revoked holds until a later response says "good".
	Revoked bool

	thisUpdate, expires time.Time
}

// untilRefresh returns the time that is left of the first half of its life.
func (r Result) untilRefresh() time.Duration {
	return time.Until(r.thisUpdate.Add(r.expires.Sub(r.thisUpdate) / 2))
}

// A Fetcher follows certificates until its context ends.
type Fetcher struct {
	ctx        context.Context
	client     *http.Client
	store      store
	responders pools
	warn       func(*x509.Certificate, error)
}

// NewFetcher returns a fetcher that shares staples with CertMagic through
// storage. It calls warn once for a run of failures, and when a staple expires.
func NewFetcher(ctx context.Context, storage certmagic.Storage, warn func(cert *x509.Certificate, err error)) *Fetcher {
	return &Fetcher{
		ctx: ctx,
		client: &http.Client{
			Timeout: requestTimeout,
			// Requests are hours apart, so no connection is kept.
			Transport:     &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
		store: store{storage: storage},
		warn:  warn,
	}
}

// Follow refreshes a certificate's staple at half its life, starting from the
// last result if there is one. It does nothing if the leaf names no responder.
//
// It calls update after every try and when the staple expires: from another
// goroutine, under no lock, and one call at a time. Neither Follow nor stop
// blocks, so a call that is under way may end after stop has returned.
func (f *Fetcher) Follow(cert tls.Certificate, last Result, update func(Result)) (stop func()) {
	if len(cert.Leaf.OCSPServer) == 0 {
		return func() {}
	}
	ctx, cancel := context.WithCancel(f.ctx)
	fo := &follower{fetcher: f, ctx: ctx, cert: cert, update: update, result: last}
	fo.mu.Lock()
	defer fo.mu.Unlock()
	fo.schedule(last.untilRefresh())
	context.AfterFunc(ctx, func() {
		fo.mu.Lock()
		defer fo.mu.Unlock()
		fo.stopTimers()
	})
	return cancel
}

// Wait returns when no call to storage is in flight, or after a few seconds.
// Call it after the context has ended and before the storage is cleaned up.
func (f *Fetcher) Wait() { f.store.close() }

// A follower is the state of one call to Follow.
type follower struct {
	fetcher *Fetcher
	ctx     context.Context
	cert    tls.Certificate
	update  func(Result)

	mu       sync.Mutex
	result   Result
	failures int
	// The expiry has its own timer, since a refresh may be waiting for a responder.
	refresh, expiry *time.Timer
	unsent, sending bool
}

// schedule sets both timers. The caller holds the lock.
func (fo *follower) schedule(pause time.Duration) {
	fo.stopTimers()
	if fo.ctx.Err() != nil {
		return
	}
	fo.refresh = time.AfterFunc(pause, func() { fo.fetcher.responders.submit(responderHost(fo.cert.Leaf), fo.try) })
	if fo.result.Staple != nil {
		fo.expiry = time.AfterFunc(time.Until(fo.result.expires), fo.expire)
	}
}

func (fo *follower) stopTimers() {
	for _, timer := range []*time.Timer{fo.refresh, fo.expiry} {
		if timer != nil {
			timer.Stop()
		}
	}
}

func responderHost(leaf *x509.Certificate) string {
	if u, err := url.Parse(leaf.OCSPServer[0]); err == nil {
		return u.Host
	}
	return ""
}

func (fo *follower) try() {
	if fo.ctx.Err() != nil {
		return
	}
	fo.mu.Lock()
	known := fo.result
	fo.mu.Unlock()

	// OCSP names a certificate by SHA-1 digests, on which FIPS 140-only mode panics.
	// They protect nothing, and the client verifies the staple itself.
	var (
		result Result
		err    error
	)
	fips140.WithoutEnforcement(func() { result, err = fo.fetcher.fetch(fo.ctx, fo.cert, known) })

	fo.mu.Lock()
	if result.Revoked || time.Now().Before(result.expires) {
		fo.result = result
	}
	pause := fo.result.untilRefresh()
	if pause > 0 {
		fo.failures = 0
	} else {
		pause = pauses[min(fo.failures, len(pauses)-1)]
		fo.failures++
	}
	if fo.failures != quietFailures+1 {
		err = nil
	}
	fo.schedule(pause)
	fo.mu.Unlock()
	fo.report(err)
}

func (fo *follower) expire() {
	fo.mu.Lock()
	// A refresh may have ended just as the timer fired.
	expired := fo.result.Staple != nil && !time.Now().Before(fo.result.expires)
	if expired {
		fo.result = Result{}
	}
	fo.mu.Unlock()
	if expired {
		fo.report(errExpired)
	}
}

// report warns of err, if any, and passes on the current result. If an update
// is under way its goroutine does that next, so that results arrive in order.
func (fo *follower) report(err error) {
	if err != nil && fo.ctx.Err() == nil {
		fo.fetcher.warn(fo.cert.Leaf, err)
	}
	fo.mu.Lock()
	defer fo.mu.Unlock()
	fo.unsent = true
	for fo.unsent && !fo.sending && fo.ctx.Err() == nil {
		result := fo.result
		fo.unsent, fo.sending = false, true
		fo.mu.Unlock()
		fo.update(result)
		fo.mu.Lock()
		fo.sending = false
	}
}
