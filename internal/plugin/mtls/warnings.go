package mtls

import (
	"cmp"

	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
)

const noNames = "the certificate request names no CAs, so a client with several certificates may send the wrong one: "

// warning returns what is wrong with a verifier's certificate request, or "".
func (c *Check) warning(state *mount.TrustState) string {
	switch {
	case c.kind == Verifier && c.policy == nil:
		return noNames + "naming CAs works only in Caddy's HTTP server"
	case c.namesCAs && state.ForPeers != nil && !fitsRequest(state.ForPeers.Issuers.Names):
		return noNames + "their names are too long; trust fewer CAs"
	}
	return ""
}

// logWarnings logs the verifier's warning whenever it arises.
func (c *Check) logWarnings() {
	last := "" // the mount's lock orders the calls
	c.subscribe(func(state *mount.TrustState) {
		warning := c.warning(state)
		if warning != "" && warning != last && !c.retired.Load() {
			c.config.Warn("needs attention", zap.String("path", c.row.Path), zap.String("role", string(c.row.Role)), zap.String("warning", warning))
		}
		last = warning
	})
}

// AddWarnings adds the warnings of a config's verifiers to the statuses of their mounts.
func AddWarnings(config *scope.Config, statuses []status.Status) []status.Status {
	warnings := make(map[status.Row]string)
	for _, c := range scope.Value[servers](config).checks {
		if m := c.handle.Source.Single(); m != nil {
			warnings[c.row] = cmp.Or(warnings[c.row], c.warning(m.State()))
		}
	}
	for i, s := range statuses {
		if warning := warnings[s.Row()]; warning != "" {
			statuses[i].Warnings = append(statuses[i].Warnings, warning)
		}
	}
	return statuses
}
