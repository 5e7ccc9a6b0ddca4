package site

import (
	"context"
	"crypto/x509"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/mount/staple"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// keepStapled keeps the OCSP staples of the config's mounts fresh. It returns once ctx has ended and
// no call to storage is under way.
func (x *index) keepStapled(ctx context.Context, storage certmagic.Storage) {
	fetcher := staple.NewFetcher(ctx, storage, func(cert *x509.Certificate, err error) {
		x.config.Logger.Warn("stapling OCSP", zap.String("serial", cert.SerialNumber.Text(16)), zap.String("error", fault.Printable(err.Error())))
	})
	follow := fetcher.Follow
	for source := range x.sources {
		defer source.Subscribe(follow)()
	}
	fetcher.Wait()
}

// Stapling returns the OCSP settings of a TLS app that is loading.
func Stapling(app *caddytls.TLS) policy.Stapling {
	stapling := policy.Stapling{On: !app.DisableOCSPStapling}
	if !stapling.On || app.Automation == nil {
		return stapling
	}
	// Drop the trailing policies that have no OCSP settings, so that editing them does not restart any
	// mount.
	relevant := 0
	for i, p := range app.Automation.Policies {
		stapling.Policies = append(stapling.Policies, policy.StaplingPolicy{
			Subjects: resolve.Hosts(p.SubjectsRaw), Off: p.DisableOCSPStapling, Overrides: p.OCSPOverrides,
		})
		if p.DisableOCSPStapling || len(p.OCSPOverrides) > 0 {
			relevant = i + 1
		}
	}
	stapling.Policies = append([]policy.StaplingPolicy(nil), stapling.Policies[:relevant]...)
	return stapling
}
