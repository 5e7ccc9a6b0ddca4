package site

import (
	"context"
	"crypto/x509"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/mount/staple"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// KeepStapled returns when ctx has ended and no call to storage is under way.
func KeepStapled(ctx context.Context, sources []*Source, app *caddytls.TLS, storage certmagic.Storage, logger *zap.Logger) {
	fetcher := staple.NewFetcher(ctx, storage, func(cert *x509.Certificate, err error) {
		logger.Warn("stapling OCSP", zap.String("serial", cert.SerialNumber.Text(16)), zap.String("error", fault.Printable(err.Error())))
	})
	subscriber := fetcher.Subscriber(func(leaf *x509.Certificate) string { return responder(app, leaf) })
	for _, source := range sources {
		defer source.Subscribe(subscriber)()
	}
	fetcher.Wait()
}

// responder returns the URL to ask about a leaf, or "" for none. The first automation
// policy for any of its names may turn stapling off, or name another responder.
func responder(app *caddytls.TLS, leaf *x509.Certificate) string {
	if app.DisableOCSPStapling || len(leaf.OCSPServer) == 0 {
		return ""
	}
	address, names := leaf.OCSPServer[0], certfile.Names(leaf)
	for _, p := range app.Automation.Policies {
		applies := len(p.Subjects()) == 0 || slices.ContainsFunc(p.Subjects(), func(subject string) bool {
			return slices.ContainsFunc(names, func(name string) bool { return certmagic.MatchWildcard(name, subject) })
		})
		switch override, overridden := p.OCSPOverrides[address]; {
		case !applies:
			continue
		case p.DisableOCSPStapling:
			return ""
		case overridden:
			return override
		}
		break
	}
	return address
}
