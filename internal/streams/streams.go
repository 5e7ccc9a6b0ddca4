// Package streams ends the requests in flight of clients that are trusted no
// more. It touches a request when it starts and ends, and never its bytes.
package streams

import (
	"container/list"
	"crypto/x509"
	"sync"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// interval is how often the requests in flight are looked at. Looking, unlike
// a timer for each expiry, also notices when the clock is set.
const interval = 200 * time.Millisecond

// A Set holds the requests in flight of one handler. While it is empty it has
// no timer and no goroutine, so it needs no closing.
type Set struct {
	current func() (*trust.Verifier, error)

	mu       sync.Mutex
	streams  list.List
	sweeping bool
}

// A Stream is a request whose client a Verifier has accepted until some time.
type Stream struct {
	Chain    []*x509.Certificate
	Verifier *trust.Verifier
	Until    time.Time
	// End is called at most once, and not after Remove has returned. It must not block.
	End func(refusal error)

	element *list.Element // nil once removed
}

// NewSet returns a set that holds its clients to the verifier of each moment.
// If there is none, all streams end.
func NewSet(current func() (*trust.Verifier, error)) *Set { return &Set{current: current} }

// Add watches a stream until Remove.
func (s *Set) Add(stream *Stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream.element = s.streams.PushBack(stream)
	if !s.sweeping {
		s.sweeping = true
		go s.sweep()
	}
}

// Remove forgets a stream.
func (s *Set) Remove(stream *Stream) { s.remove(stream, nil) }

func (s *Set) remove(stream *Stream, refusal error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stream.element == nil {
		return
	}
	s.streams.Remove(stream.element)
	if stream.element = nil; refusal != nil {
		stream.End(refusal)
	}
}

func (s *Set) sweep() {
	for more := true; more; {
		time.Sleep(interval)
		verifier, err := s.current()
		now := time.Now()
		var due []*Stream
		due, more = s.due(verifier, now)
		// Verifying thousands of clients takes seconds, so the doubtful ones go first.
		var others []*Stream
		for _, stream := range due {
			switch {
			case err != nil:
				s.remove(stream, err)
			case !now.Before(stream.Until) || verifier.Trust().Doubts(stream.Chain):
				s.verify(stream, verifier, now)
			default:
				others = append(others, stream)
			}
		}
		began := time.Now()
		for _, stream := range others {
			if time.Since(began) > interval {
				break // they stay due, behind any that turn doubtful meanwhile
			}
			s.verify(stream, verifier, now)
		}
	}
}

func (s *Set) verify(stream *Stream, verifier *trust.Verifier, now time.Time) {
	until, refusal := verifier.AcceptedUntil(stream.Chain, now)
	if stream.Verifier, stream.Until = verifier, until; refusal != nil {
		s.remove(stream, refusal)
	}
}

// due returns the streams to verify again, and whether there are any streams at all.
func (s *Set) due(verifier *trust.Verifier, now time.Time) (due []*Stream, more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for element := s.streams.Front(); element != nil; element = element.Next() {
		if stream := element.Value.(*Stream); stream.Verifier != verifier || !now.Before(stream.Until) {
			due = append(due, stream)
		}
	}
	s.sweeping = s.streams.Len() > 0
	return due, s.sweeping
}
