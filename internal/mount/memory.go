package mount

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// This file holds the inputs that higher layers give a mount: stored values, OCSP responses and
// accept.

// memory tracks what a mount has loaded from storage and saved to it. It survives a reload.
type memory struct {
	recalled bool
	// accepts counts the calls of Accept that changed something.
	accepts int
	// savedChain and savedPair are the revisions at which the chain and the pair were last saved.
	savedChain, savedPair Revision
}

// A Revision tells whether a mount has changed since it was saved.
type Revision struct {
	chain   [sha256.Size]byte
	accepts int
}

// A Memory is what must be stored so that a mount makes the same decisions after a restart.
type Memory struct {
	LastGood policy.Chain
	// Sound is the most recent pair with no fault and no doubt, or nil.
	Sound *policy.Entry
	// Recalled is set once the mount has been given what is stored.
	Recalled bool
	// ChainChanged and PairChanged are set if the mount has changed since Saved.
	ChainChanged, PairChanged bool
	// Accepted is set if Accept was called since Saved. The stored values must then be replaced or
	// deleted.
	Accepted bool
	Revision Revision
}

// Memory returns what is to be stored.
func (m *Mount) Memory() Memory {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := Memory{LastGood: m.pairs.LastGood, Recalled: m.memory.recalled, Revision: Revision{accepts: m.memory.accepts}}
	if main := m.pairs.Main(); main.Sound() {
		now.Sound = main
	}
	if pair := now.LastGood.Pair; pair != nil {
		digest := sha256.New()
		for _, der := range pair.TLS.Certificate {
			digest.Write(der)
		}
		digest.Write(strconv.AppendBool(nil, now.LastGood.Public))
		digest.Sum(now.Revision.chain[:0])
	}
	now.ChainChanged, now.PairChanged = now.Revision != m.memory.savedChain, now.Revision != m.memory.savedPair
	now.Accepted = m.memory.accepts != m.memory.savedChain.accepts
	return now
}

// Saved says that storage is up to date with a revision.
func (m *Mount) Saved(r Revision) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.memory.savedChain = r
	if m.source.options.Persist {
		m.memory.savedPair = r
	}
}

// Recall gives the mount its stored chain and pair, either of which may be absent. complete is false
// if storage could be read only in part. After a complete call, further calls do nothing.
func (m *Mount) Recall(chain policy.Chain, persisted *certfile.Pair, complete bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.memory.recalled {
		return
	}
	m.memory.recalled = complete
	if chain.Pair != nil || persisted != nil {
		m.pairs = m.pairs.Restore(chain, persisted, m.source.options.Rules, m.source.currentRoots(), time.Now())
		m.decide()
	}
}

// SetBootstrap sets the bootstrap certificate, unless the mount already has a real certificate.
func (m *Mount) SetBootstrap(pair *certfile.Pair) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pairs.Newest == nil || m.pairs.Newest.Bootstrap {
		m.pairs.Newest = policy.NewEntry(pair)
		m.pairs.Newest.Bootstrap = true
		m.decide()
	}
}

// SetOCSP records the OCSP response for a pair, if the mount still has that pair.
func (m *Mount) SetOCSP(pair *certfile.Pair, response policy.OCSP) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pairs = m.pairs.WithOCSP(pair, response)
	m.decide()
}

// ErrNothingToAccept is the error of an accept that would change nothing.
var ErrNothingToAccept = errors.New("there is nothing to accept: the files on disk are already in use, and nothing earlier is kept; " +
	"if you expected new files, they have not arrived here yet")

// Accept forgets the earlier pairs and the last good chain, and serves the files as a new mount would.
// It returns the pair that is now served. storedDiffers means that storage has a different pair, so
// there is something to forget even if the mount has nothing.
func (m *Mount) Accept(storedDiffers bool) (*policy.Entry, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := policy.Unusable(m.currentFiles(time.Now()), m.source.options.Rules); f != nil {
		return nil, &StartError{Path: m.Path(), Fault: f}
	}
	isUnsaved := m.memory.accepts != m.memory.savedChain.accepts && !m.source.options.Glob
	if !m.pairs.Overrides() && !storedDiffers && !isUnsaved {
		return nil, fmt.Errorf("%s: %w", fault.Printable(m.Path()), ErrNothingToAccept)
	}
	m.pairs = policy.Pairs{Held: cmp.Or(m.pairs.Held, m.pairs.Newest)} // the pair on disk keeps its OCSP response
	m.memory.recalled = true
	m.memory.accepts++
	m.decide()
	return m.pairs.Newest, nil
}
