package mtls

import (
	"cmp"
	"crypto/x509"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// Refusals counts refused peers. A mount's series outlive a reload.
var Refusals = prometheus.NewCounterVec(prometheus.CounterOpts{
	Name: "caddy_certmount_peer_refusals_total", Help: "Handshakes, requests and streams of peers that the mount's trust refused.",
}, []string{"path", "role", "file", "reason"})

// A Kind is the kind of module that a check belongs to.
type Kind string

// The kinds.
const (
	Verifier  Kind = "verifier"
	Handler   Kind = "handler"
	Transport Kind = "transport"
)

func (c *Check) refusals(reason trust.Reason) prometheus.Counter {
	return Refusals.WithLabelValues(c.row.Path, string(c.row.Role), c.row.File, string(reason))
}

// maxLines is how many refusals are logged in a second. Anyone can cause them.
const maxLines = 10

// logged counts the refusals of the second that began with the first of them.
var logged atomic.Int64

// refused counts and logs a verifier's error, and returns it.
func (c *Check) refused(err error, chain []*x509.Certificate, serverName string) error {
	reason := trust.ReasonOf(err)
	c.refusals(reason).Inc()
	count := logged.Add(1)
	if count == 1 {
		panics.AfterFunc(time.Second, func() {
			if rest := logged.Swap(0) - maxLines; rest > 0 {
				scope.ActiveLogger().Warn("refused more peers than are logged", zap.Int64("count", rest))
			}
		})
	}
	if count > maxLines {
		return err
	}
	fields := []zap.Field{zap.String("path", c.row.Path), zap.String("module", string(c.kind)), zap.String("reason", string(reason))}
	if len(chain) > 0 {
		leaf := certfile.Summarize(chain[0])
		fields = append(fields, zap.String("subject", leaf.Subject), zap.String("names", policy.Abridge(leaf.Names)),
			zap.String("serial", leaf.Serial), zap.String("issuer", leaf.Issuer))
	}
	scope.ActiveLogger().Warn("refused a peer", append(fields, zap.String("server_name", fault.Brief(serverName)), zap.String("error", fault.BriefError(err)))...)
	return err
}

// Explain returns the verdict of each running module on a chain. It counts, logs and
// teaches nothing.
func Explain(chain []*x509.Certificate) (verdicts []status.PeerVerdict) {
	type alike struct {
		kind    Kind
		options string
	}
	at := make(map[alike]int)
	for _, c := range scope.Value[servers](scope.CommitActiveConfig()).checks {
		i, known := at[alike{c.kind, c.options}]
		if !known {
			t, rules := c.currentOrLast().Trust(), c.currentRules()
			v := status.PeerVerdict{Module: string(c.kind), Path: c.row.Path, Where: []string{}, Accepted: true}
			if _, err := trust.NewVerifier(t, rules).Verify(chain, time.Now()); err != nil {
				v.Accepted, v.Reason, v.Error = false, string(trust.ReasonOf(err)), fault.BriefError(err)
			}
			if v.Reason == string(trust.Untrusted) && len(t.CAs) > 0 {
				v.Error += "; the mount trusts " + policy.Abridge(t.Beyond(nil))
			}
			i, at[alike{c.kind, c.options}], verdicts = len(verdicts), len(verdicts), append(verdicts, v)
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
