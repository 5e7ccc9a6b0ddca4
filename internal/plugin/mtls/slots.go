package mtls

import (
	"slices"
	"strings"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

// Caddy tries a server's connection policies in turn at every handshake. With thousands of
// sites, most of that time goes to cache misses. Opening a mount between one policy and the
// next would scatter the matchers over the heap, so this file keeps them side by side.

// A policySlot has what a handshake reads to pass a verifier's policy and that policy's copy.
// The arrays have room for the usual policy, which matches one server name.
type policySlot struct {
	stale            atomic.Bool
	copyMatchers     [3]caddytls.ConnectionMatcher
	originalMatchers [2]caddytls.ConnectionMatcher
	byName           caddytls.MatchServerName
	names            [1]string
	copy             caddytls.ConnectionPolicy
}

// policySlots hands out the slots of one server.
type policySlots struct {
	free []policySlot
	// names has the bytes of the slots' server names.
	names strings.Builder
}

func (p *policySlots) take(policies int) *policySlot {
	if len(p.free) == 0 {
		p.free = make([]policySlot, policies)
	}
	slot := &p.free[0]
	p.free = p.free[1:]
	return slot
}

// moveServerName returns equal matchers, with the matcher of server names moved into the slot.
func (p *policySlots) moveServerName(slot *policySlot, matchers []caddytls.ConnectionMatcher) []caddytls.ConnectionMatcher {
	moved := slices.Clone(matchers)
	for i, matcher := range matchers {
		byName, ok := matcher.(*caddytls.MatchServerName)
		if !ok {
			continue
		}
		slot.byName = slot.names[:0]
		for _, name := range *byName {
			start := p.names.Len()
			p.names.WriteString(name)
			slot.byName = append(slot.byName, p.names.String()[start:])
		}
		moved[i] = &slot.byName
		break
	}
	return moved
}
