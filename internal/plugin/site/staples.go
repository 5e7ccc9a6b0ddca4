package site

import (
	"cmp"
	"context"
	"crypto/x509"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/mount/staple"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// KeepStapled returns when ctx has ended and no call to storage is under way.
func KeepStapled(ctx context.Context, sources []*Source, app *caddytls.TLS, storage certmagic.Storage, logger *zap.Logger) {
	fetcher := staple.NewFetcher(ctx, storage, func(cert *x509.Certificate, err error) {
		logger.Warn("stapling OCSP", zap.String("serial", cert.SerialNumber.Text(16)), zap.String("error", fault.Printable(err.Error())))
	})
	subscriber := fetcher.Subscriber(func(leaf *x509.Certificate) string {
		address, _ := responder(app, leaf)
		return address
	})
	for _, source := range sources {
		defer source.Subscribe(subscriber)()
	}
	fetcher.Wait()
}

// responder returns the URL to ask about a leaf, or "" for none, and whether
// stapling is on. The leaf's automation policy may turn it off, or name another responder.
func responder(app *caddytls.TLS, leaf *x509.Certificate) (address string, on bool) {
	if app.DisableOCSPStapling || len(leaf.OCSPServer) == 0 && !policy.MustStaple(leaf) {
		return "", false
	}
	address = cmp.Or(leaf.OCSPServer...)
	p := automationPolicy(app, certfile.Names(leaf)...)
	if p == nil {
		return address, true
	}
	if p.DisableOCSPStapling {
		return "", false
	}
	if override, ok := p.OCSPOverrides[address]; ok {
		return override, override != ""
	}
	return address, true
}

// automationPolicy returns the first that is for any of the names, or nil.
func automationPolicy(app *caddytls.TLS, names ...string) *caddytls.AutomationPolicy {
	if app == nil || app.Automation == nil {
		return nil
	}
	for _, p := range app.Automation.Policies {
		if len(p.Subjects()) == 0 || slices.ContainsFunc(p.Subjects(), func(subject string) bool {
			return slices.ContainsFunc(names, func(name string) bool { return certmagic.MatchWildcard(name, subject) })
		}) {
			return p
		}
	}
	return nil
}
