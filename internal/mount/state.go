package mount

import (
	"slices"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A State is what a mount serves at one moment. It is immutable.
type State struct {
	Mount *Mount
	policy.Pairs
	// Departed is set for a tenant whose directory has been gone for remove_after. It is
	// kept for the hosts that have no other certificate, until [Mount.Drop].
	Departed bool
}

// Options returns the options of the mount's source.
func (s *State) Options() *PairOptions { return s.Mount.source.options }

// IsUnverifiedTenant reports whether the mount belongs to a glob and the pair's chain is not verified.
func (s *State) IsUnverifiedTenant(e *policy.Entry) bool { return s.Options().Glob && !e.Verified }

// FiledNames returns the sorted names under which the [Table] lists the state. The caller must not
// change them.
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

// Holds reports whether the mount can keep other tenants from serving exactly this name. The mount's
// newest pair must have the name and no fault, and the mount must not have departed.
func (s *State) Holds(name string) bool {
	return s.Newest != nil && s.Newest.Fault() == nil && !s.Departed && s.Newest.Names.Has(name)
}

// ToStaple returns the pairs that need OCSP responses: the served pairs, and a pair that is held back
// only by its OCSP status. It leaves out unverified tenants, so that they cannot cause requests.
func (s *State) ToStaple() []*policy.Entry {
	entries := s.Served()
	if held := s.Held; held != nil && (held.HasNoFaultBut(fault.NoStaple) || held.Response().Revoked) {
		entries = append(entries, held)
	}
	return slices.DeleteFunc(entries, s.IsUnverifiedTenant)
}
