package mtls

import (
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// linger is how long HTTP/2 may take to notice that its last stream has ended.
const linger = time.Second

// Credentials are what connections are made with. Either may be nil.
type Credentials struct {
	Trust    *trust.Trust
	Identity *certfile.Pair
}

// A Pool is a transport whose connections all have the same credentials.
type Pool interface {
	http.RoundTripper
	CloseIdleConnections()
	// Cleanup may end requests that are in flight.
	Cleanup() error
}

// A Switch sends each request through the pool of the current credentials.
type Switch struct {
	newPool func(Credentials) (Pool, error)

	mu          sync.Mutex
	credentials Credentials
	current     *generation // nil until a request needs it
	closed      bool
}

type generation struct {
	pool     Pool
	inFlight atomic.Int64
	retired  atomic.Bool
	cleanup  sync.Once
}

// NewSwitch returns a switch that has no credentials yet.
func NewSwitch(newPool func(Credentials) (Pool, error)) *Switch { return &Switch{newPool: newPool} }

// SetTrust applies to all requests that begin after it.
func (s *Switch) SetTrust(trust *trust.Trust) { s.change(func() { s.credentials.Trust = trust }) }

// SetIdentity applies to all requests that begin after it.
func (s *Switch) SetIdentity(pair *certfile.Pair) {
	s.mu.Lock()
	same := s.credentials.Identity == pair
	s.mu.Unlock()
	if !same {
		s.change(func() { s.credentials.Identity = pair })
	}
}

// Close lets requests in flight finish. Later requests still work, but keep no connection open.
func (s *Switch) Close() { s.change(func() { s.closed = true }) }

// change retires the current pool, and leaves it to the next request to make a new pool. If that
// fails, the request fails and the next request tries again. No request uses the old credentials.
func (s *Switch) change(apply func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	apply()
	if old := s.current; old != nil {
		s.current = nil
		old.inFlight.Add(1)
		old.retired.Store(true)
		panics.Go(old.release) // closing a connection writes to it
	}
}

// Prepare makes the pool before the first request, so that an error shows early.
func (s *Switch) Prepare() error {
	g, err := s.acquire()
	if err == nil {
		g.release()
	}
	return err
}

func (s *Switch) acquire() (*generation, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.current
	if g == nil {
		pool, err := s.newPool(s.credentials)
		if err != nil {
			return nil, err
		}
		g = &generation{pool: pool}
		if g.retired.Store(s.closed); !s.closed {
			s.current = g
		}
	}
	g.inFlight.Add(1)
	return g, nil
}

func (g *generation) release() {
	if g.inFlight.Add(-1); !g.retired.Load() {
		return
	}
	g.pool.CloseIdleConnections()
	panics.AfterFunc(linger, func() {
		if g.pool.CloseIdleConnections(); g.inFlight.Load() == 0 {
			g.cleanup.Do(func() { _ = g.pool.Cleanup() }) // there is nobody to tell
		}
	})
}

// RoundTrip implements http.RoundTripper.
func (s *Switch) RoundTrip(req *http.Request) (*http.Response, error) {
	g, err := s.acquire()
	if err != nil {
		return nil, err
	}
	resp, err := g.pool.RoundTrip(req)
	// An upgraded connection has left the pool, and its body must stay writable.
	if err != nil || resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		g.release()
		return resp, err
	}
	resp.Body = &body{ReadCloser: resp.Body, generation: g}
	return resp, nil
}

// A body holds its generation until it is closed.
type body struct {
	io.ReadCloser
	generation *generation
	once       sync.Once
}

func (b *body) Close() error {
	defer b.once.Do(b.generation.release)
	return b.ReadCloser.Close()
}
