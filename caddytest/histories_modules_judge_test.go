package caddytest

import (
	"flag"
	"fmt"
	"slices"
	"time"
)

// This file holds the streams and requests of a case against the model of its modules.

var strictCuts = flag.Bool("strict-cuts", false, "fail a random history if a refused peer stays for over a second; for a quiet machine")

const (
	// promisedCut is how long the stream of a refused peer may go on.
	promisedCut = time.Second
	// After each step, a case makes up to this many new requests of each outcome.
	acceptedPerStep, refusedPerStep = 4, 2
)

// judgeRefusedStreams waits for the end of each stream that a step has made the model refuse.
// The step began at one time, and had been delivered or loaded at the other.
func (b *moduleBatch) judgeRefusedStreams(m *moduleHistory, began, done time.Time) error {
	for _, s := range m.streams {
		if admissionOn(s.checkpoints) != mustRefuse {
			continue
		}
		if !s.endsBy(done.Add(patience)) {
			return fmt.Errorf("%v is refused, and goes on", s)
		}
		if s.endedAt.Before(began) {
			return fmt.Errorf("%v ended before the step that refuses it: %w", s, s.cause)
		}
		took := s.endedAt.Sub(done)
		b.slowestCut = max(b.slowestCut, took)
		if *strictCuts && took > promisedCut {
			return fmt.Errorf("%v is refused, and went on for %v", s, took)
		}
		b.countCut(s)
	}
	return nil
}

func (b *moduleBatch) countCut(s *watchedStream) {
	c := s.checkpoints[slices.IndexFunc(s.checkpoints, func(c *checkpoint) bool { return c.admission() == mustRefuse })]
	if c.vacated {
		b.counts[fmt.Sprintf("streams ended by a %s that has gone", c.kind)]++
	} else {
		b.counts[fmt.Sprintf("streams ended by a %s", c.kind)]++
	}
}

// judgeOtherStreams checks the streams that must stay, and closes the rest.
func (b *moduleBatch) judgeOtherStreams(m *moduleHistory) error {
	var kept []*watchedStream
	for _, s := range m.streams {
		verdict := admissionOn(s.checkpoints)
		if verdict == mayAdmit {
			b.counts["streams that may stay or end"]++
		}
		if verdict != mustAdmit {
			m.note("%v is over", s)
			_ = s.Close() // the server may have ended it
			continue
		}
		if err := s.echo(); err != nil {
			return fmt.Errorf("%v is accepted, and ended: %w", s, err)
		}
		b.counts["streams kept"]++
		kept = append(kept, s)
	}
	m.streams = kept
	return nil
}

// judgeNewRequests tries some errands of each outcome. Those that get in stay open as streams.
func (b *moduleBatch) judgeNewRequests(m *moduleHistory) error {
	errands := m.errands()
	shuffle(m.Rand, errands)
	var accepted, refused int
	for _, e := range errands {
		switch refuser := refusedBy(m.checkpoints(e)); {
		case refuser == "" && accepted < acceptedPerStep:
			accepted++
			s, err := b.openStream(m, e)
			if err != nil {
				return fmt.Errorf("a new stream of %v is accepted, and got %w", e, err)
			}
			m.streams = append(m.streams, s)
			m.note("%v opens", s)
		case refuser != "" && refused < refusedPerStep:
			refused++
			if err := b.request(m, e); !isRefusalBy(refuser, err) {
				return fmt.Errorf("a new request of %v is refused by the %s, and its error is: %v", e, refuser, err) //nolint:errorlint // it may be nil
			}
			b.counts["new requests refused"]++
		}
	}
	return nil
}
