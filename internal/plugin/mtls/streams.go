package mtls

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

// A streamSet holds the requests in flight of one handler. While it is empty it has
// no timer and no goroutine, so it needs no closing.
type streamSet struct {
	current func() (*trust.Verifier, error)

	mu       sync.Mutex
	streams  list.List
	sweeping bool
}

// A stream is a request whose client a Verifier has accepted until some time.
type stream struct {
	Chain    []*x509.Certificate
	Verifier *trust.Verifier
	Until    time.Time
	// End is called at most once, and not after Remove has returned. It must not block.
	End func(refusal error)

	element *list.Element // nil once removed
}

// newStreamSet returns a set that holds its clients to the verifier of each moment.
// If there is none, all streams end.
func newStreamSet(current func() (*trust.Verifier, error)) *streamSet {
	return &streamSet{current: current}
}

// Add watches a stream until Remove.
func (s *streamSet) Add(stream *stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stream.element = s.streams.PushBack(stream)
	if !s.sweeping {
		s.sweeping = true
		go s.sweep()
	}
}

// Remove forgets a stream.
func (s *streamSet) Remove(stream *stream) { s.remove(stream, nil) }

func (s *streamSet) remove(stream *stream, refusal error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stream.element == nil {
		return
	}
	s.streams.Remove(stream.element)
	stream.element = nil
	if refusal != nil {
		stream.End(refusal)
	}
}

func (s *streamSet) sweep() {
	for more := true; more; {
		time.Sleep(interval)
		verifier, err := s.current()
		now := time.Now()
		var due []*stream
		due, more = s.due(verifier, now)
		// Verifying thousands of clients takes seconds, so the doubtful ones go first.
		var others []*stream
		for _, stream := range due {
			switch {
			case err != nil:
				s.remove(stream, err)
			case !now.Before(stream.Until) || verifier.Trust().MayBeRejected(stream.Chain):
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

func (s *streamSet) verify(stream *stream, verifier *trust.Verifier, now time.Time) {
	until, refusal := verifier.AcceptedUntil(stream.Chain, now)
	stream.Verifier, stream.Until = verifier, until
	if refusal != nil {
		s.remove(stream, refusal)
	}
}

// due returns the streams to verify again, and whether there are any streams at all.
func (s *streamSet) due(verifier *trust.Verifier, now time.Time) (due []*stream, more bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for element := s.streams.Front(); element != nil; element = element.Next() {
		if stream := element.Value.(*stream); stream.Verifier != verifier || !now.Before(stream.Until) {
			due = append(due, stream)
		}
	}
	s.sweeping = s.streams.Len() > 0
	return due, s.sweeping
}
