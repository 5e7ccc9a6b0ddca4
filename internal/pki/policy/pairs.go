package policy

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxEarlier bounds the earlier pairs of a mount.
const maxEarlier = 4

// Pairs are all the pairs of one mount. A new mount starts with the zero value. The slices must
// not be modified.
type Pairs struct {
	// Newest is nil while the mount has nothing to serve.
	Newest *Entry
	// Earlier are sound pairs that some clients may still need instead of Newest, the most recent
	// first.
	Earlier []*Entry
	// Held is the pair on disk, if a fault keeps that pair from becoming Newest.
	Held     *Entry
	LastGood Chain
	// Notes are the warnings from comparing Newest with the pair before it.
	Notes []string
}

// Decide checks a mount's pairs again, and decides whether the pair on disk becomes the newest.
// onDisk is nil if the files are unusable.
func Decide(before Pairs, onDisk *certfile.Pair, rules Rules, roots *Roots, now time.Time) Pairs {
	p := Pairs{LastGood: before.LastGood, Notes: before.Notes}
	for _, e := range before.Earlier {
		p.Earlier = append(p.Earlier, Check(e, rules, roots, Chain{}, now))
	}
	if before.Newest != nil {
		p.setNewest(Check(before.Newest, rules, roots, p.LastGood, now), rules)
	}
	if onDisk != nil && (p.Newest == nil || !p.Newest.Pair.Equal(onDisk)) {
		p.offer(Check(before.entryOf(onDisk), rules, roots, p.LastGood, now), rules, now)
	}
	p.Earlier = Keep(p.Newest, p.Earlier, rules)
	for _, e := range p.Earlier { // these are Check's copies, so they may be changed
		e.Unrelated = !e.Names.Overlaps(p.Newest.Names)
	}
	return p
}

// entryOf returns the mount's existing entry for a pair, so that its OCSP staple is kept, or else
// a new entry.
func (p Pairs) entryOf(pair *certfile.Pair) *Entry {
	for _, e := range append(p.Served(), p.Held) {
		if e != nil && e.Pair.Equal(pair) && e.Pair.AwaitsIssuer() == pair.AwaitsIssuer() {
			return e
		}
	}
	return NewEntry(pair)
}

func (p *Pairs) offer(next *Entry, rules Rules, now time.Time) {
	if !replaces(next, p.Newest) {
		p.Held = next
		return
	}
	p.Earlier = p.Served()
	p.Notes = compare(next, p.Earlier, rules, now)
	p.setNewest(next, rules)
}

func (p *Pairs) setNewest(e *Entry, rules Rules) {
	p.Newest = e
	if e.Sound() {
		p.LastGood = Chain{Pair: e.Pair, Public: len(e.paths.chains) > 0 && !rules.HasTrust}
	}
}

// replaces reports whether next takes the place of newest. A pair with a fault does so only if
// clients are no worse off with it.
func replaces(next, newest *Entry) bool {
	switch {
	case next.Fault() == nil, newest == nil, newest.Bootstrap:
		return true
	case newest.Fault() == nil, !next.InDate:
		return false
	case !newest.InDate, certfile.IsTemporary(newest.Pair.Leaf()):
		return true
	}
	var reasons []fault.Reason
	for _, f := range newest.Faults {
		reasons = append(reasons, f.Reason)
	}
	return next.HasNoFaultBut(reasons...)
}

// Keep returns the earlier pairs that may still be needed beside the newest. The argument and the
// result have the most recent pair first.
func Keep(newest *Entry, earlier []*Entry, rules Rules) (kept []*Entry) {
	for _, e := range earlier {
		if e.Sound() && !e.Pair.Equal(newest.Pair) && mayNeed(newest, e, rules) {
			kept = append(kept, e)
		}
	}
	for len(kept) > maxEarlier {
		// Drop the oldest pair that serves none of the hosts, or else the oldest pair.
		drop := len(kept) - 1
		for i, e := range kept {
			if !e.OnlySPIFFE && e.Names.Count(rules.Hosts) == 0 {
				drop = i
			}
		}
		kept = slices.Delete(kept, drop, drop+1)
	}
	return kept
}

func mayNeed(newest, earlier *Entry, rules Rules) bool {
	if !newest.Sound() {
		return true
	}
	dropsName := !newest.Names.CoversAll(earlier.Names) && !rules.Allows(fault.LostName)
	changesKey := newest.KeyType != earlier.KeyType && !rules.Allows(fault.WrongKeyType)
	return rules.Role == status.RoleServer && (dropsName || changesKey)
}

