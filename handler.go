package certmount

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Handler checks the client certificate of each request against the CAs and CRLs that are mounted
// at that moment. It answers 403 if the certificate is missing or refused. Use it to give routes
// different rules, or to refuse a certificate that expires while its connection is open.
type Handler struct {
	TrustMount
	PeerRules

	// If true, a client's connection is closed within a second once this handler would refuse the
	// client, for example because its certificate has expired. This also ends requests in flight,
	// gRPC streams and WebSockets. Default: false.
	CloseStreams bool `json:"close_streams,omitempty"`

	// Set by the Caddyfile adapter; leave it out of JSON that you write yourself. It holds the
	// first of several arguments of `tls_mount_verify`. The config fails to load if that argument
	// looks like a matcher but was taken for a trust path, or the other way round.
	FirstArgument string `json:"first_argument,omitempty"`

	check *mtls.Check
}

// CaddyModule returns the Caddy module information.
func (Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.tls_mount_verify",
		New: func() caddy.Module { return new(Handler) },
	}
}

// Provision fails unless the mount has a usable bundle.
func (h *Handler) Provision(ctx caddy.Context) (err error) {
	h.check, err = openCheck(ctx, mtls.Handler, h.options(), h.PeerRules)
	switch h.FirstArgument {
	case "":
	case h.Path:
		err = h.checkFirstPath(err)
	default:
		err = errors.Join(err, h.checkMatcher())
	}
	if err != nil {
		return err
	}
	return h.check.JoinRoute(h.CloseStreams)
}

// checkFirstPath fails if the first path has no CA bundle, since the user may have meant it as a
// request matcher. openErr is the error from opening the mount.
func (h *Handler) checkFirstPath(openErr error) error {
	if openErr == nil && h.check.HasBundleInFirstPath() {
		return nil
	}
	if found, _ := h.findBundle(h.Path); found != "" {
		return openErr
	}
	return errors.Join(fmt.Errorf("%[1]s is taken for a trust path, but has no CA bundle; if it is a request path, use a named matcher: "+
		"@name path %[1]s, and tls_mount_verify @name <paths...>", h.Path), openErr)
}

// checkMatcher fails if the user may have meant the matcher as a trust path. Otherwise every
// request that it does not match would get in unchecked.
func (h *Handler) checkMatcher() error {
	const remedy = "for trust paths write tls_mount_verify * <paths...>, and for a request path use a named matcher"
	switch found, answered := h.findBundle(h.FirstArgument); {
	case !answered:
		return fmt.Errorf("the matcher %s also names files, which cannot be read in time; %s", h.FirstArgument, remedy)
	case found != "":
		return fmt.Errorf("the matcher %s also matches the CA bundle %s on disk; %s", h.FirstArgument, fault.Printable(found), remedy)
	}
	return nil
}

// findBundle returns the first match of the glob that holds a CA bundle, or "". answered is false
// if the disk did not answer in time.
func (h *Handler) findBundle(glob string) (found string, answered bool) {
	bundle := h.Bundle
	if resolve.Path(&glob, &bundle) != nil {
		return "", true // a matcher's placeholder is known only for a request
	}
	return inTime(func() string { return layout.FindBundle(glob, bundle) })
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	return h.check.ServeHTTP(w, r, next)
}

// Cleanup stops following the mount.
func (h *Handler) Cleanup() error {
	h.check.Close()
	return nil
}

// Interface guards
var (
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddy.CleanerUpper          = (*Handler)(nil)
)
