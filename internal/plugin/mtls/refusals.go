package mtls

import (
	"cmp"
	"crypto/x509"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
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

func refusals(row status.Row, reason trust.Reason) prometheus.Counter {
	return Refusals.WithLabelValues(row.Path, string(row.Role), row.File, string(reason))
}

func forgetRefusals(row status.Row) {
	for _, reason := range trust.Reasons {
		Refusals.DeleteLabelValues(row.Path, string(row.Role), row.File, string(reason))
	}
}

// maxLines is how many refusals are logged in a second. Anyone can cause a refusal, so the log
// needs a limit.
const maxLines = 10

// logged counts the refusals in the current second, which begins at the first refusal.
var logged atomic.Int64

// refused counts and logs a verifier's error, and returns it.
func (c *Check) refused(err error, chain []*x509.Certificate, serverName string) error {
	reason := trust.ReasonOf(err)
	row := c.row
	if m, err := c.mountFor(serverName); err == nil {
		row = c.rowOf(m)
		refusal := status.Refusal{Time: time.Now().UTC(), Reason: string(reason)}
		if len(chain) > 0 {
			refusal.Subject = fault.Brief(cmp.Or(chain[0].Subject.String(), policy.Abridge(certfile.Names(chain[0]))))
		}
		m.NoteRefusal(refusal)
	}
	if !c.retired.Load() || activeServers().rows[c.row] { // the series of a removed mount must not come back
		refusals(row, reason).Inc()
	}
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
	fields := []zap.Field{zap.String("path", row.Path), zap.String("module", string(c.kind)), zap.String("reason", string(reason))}
	if len(chain) > 0 {
		leaf := certfile.Summarize(chain[0])
		fields = append(fields, zap.String("subject", leaf.Subject), zap.String("names", policy.Abridge(leaf.Names)),
			zap.String("serial", leaf.Serial), zap.String("issuer", leaf.Issuer))
	}
	scope.ActiveLogger().Warn("refused a peer", append(fields, zap.String("server_name", fault.Brief(serverName)), zap.String("error", fault.BriefError(err)))...)
	return err
}
