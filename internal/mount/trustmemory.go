package mount

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// This file has what a trust mount is told, beside what it reads.

// Recall puts stored lists in force.
func (m *Trust) Recall(stored trust.Stored) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stored, m.recalled = m.stored.With(stored), true
	m.decideTogether()
}

// HasRecalled reports whether Recall has been called, also of a mount that this one inherits from.
func (m *Trust) HasRecalled() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.recalled
}

// Teach keeps the CAs that a peer was verified with, unless the trust has changed since.
func (m *Trust) Teach(against *trust.Trust, lessons []*x509.Certificate) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if served := m.Current(); served.SameFiles(against) {
		m.served.Store(served.Learn(lessons, time.Now()))
		m.taught = true
		m.decideTogether()
	}
}

func (m *Trust) bundlePath() string { return layout.Absolute(m.options.Path, m.plan.Bundle) }

// earlier returns the lists that the config before this one has for the same bundle,
// so that a change of options lifts no revocation.
func (m *Trust) earlier() (stored trust.Stored) {
	if m.env.ActiveTrusts == nil {
		return stored
	}
	for _, other := range m.env.ActiveTrusts() {
		if served := other.Current(); served != nil && *other.bundle.Load() == m.bundlePath() {
			stored = stored.With(served.Adopted())
		}
	}
	return stored
}

// AddWarning lets a module add to the mount's warnings whatever f returns, if
// anything. f is held to the same rules as a subscriber.
func (m *Trust) AddWarning(f func() string) (cancel func()) {
	edit := func(change func()) {
		m.mu.Lock()
		defer m.mu.Unlock()
		change()
		if f() != "" {
			m.decideTogether()
		}
	}
	edit(func() { m.notes = append(m.notes, &f) })
	return func() {
		edit(func() { m.notes = slices.DeleteFunc(m.notes, func(note *func() string) bool { return note == &f }) })
	}
}

func (m *Trust) noted() (warnings []string) {
	for _, note := range m.notes {
		if warning := (*note)(); warning != "" && !slices.Contains(warnings, warning) {
			warnings = append(warnings, warning)
		}
	}
	return warnings
}
