package mtls

import (
	"cmp"
	"crypto/x509"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Explain returns the verdict of each running module on a chain. It changes no metric, log or
// status.
func Explain(chain []*x509.Certificate) (verdicts []status.PeerVerdict) {
	type alike struct {
		kind    Kind
		options string
	}
	at := make(map[alike]int)
	for _, c := range activeServers().checks {
		key := alike{c.kind, c.options}
		i, known := at[key]
		switch {
		case c.handle.Source.Options().PerHost:
			if !known {
				at[key] = -1 // each host has a verdict of its own
				verdicts = append(verdicts, c.explainByHost(chain)...)
			}
			continue
		case !known:
			i = len(verdicts)
			at[key] = i
			verdicts = append(verdicts, c.explain(chain, ""))
		}
		verdicts[i].Where = append(verdicts[i].Where, status.Printable(c.where())...)
	}
	for i := range verdicts {
		slices.Sort(verdicts[i].Where)
		verdicts[i].Where = slices.Compact(verdicts[i].Where)
	}
	slices.SortStableFunc(verdicts, func(a, b status.PeerVerdict) int {
		return cmp.Or(cmp.Compare(b.Module, a.Module), cmp.Compare(a.Path, b.Path))
	})
	return verdicts
}

// explainByHost returns the verdicts of the hosts whose CAs vouch for a chain. If no host does, it
// returns one verdict for the whole glob.
func (c *Check) explainByHost(chain []*x509.Certificate) (verdicts []status.PeerVerdict) {
	for _, m := range c.handle.Source.Mounts() {
		if v := c.explain(chain, m.Host()); v.Reason != string(trust.Untrusted) {
			v.Path, v.Where = c.rowOf(m).Path, []string{m.Host()}
			verdicts = append(verdicts, v)
		}
	}
	if len(verdicts) > 0 {
		return verdicts
	}
	return []status.PeerVerdict{{
		Module: string(c.kind), Path: c.row.Path, Where: []string{}, Reason: string(trust.Untrusted), Error: "no host trusts the CA of this certificate",
	}}
}

func (c *Check) explain(chain []*x509.Certificate, host string) status.PeerVerdict {
	v := status.PeerVerdict{Module: string(c.kind), Path: c.row.Path, Where: []string{}, Accepted: true}
	j, err := c.current(host)
	if err == nil {
		_, err = j.Verify(chain, time.Now())
	}
	if err == nil {
		return v
	}
	v.Accepted, v.Reason, v.Error = false, string(trust.ReasonOf(err)), fault.BriefError(err)
	if v.Reason == string(trust.Untrusted) && j != nil && len(j.Trust().CAs) > 0 {
		v.Error += "; the mount trusts " + policy.Abridge(j.Trust().Beyond(nil))
	}
	return v
}

func (c *Check) where() []string {
	if c.server == nil {
		return nil
	}
	if c.policy != nil {
		for _, m := range private.OwnMatchers(c.policy) {
			if names, ok := m.(*caddytls.MatchServerName); ok {
				return *names
			}
		}
	}
	return c.server.Listen
}
