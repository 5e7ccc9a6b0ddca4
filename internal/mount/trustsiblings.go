package mount

import (
	"slices"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// trustSources are the absolute paths that a trust mount reads. Mounts with the
// same bundle are siblings, and look at each other's sources under no lock.
type trustSources struct {
	bundle string
	lists  []string
}

func (m *Trust) bundlePath() string { return layout.Absolute(m.options.Path, m.plan.Bundle) }

func (m *Trust) publishSources() {
	sources := &trustSources{bundle: m.bundlePath()}
	for _, file := range m.files[lists].candidate.Lists {
		if len(file.Lists) > 0 {
			sources.lists = append(sources.lists, layout.Absolute(m.options.Path, file.Name))
		}
	}
	m.sources.Store(sources)
}

// siblings returns the mounts of the active config that have this one's bundle.
// They include this one unless its config is loading, or has been replaced.
func (m *Trust) siblings() (siblings []*Trust) {
	if m.env.ActiveTrusts == nil {
		return nil
	}
	bundle := m.bundlePath()
	for _, other := range m.env.ActiveTrusts() {
		if other.sources.Load().bundle == bundle {
			siblings = append(siblings, other)
		}
	}
	return siblings
}

// earlier returns what the config before this one serves from the same bundle,
// so that a change of options lifts no revocation.
func (m *Trust) earlier() (served []*trust.Trust) {
	for _, sibling := range m.siblings() {
		if t := sibling.Current(); t != nil {
			served = append(served, t)
		}
	}
	return served
}

// AddWarning lets a module add to the mount's warnings whatever f returns, if
// anything. f is held to the same rules as a subscriber.
func (m *Trust) AddWarning(f func() string) (cancel func()) { return m.warners.add(f) }

// Refresh reports the warnings that come from other modules, if they have changed.
func (m *Trust) Refresh() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.refresh()
}

func (m *Trust) refresh() {
	if m.state.started && m.pendingUntil.IsZero() && !slices.Equal(m.outside, m.outsideWarnings()) {
		m.decide()
	}
}

func (m *Trust) outsideWarnings() (warnings []string) {
	for _, warner := range m.warners.all() {
		if warning := (*warner)(); warning != "" {
			warnings = append(warnings, warning)
		}
	}
	if siblings := m.siblings(); slices.Contains(siblings, m) {
		for _, sibling := range siblings {
			for _, file := range sibling.sources.Load().lists {
				if sibling != m && !m.plan.ReadsList(m.options.Path, file) {
					warnings = append(warnings, "the revocation lists in "+file+" are not enforced by every module that uses this bundle; give them all the same crl option")
				}
			}
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}
