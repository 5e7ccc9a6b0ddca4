package mount

import (
	"fmt"
	"maps"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// This file has what a trust mount gets from storage and from the accept command.

// trustMemory is what a trust mount knows of storage. The mount of the next config inherits it.
type trustMemory struct {
	// stored are CRLs from storage that the next decision puts in force.
	stored trust.Stored
	// recalled is set once storage has answered.
	recalled bool
	// trouble is the error of the last attempt to load or store the CRLs, or nil.
	trouble error
	// accepts counts the calls of Accept that changed something.
	accepts int
	// forgotten are the CRLs that Accept has dropped. They are remembered because another replica may
	// store them again. The map is never changed in place.
	forgotten map[trust.ListID]bool
	// savedKept is the value that storage was last known to have for the kept CAs. It is nil
	// until storage has answered.
	savedKept []byte
}

// Recall puts stored CRLs in force. It returns them without the CRLs that Accept has dropped.
func (m *Trust) Recall(stored trust.Stored) trust.Stored {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.memory.recalled = true
	return m.adopt(stored)
}

// KnownCRLs returns the CRLs that the mount has parsed, so that storage need not supply them.
func (m *Trust) KnownCRLs() []*trust.CRL {
	m.mu.Lock()
	defer m.mu.Unlock()
	_, crls := m.onDisk().Content()
	crls = append(crls, m.memory.stored.CRLs()...)
	if served := m.State().Noted; served != nil {
		crls = append(crls, served.AllCRLs()...)
	}
	return crls
}

// Adopt takes over the CRLs of running mounts that have the same bundle but different options, so that
// changing an option never unblocks a revoked certificate. Call it before the mount starts.
func (m *Trust) Adopt(byBundle map[string][]*TrustState) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.State().Noted != nil {
		return
	}
	for _, other := range byBundle[m.plan.FirstBundle(m.path)] {
		m.adopt(other.Noted.Adopted())
	}
}

// SavedKept returns the value that storage was last known to have for the kept CAs, or nil.
func (m *Trust) SavedKept() []byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.memory.savedKept
}

// SetSavedKept records the value that storage has for the kept CAs. The first call also restores
// the CAs that were kept before a restart, unless the mount is a host that appeared after the
// start.
func (m *Trust) SetSavedKept(text []byte, kept trust.Stored) {
	m.mu.Lock()
	defer m.mu.Unlock()
	isFirst := m.memory.savedKept == nil && m.memory.accepts == 0
	m.memory.savedKept = append([]byte{}, text...)
	if isFirst && !m.place.arrived {
		m.adopt(kept)
	}
}

func (m *Trust) adopt(stored trust.Stored) trust.Stored {
	stored = stored.Without(m.memory.forgotten)
	m.memory.stored = m.memory.stored.With(stored)
	m.decideTogether()
	return stored
}

// HasRecalled reports whether Recall has been called on this mount, or on a mount that it inherits
// from.
func (m *Trust) HasRecalled() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.memory.recalled
}

// SetStorageError records why the CRLs could not be loaded or stored. nil means that storage works.
func (m *Trust) SetStorageError(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.memory.trouble = err
}

// Accept forgets the CRLs and the CAs that are no longer on disk, and serves the files as a
// new mount would.
func (m *Trust) Accept() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	now, old, c := time.Now(), m.State().Noted, m.candidate()
	d := m.decision(c.Restarted(), nil, trust.News{}, now)
	if d.Serve == nil {
		return &StartError{Path: m.path, Fault: d.Fault}
	}
	var dropped []trust.ListID
	if old != nil {
		dropped = old.ListsBeyond(d.Serve)
	}
	isUnsaved := m.memory.accepts > 0 && m.memory.trouble != nil
	if len(dropped)+len(c.AtRestart) == 0 && !d.Serve.Adds(old) && !isUnsaved {
		return fmt.Errorf("%s: %w", fault.Printable(m.path), ErrNothingToAccept)
	}

	forgotten := make(map[trust.ListID]bool)
	maps.Copy(forgotten, m.memory.forgotten)
	for _, id := range dropped {
		forgotten[id] = true
	}
	m.memory.forgotten = forgotten
	m.memory.accepts++
	m.plan = m.plan.Restarted()
	f := &m.files[bundles]
	f.candidate, f.outdated = f.candidate.Restarted(), true
	f.reader.task.Wake()
	m.publish(d, now)
	return nil
}
