package mount

import (
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A State is what a mount serves at one moment. It never changes.
type State struct {
	Mount *Mount
	policy.Pairs
	// Departed is set for a tenant whose directory has been gone for remove_after. It is
	// kept for the hosts that have no other certificate, until [Mount.Drop].
	Departed bool
}

// Options returns those of the mount's source.
func (s *State) Options() *PairOptions { return s.Mount.source.options }

// IsUnverifiedTenant reports whether a pair of the mount is a glob's, and no CA vouches for it.
func (s *State) IsUnverifiedTenant(e *policy.Entry) bool { return s.Options().Glob && !e.Verified }

// FiledNames returns the names that the table has the state under, sorted. Nobody may change them.
func (s *State) FiledNames() []string {
	if s.Newest != nil && len(s.Earlier) == 0 && s.Newest.CommonName == "" {
		return s.Newest.Names
	}
	var names []string
	for _, e := range s.Served() {
		names = append(names, e.Names...)
		if e.CommonName != "" {
			names = append(names, e.CommonName)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Holds reports whether the mount can keep exactly this name from another tenant. That
// takes its newest pair, with no fault.
func (s *State) Holds(name string) bool {
	return s.Newest != nil && s.Newest.Fault() == nil && !s.Departed && s.Newest.Names.Has(name)
}

// ToStaple returns the pairs whose responder may be asked: those that are served, and one
// that only its responder holds back. A tenant that no CA vouches for causes no request.
func (s *State) ToStaple() []*policy.Entry {
	entries := s.Served()
	if held := s.Held; held != nil && (held.HasNoFaultBut(fault.NoStaple) || held.Response().Revoked) {
		entries = append(entries, held)
	}
	return slices.DeleteFunc(entries, s.IsUnverifiedTenant)
}
