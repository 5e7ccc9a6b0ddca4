package admin

import (
	"errors"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
)

var (
	notAfterMetric   = newMetric("not_after_timestamp_seconds", "When what the mount serves expires. Absent if it serves nothing.")
	notBeforeMetric  = newMetric("not_before_timestamp_seconds", "When what the mount serves became valid. Absent if it serves nothing.")
	listsDueMetric   = newMetric("crl_next_update_timestamp_seconds", "The earliest next update of the mount's revocation lists. Absent if it has none.")
	servingMetric    = newMetric("serving", "1 while what the mount serves works, else 0.")
	staleMetric      = newMetric("stale", "1 while the mount serves its last good content instead of its files.")
	infoMetric       = newMetric("info", "1, with the certificate that the mount serves.", "serial", "sha256", "issuer")
	warningsMetric   = newMetric("warnings", "The number of the mount's warnings.")
	rotationsMetric  = newMetric("rotations_total", "Times that the mount replaced what it serves.")
	rejectionsMetric = newMetric("rejections_total", "Updates that the mount refused.", "reason")
)

func newMetric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caddy_certmount_"+name, help, append([]string{"path", "role", "file"}, labels...), nil)
}

// collector has no state: counters live in the mounts, and so outlive a
// config's registry and go when their mount does.
type collector struct{}

// RegisterMetrics may be called for a config any number of times.
func RegisterMetrics(ctx caddy.Context) error {
	metrics := ctx.GetMetricsRegistry()
	if metrics == nil {
		return nil
	}
	err := metrics.Register(collector{})
	if _, again := errors.AsType[prometheus.AlreadyRegisteredError](err); err != nil && !again {
		return fmt.Errorf("registering metrics: %w", err)
	}
	return nil
}

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, metric := range []*prometheus.Desc{
		servingMetric, notAfterMetric, notBeforeMetric, listsDueMetric, staleMetric, infoMetric, warningsMetric, rotationsMetric, rejectionsMetric,
	} {
		out <- metric
	}
	mtls.Refusals.Describe(out)
}

func (collector) Collect(out chan<- prometheus.Metric) {
	mtls.Refusals.Collect(out)
	for _, s := range Statuses(scope.CommitActiveConfig(), false) {
		// A status has only printable text, so no label can be refused.
		send := func(metric *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(metric, kind, value, append([]string{s.Path, string(s.Role), s.File}, labels...)...)
		}
		if expiry, ok := s.Expiry(); ok {
			send(notAfterMetric, prometheus.GaugeValue, float64(expiry.Unix()))
			send(notBeforeMetric, prometheus.GaugeValue, float64(s.Served.NotBefore.Unix()))
		}
		if !s.ListsDue.IsZero() {
			send(listsDueMetric, prometheus.GaugeValue, float64(s.ListsDue.Unix()))
		}
		send(servingMetric, prometheus.GaugeValue, oneIf(s.Serving))
		send(staleMetric, prometheus.GaugeValue, oneIf(s.State == status.Stale))
		send(warningsMetric, prometheus.GaugeValue, float64(len(s.Warnings)))
		if s.Served != nil && s.Role != status.RoleTrust {
			send(infoMetric, prometheus.GaugeValue, 1, s.Served.Serial, s.Served.SHA256, s.Served.Issuer)
		}
		send(rotationsMetric, prometheus.CounterValue, float64(s.Rotations))
		for reason, count := range s.Rejections {
			send(rejectionsMetric, prometheus.CounterValue, float64(count), string(reason))
		}
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
