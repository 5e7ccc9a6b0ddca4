// Package staple keeps OCSP staples fresh in the background, so that neither a
// handshake nor a rotation waits for a responder. The mounts hold the results,
// which therefore outlive a reload.
package staple

import (
	"context"
	"crypto/fips140"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
	"golang.org/x/sync/semaphore"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// pauses are the waits after each failed try. The last pause repeats.
var pauses = [...]time.Duration{2 * time.Second, 10 * time.Second, time.Minute, 10 * time.Minute, time.Hour}

const (
	// quietFailures is how many tries may fail without a warning. A responder may not know a new
	// certificate yet.
	quietFailures = 3
	// maxRequests limits the requests in flight to one responder.
	maxRequests     = 8
	pauseAfterPanic = time.Minute
)

var errExpired = errors.New("the staple expired before the responder gave a newer one")

// A Fetcher keeps the staples of certificates fresh until its context ends.
type Fetcher struct {
	ctx     context.Context
	client  *http.Client
	storage store.Client
	warn    func(*x509.Certificate, error)
	trying  *semaphore.Weighted // each running try holds one unit, so that Wait can wait for them

	mu       sync.Mutex
	followed map[*mount.Mount]stops
	// slots has a semaphore for each responder's host, so that a hanging responder delays no
	// other.
	slots map[string]*semaphore.Weighted
}

// stops maps each pair that is followed to the function that stops following it.
type stops map[*certfile.Pair]func()

// NewFetcher returns a fetcher that shares staples with CertMagic through
// storage. It calls warn once for a run of failures, and when a staple expires.
func NewFetcher(ctx context.Context, storage certmagic.Storage, warn func(cert *x509.Certificate, err error)) *Fetcher {
	return &Fetcher{
		ctx: ctx, storage: store.NewClient(storage), warn: warn, trying: semaphore.NewWeighted(math.MaxInt64),
		followed: make(map[*mount.Mount]stops), slots: make(map[string]*semaphore.Weighted),
		client: &http.Client{
			Timeout: requestTimeout,
			// Requests are hours apart, so no connection is kept.
			Transport:     &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true},
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
}

// Follow keeps the pairs of a mount stapled. Subscribe it to a [mount.Source].
func (f *Fetcher) Follow(_, state *mount.State) {
	f.mu.Lock()
	defer f.mu.Unlock()
	m := state.Mount
	last, next := f.followed[m], make(stops)
	for _, e := range state.ToStaple() {
		if stop := last[e.Pair]; stop != nil {
			next[e.Pair] = stop
		} else if address, _ := state.Options().Stapling.Responder(e); address != "" {
			next[e.Pair] = f.follow(m, e.Pair, address, e.Response())
		} else if !e.Response().Expires.IsZero() { // clear a response from an earlier config
			panics.Go(func() { m.SetOCSP(e.Pair, policy.OCSP{}) })
		}
	}
	for pair, stop := range last {
		if next[pair] == nil {
			stop()
		}
	}
	f.followed[m] = next
	if len(next) == 0 {
		delete(f.followed, m)
	}
}

// Wait returns when the context has ended and no call to storage is under way.
func (f *Fetcher) Wait() {
	<-f.ctx.Done()
	_ = f.trying.Acquire(context.Background(), math.MaxInt64) // that context never ends
}

// A job keeps one certificate stapled. Only its timer runs it, so it needs no lock.
type job struct {
	fetcher   *Fetcher
	cert      tls.Certificate
	responder string
	slots     *semaphore.Weighted

	result   policy.OCSP
	failures int
	due      time.Time // of the next try
}

// A holder is the mount that a certificate belongs to.
type holder interface {
	SetOCSP(*certfile.Pair, policy.OCSP)
	Panicked(error)
}

// follow refreshes a staple halfway through its lifetime, starting from the last result. It
// updates the mount after every try, and when the staple expires.
func (f *Fetcher) follow(m holder, pair *certfile.Pair, responder string, last policy.OCSP) (stop func()) {
	var host string
	if u, err := url.Parse(responder); err == nil {
		host = u.Host
	}
	if f.slots[host] == nil {
		f.slots[host] = semaphore.NewWeighted(maxRequests)
	}
	j := &job{fetcher: f, cert: pair.WithLeaf(), responder: responder, slots: f.slots[host], result: last, due: time.Now().Add(untilRefresh(last))}
	ctx, cancel := context.WithCancel(f.ctx)
	var timer *time.Timer
	timer = panics.AfterFunc(math.MaxInt64, func() {
		pause := pauseAfterPanic
		err := panics.Catch(func() {
			j.run(ctx)
			if ctx.Err() == nil {
				m.SetOCSP(pair, j.result)
			}
			pause = j.pause()
		})
		if ctx.Err() == nil {
			timer.Reset(pause)
		}
		if err != nil {
			m.Panicked(err)
		}
	})
	timer.Reset(j.pause())
	context.AfterFunc(ctx, func() { timer.Stop() })
	return cancel
}

// untilRefresh returns the time until a response is halfway through its lifetime.
func untilRefresh(r policy.OCSP) time.Duration {
	return max(0, time.Until(r.ThisUpdate.Add(r.Expires.Sub(r.ThisUpdate)/2)))
}

func (j *job) pause() time.Duration {
	if j.result.Staple != nil {
		return min(time.Until(j.due), time.Until(j.result.Expires))
	}
	return time.Until(j.due)
}

func (j *job) run(ctx context.Context) {
	if !time.Now().Before(j.due) {
		err := j.try(ctx)
		pause := untilRefresh(j.result)
		if pause > 0 {
			j.failures = 0
		} else {
			pause = pauses[min(j.failures, len(pauses)-1)]
			j.failures++
		}
		j.due = time.Now().Add(pause)
		if j.failures == quietFailures+1 && err != nil && ctx.Err() == nil {
			j.fetcher.warn(j.cert.Leaf, err)
		}
	}
	if j.result.Staple != nil && !time.Now().Before(j.result.Expires) {
		j.result = policy.OCSP{}
		j.fetcher.warn(j.cert.Leaf, errExpired)
	}
}

// try fetches once. It gives up when the current staple expires, so that the staple is dropped on
// time.
func (j *job) try(ctx context.Context) (err error) {
	if j.result.Staple != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, j.result.Expires)
		defer cancel()
	}
	if err := j.slots.Acquire(ctx, 1); err != nil {
		return err
	}
	defer j.slots.Release(1)
	if err := j.fetcher.trying.Acquire(ctx, 1); err != nil {
		return err
	}
	defer j.fetcher.trying.Release(1)
	// OCSP identifies a certificate by SHA-1 digests, which panic in FIPS 140-only mode. Those
	// digests protect nothing, and the client verifies the staple itself.
	fips140.WithoutEnforcement(func() { j.result, err = j.fetcher.fetch(ctx, j.cert, j.responder, j.result) })
	return err
}
