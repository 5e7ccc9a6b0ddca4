package certmount

import (
	"errors"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/certmount/caddy-certmount/internal/status"
)

var (
	notAfterMetric   = newMetric("not_after_timestamp_seconds", "When what the mount serves expires. Absent if it serves nothing.")
	staleMetric      = newMetric("stale", "1 while the mount serves its last good content instead of its files.")
	rotationsMetric  = newMetric("rotations_total", "Times that the mount replaced what it serves.")
	rejectionsMetric = newMetric("rejections_total", "Updates that the mount refused.", "reason")
)

func newMetric(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("caddy_certmount_"+name, help, append([]string{"path", "role", "file"}, labels...), nil)
}

// collector has no state: counters live in the mounts, and so outlive a
// config's registry and go when their mount does.
type collector struct{}

func registerMetrics(ctx caddy.Context) error {
	registry := ctx.GetMetricsRegistry()
	if registry == nil {
		return nil
	}
	err := registry.Register(collector{})
	if _, again := errors.AsType[prometheus.AlreadyRegisteredError](err); err != nil && !again {
		return fmt.Errorf("registering metrics: %w", err)
	}
	return nil
}

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, metric := range []*prometheus.Desc{notAfterMetric, staleMetric, rotationsMetric, rejectionsMetric} {
		out <- metric
	}
}

func (collector) Collect(out chan<- prometheus.Metric) {
	for _, s := range activeStatuses() {
		// A status has only printable text, so no label can be refused.
		send := func(metric *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(metric, kind, value, append([]string{s.Path, string(s.Role), s.File}, labels...)...)
		}
		if expiry, ok := s.Expiry(); ok {
			send(notAfterMetric, prometheus.GaugeValue, float64(expiry.Unix()))
		}
		stale := 0.0
		if s.State == status.Stale {
			stale = 1
		}
		send(staleMetric, prometheus.GaugeValue, stale)
		send(rotationsMetric, prometheus.CounterValue, float64(s.Rotations))
		for reason, count := range s.Rejections {
			send(rejectionsMetric, prometheus.CounterValue, float64(count), string(reason))
		}
	}
}
