package mtls

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

// Rules are a module's options, as they were given.
type Rules struct {
	Peers          []string
	PeersFile      string
	Deny           []string
	DenyFile       string
	Allow          []string
	RequireCRL     bool
	KeepRemovedCAs caddy.Duration
}

// resolve returns the rules that need no file. It puts the rules that the mount must know in o.
func (r Rules) resolve(o *mount.TrustOptions) (rules trust.Rules, err error) {
	o.RequireCRL, o.PeersFile, o.DenyFile, o.KeepRemovedCAs = r.RequireCRL, r.PeersFile, r.DenyFile, time.Duration(r.KeepRemovedCAs)
	rules.RequireCRL = r.RequireCRL
	if rules.Peers, err = parsePatterns("peers", r.Peers, trust.ParsePeers); err != nil {
		return rules, err
	}
	if rules.Deny, err = parsePatterns("deny", r.Deny, trust.ParseDeny); err != nil {
		return rules, err
	}
	for _, reason := range r.Allow {
		switch {
		case reason != string(trust.WrongUsage):
			return rules, fmt.Errorf("%q cannot be allowed; a trust mount allows only %s", reason, trust.WrongUsage)
		case len(r.Peers) == 0 && r.PeersFile == "":
			return rules, errors.New("allow wrong_usage needs peers or peers_file, or any server's certificate from these CAs would get in")
		}
		rules.AllowServerUsage = true
	}
	return rules, nil
}

func parsePatterns(option string, given []string, parse func([]string) (trust.Peers, error)) (_ trust.Peers, err error) {
	patterns := make([]string, len(given))
	for i, pattern := range given {
		if patterns[i], err = caddy.NewReplacer().ReplaceOrErr(pattern, true, true); err != nil {
			return nil, fmt.Errorf("%s: %s: %w", option, pattern, err)
		}
	}
	return parse(patterns)
}

// under returns the rules, plus the system's CAs and the patterns from files that a mount's state
// has.
func under(rules trust.Rules, state *mount.TrustState) trust.Rules {
	if state.System != nil {
		rules.ExtraRoots = state.System.Pool
	}
	if state.Mount.Source().Options().PeersFile != "" { // a file with no pattern admits no one
		rules.Peers = append(slices.Clip(rules.Peers), state.Peers)
	}
	if state.Deny != nil {
		rules.Deny = append(slices.Clip(rules.Deny), state.Deny)
	}
	return rules
}
