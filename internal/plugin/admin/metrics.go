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
	notAfterMetric      = newMetric("not_after_timestamp_seconds", "When the mount's served certificate or CA bundle expires. Absent if the mount serves nothing.")
	notBeforeMetric     = newMetric("not_before_timestamp_seconds", "When the mount's served certificate or CA bundle became valid. Absent if the mount serves nothing.")
	crlNextUpdateMetric = newMetric("crl_next_update_timestamp_seconds", "The earliest nextUpdate of the mount's CRLs. Absent if the mount has no CRL.")
	servingMetric       = newMetric("serving", "1 while the mount's served certificate or CA bundle works, else 0.")
	staleMetric         = newMetric("stale", "1 while the mount serves its last good content instead of its files.")
	infoMetric          = newMetric("info", "Always 1. The labels identify the certificate that the mount serves.", "serial", "sha256", "issuer")
	warningsMetric      = newMetric("warnings", "The number of the mount's warnings.")
	rotationsMetric     = newMetric("rotations_total", "The number of times that the mount has switched to new content.")
	rejectionsMetric    = newMetric("rejections_total", "The number of updates that the mount has rejected.", "reason")
)

func newMetric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caddy_certmount_"+name, help, append([]string{"path", "role", "file"}, labels...), nil)
}

// collector has no state. The counters live in the mounts, so they survive a config reload, which
// replaces the registry, and disappear with their mount.
type collector struct{}

// RegisterMetrics adds the plugin's metrics to a config's registry. It may be called any number of
// times.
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
		servingMetric, notAfterMetric, notBeforeMetric, crlNextUpdateMetric, staleMetric, infoMetric, warningsMetric, rotationsMetric, rejectionsMetric,
	} {
		out <- metric
	}
	mtls.Refusals.Describe(out)
}

func (collector) Collect(out chan<- prometheus.Metric) {
	mtls.Refusals.Collect(out)
	for _, s := range Statuses(scope.CommitActiveConfig(), false) {
		// A status has only printable text, so MustNewConstMetric cannot panic on a label.
		send := func(metric *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(metric, kind, value, append([]string{s.Path, string(s.Role), s.File}, labels...)...)
		}
		if expiry, ok := s.Expiry(); ok {
			send(notAfterMetric, prometheus.GaugeValue, float64(expiry.Unix()))
			send(notBeforeMetric, prometheus.GaugeValue, float64(s.Served.NotBefore.Unix()))
		}
		if !s.ListsDue.IsZero() {
			send(crlNextUpdateMetric, prometheus.GaugeValue, float64(s.ListsDue.Unix()))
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
