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

// This file has what a mount is handed from above: stored values, staples and accept.

// memory is how a mount stands with storage. It is inherited.
type memory struct {
	recalled bool
	// accepts counts the calls of Accept that changed something.
	accepts int
	// savedChain and savedPair are the revisions that storage was last brought up to.
	savedChain, savedPair Revision
}

// A Revision tells whether a mount has changed since it was saved.
type Revision struct {
	chain   [sha256.Size]byte
	accepts int
}

// A Memory is what a restart needs to decide as before.
type Memory struct {
	LastGood policy.Chain
	// Sound is the most recent pair with no fault and no doubt, or nil.
	Sound *policy.Entry
	// Recalled is set once the mount has been given what is stored.
	Recalled bool
	// ChainChanged and PairChanged are set if the mount has changed since Saved.
	ChainChanged, PairChanged bool
	// Accepted is set if Accept is among those changes, so that stored values must go.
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

// Recall gives the mount what was stored, or with complete false the part that could be
// read. Either value may be absent. It does nothing once it has been complete.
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

// SetBootstrap sets the bootstrap certificate, unless the mount has had a real one.
func (m *Mount) SetBootstrap(pair *certfile.Pair) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.pairs.Newest == nil || m.pairs.Newest.Bootstrap {
		m.pairs.Newest = policy.NewEntry(pair)
		m.pairs.Newest.Bootstrap = true
		m.decide()
	}
}

// SetOCSP stores what a responder said of a pair, if the mount still has that pair.
func (m *Mount) SetOCSP(pair *certfile.Pair, response policy.OCSP) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pairs = m.pairs.WithOCSP(pair, response)
	m.decide()
}

// ErrNothingToAccept is the error of an accept that would change nothing.
var ErrNothingToAccept = errors.New("there is nothing to accept: the files on disk are already in use, and nothing earlier is kept; " +
	"if you expected new files, they have not arrived here yet")

// Accept forgets the earlier pairs and the last good chain, and serves the files as a new
// mount would. It returns that pair. storedDiffers says that storage has a pair to forget.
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
