package caddytest

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file has the upstreams, requests and streams of the cases whose modules change.

// echoUpstream starts a TLS server that answers at once and then echoes, and returns its URL.
func echoUpstream(t testing.TB, cert *pki.Cert) string {
	b := newBackend(t)
	b.Config.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		r.URL.Path = "/rpc"
		b.ServeHTTP(w, r)
	})
	return b.serve(cert).URL
}

func (b *moduleBatch) client(m *moduleHistory, e errand, http2 bool) *Client {
	client := NewClient("127.0.0.1:"+b.ports[e.listener], TLS(m.name(e.host), e.client.Cert), http2)
	client.URL += e.path
	return client
}

// request runs an errand on a fresh connection.
func (b *moduleBatch) request(m *moduleHistory, e errand) error {
	client := b.client(m, e, false)
	defer client.CloseIdleConnections()
	return client.Try()
}

// isRefusalBy reports whether an error is how that kind of module refuses.
func isRefusalBy(kind moduleKind, err error) bool {
	switch kind {
	case handlerModule:
		return errors.Is(err, StatusError(http.StatusForbidden))
	case transportModule:
		return errors.Is(err, StatusError(http.StatusBadGateway))
	}
	return isAlert(err) && !errors.As(err, new(*tls.CertificateVerificationError))
}

// A watchedStream is an HTTP/2 request without end, on a connection of its own.
type watchedStream struct {
	duplex
	errand      errand
	checkpoints []*checkpoint
	number      int
	echoes      chan struct{}
	// ended is closed once endedAt and cause are set.
	ended   chan struct{}
	endedAt time.Time
	cause   error
}

func (s *watchedStream) String() string {
	return fmt.Sprintf("stream %d of %v, through %v,", s.number, s.errand, s.checkpoints)
}

func (b *moduleBatch) openStream(m *moduleHistory, e errand) (*watchedStream, error) {
	d, err := dialStream(b.T.Context(), b.client(m, e, true), false)
	if err != nil {
		return nil, err
	}
	b.counts["streams opened"]++
	s := &watchedStream{
		duplex: d, errand: e, checkpoints: m.checkpoints(e), number: b.counts["streams opened"],
		echoes: make(chan struct{}, 1), ended: make(chan struct{}),
	}
	go s.watch()
	return s, s.echo()
}

// watch notes the moment at which the stream ends, however late the test looks.
func (s *watchedStream) watch() {
	defer close(s.ended)
	for {
		if _, err := s.Read(make([]byte, 1)); err != nil {
			s.endedAt, s.cause = time.Now(), err
			return
		}
		select {
		case s.echoes <- struct{}{}:
		default: // the body of an error page is no echo
		}
	}
}

func (s *watchedStream) echo() error {
	if _, err := s.Write([]byte{1}); err != nil {
		return err
	}
	select {
	case <-s.echoes:
		return nil
	case <-s.ended:
		return s.cause
	case <-time.After(patience):
		return errNoEcho
	}
}

func (s *watchedStream) endsBy(deadline time.Time) bool {
	select {
	case <-s.ended:
		return true
	case <-time.After(max(time.Until(deadline), 10*time.Millisecond)):
		return false
	}
}

// A steadyErrand is one whose outcome a step must not change, not even for a moment.
type steadyErrand struct {
	errand
	history  *moduleHistory
	accepted bool
}

// keepRequesting runs the errands in turn until stop is called, which returns each case's first fault.
func (b *moduleBatch) keepRequesting(errands []steadyErrand, reloading bool) (stop func() map[*moduleHistory]error) {
	var requests, resets int
	faults := make(map[*moduleHistory]error)
	stopping, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for ; len(errands) > 0; requests++ {
			select {
			case <-stopping:
				return
			case <-time.After(2 * time.Millisecond):
			}
			e := errands[requests%len(errands)]
			switch err := b.request(e.history, e.errand); {
			case e.accepted == (err == nil), faults[e.history] != nil:
			case !e.accepted:
				faults[e.history] = fmt.Errorf("the request of %v is refused before and after the step, and got in during it", e.errand)
			case reloading && wasReset(err): // Caddy does that while it swaps listeners
				resets++
			default:
				faults[e.history] = fmt.Errorf("the request of %v is accepted before and after the step, and during it got %w", e.errand, err)
			}
		}
	}()
	return func() map[*moduleHistory]error {
		close(stopping)
		<-stopped
		b.counts["requests during a step"] += requests
		b.counts["resets during a reload"] += resets
		return faults
	}
}
