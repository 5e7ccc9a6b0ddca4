package mount

import (
	"slices"
	"sync"
)

// subscribers is a list of functions that is read far more often than it changes.
type subscribers[F any] struct {
	mu   sync.RWMutex
	list []*F
}

// add adds f, and returns a function that removes it. A call of f may still be running after cancel
// returns.
func (s *subscribers[F]) add(f F) (cancel func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.list = append(s.list, &f)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.list = slices.DeleteFunc(slices.Clone(s.list), func(other *F) bool { return other == &f })
	}
}

func (s *subscribers[F]) all() []*F {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.list
}