// Restore adds the last good chain and the persisted pair that storage has from before a restart.
// Either may be absent. Pass the result to [Decide].
func (p Pairs) Restore(chain Chain, persisted *certfile.Pair, rules Rules, roots *Roots, now time.Time) Pairs {
	var stored Pairs
	if persisted != nil {
		stored.setNewest(Check(NewEntry(persisted), rules, roots, Chain{}, now), rules)
	}
	p.LastGood = cmp.Or(chain, stored.LastGood, p.LastGood)
	switch {
	case stored.Newest == nil:
	case p.Newest == nil, p.Newest.Fault() != nil && stored.Newest.Sound():
		p.Newest = stored.Newest
	default:
		p.Earlier = append(slices.Clip(p.Earlier), stored.Newest)
	}
	return p
}

// Inherit returns the pairs that a mount takes over when a reload changes its rules. Only pairs
// that cover the new Names are taken over.
func (p Pairs) Inherit(rules Rules) Pairs {
	fitting := slices.DeleteFunc(p.Served(), func(e *Entry) bool { return !e.Names.CoversAll(rules.Names) })
	switch {
	case len(fitting) > 0:
		p.Newest, p.Earlier = fitting[0], fitting[1:]
	case p.Newest != nil, p.LastGood.Pair != nil && !CoverageOf(p.LastGood.Pair.Leaf()).CoversAll(rules.Names):
		return Pairs{}
	}
	if rules.Allows(fault.LostName) {
		p.Notes = slices.DeleteFunc(slices.Clone(p.Notes), func(note string) bool { return strings.HasPrefix(note, droppedNames) })
	}
	return p
}

// WithOCSP returns a copy in which pair has the OCSP response. Pass the result to [Decide].
func (p Pairs) WithOCSP(pair *certfile.Pair, response OCSP) Pairs {
	update := func(e *Entry) *Entry {
		if e == nil || e.Pair != pair {
			return e
		}
		updated := *e
		updated.OCSP = &response
		return &updated
	}
	p.Newest, p.Held, p.Earlier = update(p.Newest), update(p.Held), slices.Clone(p.Earlier)
	for i, e := range p.Earlier {
		p.Earlier[i] = update(e)
	}
	return p
}

// Served returns a new list of the pairs that a client may get, the newest first.
func (p Pairs) Served() []*Entry {
	if p.Newest == nil {
		return nil
	}
	return append([]*Entry{p.Newest}, p.Earlier...)
}

// Main returns the pair that the mount's status describes. That is the newest pair, unless the
// newest has a fault or a doubt and an earlier pair exists. It is nil if the mount has nothing to
// serve.
func (p Pairs) Main() *Entry {
	if len(p.Earlier) > 0 && !p.Newest.Sound() {
		return p.Earlier[0]
	}
	return p.Newest
}

// Overrides reports whether the mount has anything that accept would forget or override.
func (p Pairs) Overrides() bool {
	if p.Newest == nil {
		return false
	}
	// The last good chain differs from the newest pair if the newest has a fault or a doubt.
	hasOtherChain := p.LastGood.Pair != nil && !p.LastGood.Pair.Equal(p.Newest.Pair)
	hasOtherPair := p.Held != nil || len(p.Earlier) > 0
	hasWarning := len(p.Notes) > 0 || p.Newest.Doubt != nil
	return hasOtherChain || hasOtherPair || hasWarning
}

// SameAs reports whether p and other are equal in all that handshakes, staples and storage depend
// on.
func (p Pairs) SameAs(other Pairs) bool {
	sameServed := p.Newest.sameAs(other.Newest) && slices.EqualFunc(p.Earlier, other.Earlier, (*Entry).sameAs)
	return sameServed && p.Held.sameAs(other.Held) && p.LastGood == other.LastGood
}

// VerifiedUnder reports whether the pairs were checked against these roots.
func (p Pairs) VerifiedUnder(roots *Roots) bool { return p.Newest == nil || p.Newest.paths.From(roots) }

// Unusable returns the fault that keeps the files from ever being served, or nil.
func Unusable(files certfile.Parsed, rules Rules) *fault.Fault {
	if files.Pair == nil {
		return files.Fault
	}
	leaf := files.Pair.Leaf()
	if rules.Role == status.RoleServer && len(leaf.DNSNames) == 0 && len(certfile.Names(leaf)) == 0 {
		return fault.New(fault.Malformed, files.Certificate, "the certificate has no name that a client could ask for").
			Fix("issue it with a subject alternative name")
	}
	if len(rules.Names) == 0 {
		return nil
	}
	has := CoverageOf(leaf)
	if missing := rules.Names.Without(has); len(missing) > 0 {
		return fault.New(fault.MissingName, files.Certificate, "the certificate does not cover %s; it has %s", missing[0], Abridge(has)).
			Fix("issue it with that subject alternative name, or change the names option")
	}
	return nil
}
