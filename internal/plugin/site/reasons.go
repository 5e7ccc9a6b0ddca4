package site

import (
	"fmt"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// This file puts into words why explain's handshake got one certificate and not another.

// faultFor returns why a client that asks for a name may fail with the certificate, or nil.
func (c *candidate) faultFor(name string, limits keyLimits) *fault.Fault {
	switch {
	case c.Fault() != nil:
		return c.Fault()
	case !c.Names.Covers(name) && !c.OnlySPIFFE:
		return lostName([]string{name}, c.Entry)
	case !limits.fits(c.KeyType):
		return wrongKeyType([]string{name}, c.Pair.Leaf())
	case c.Doubt != nil:
		return policy.WithOverrides(c.Doubt, c.claim.Mount.Path(), "")
	}
	return nil
}

func (c *candidate) isMounted() bool   { return c.claim.State != nil }
func (c *candidate) isOf(s *site) bool { return c.isMounted() && s.has(c.claim.Mount.Source()) }

func (c *candidate) describe(why string) status.Choice {
	choice := status.Choice{Summary: c.Summary(), Why: why}
	if c.isMounted() {
		choice.Path = fault.Printable(c.claim.Mount.Path())
	}
	return choice
}

func (c *candidate) whyServed(own *site, name string) string {
	how := "has the name"
	if !c.Names.Covers(name) {
		how = "is the default, since nothing has the name"
	} else if !c.Names.Has(name) {
		how = "has a wildcard for the name"
	}
	switch {
	case !c.isMounted():
		return "Caddy manages or has loaded it, and it " + how
	case c.standsIn != "":
		return "it is its mount's earlier certificate, and " + how
	case c.isOf(own):
		return "it is a mount of the site, and " + how
	}
	return "it is in Caddy's cache, and " + how
}

// whyNot explains why the candidate lost to winner. winner is nil if no certificate was served.
func (c *candidate) whyNot(winner *candidate, own *site, name string, limits keyLimits) string {
	if f := c.faultFor(name, limits); f != nil {
		return fmt.Sprintf("it does not work (%s)", f.Reason)
	}
	isFromOtherSite := c.isMounted() && !c.isOf(own)
	switch {
	case isFromOtherSite && (winner == nil || winner.isOf(own) || c.claim.IsUnverifiedTenant(c.Entry)):
		return "it is not one of the site's mounts"
	case winner == nil:
		return "the site's connection policy does not select it"
	case !c.isMounted() && winner.isMounted():
		return "a mount comes before Caddy's own"
	case c.isMounted() && c.needsVouching() && winner.Verified:
		return "it is from a glob, and no trusted CA vouches for it"
	case c.standsIn != "":
		return "it is its mount's earlier certificate"
	case winner.Names.Has(name) && !c.Names.Has(name):
		return "the exact name comes before a wildcard"
	case c.KeyType != winner.KeyType:
		return "it is for clients that need its type of key"
	case !winner.isMounted():
		return "it comes later in Caddy's cache"
	}
	return decisive(winner, c).loses
}
