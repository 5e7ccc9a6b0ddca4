package certmount

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"golang.org/x/sync/errgroup"

	"github.com/certmount/caddy-certmount/internal/reload"
)

const (
	statusRoute = "/certmount/status"
	reloadRoute = "/certmount/reload"
)

// adminAPI shows the mounts at /certmount/status, and has them look at their
// files at /certmount/reload. Both take ?path= to pick a mount or a glob.
type adminAPI struct{}

// A mountList is the answer of both routes, and the output of --json.
type mountList struct {
	Mounts []reload.Status `json:"mounts"`
}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "admin.api.certmount",
		New: func() caddy.Module { return new(adminAPI) },
	}
}

// Provision runs at the start of every load, before any app. It registers the
// metrics too: after a load that fails, the admin endpoint goes on serving
// that config's registry.
func (adminAPI) Provision(ctx caddy.Context) error {
	if app, err := caddy.ActiveContext().AppIfConfigured("tls"); err == nil {
		if _, err := guardCache(app.(*caddytls.TLS), false); err == nil && activeConfig() != nil {
			guard.Load().awaitLoad(ctx)
		}
	}
	return registerMetrics(ctx)
}

// Routes implements caddy.AdminRouter.
func (adminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		{Pattern: statusRoute, Handler: listMounts(http.MethodGet, func(string) {})},
		{Pattern: reloadRoute, Handler: listMounts(http.MethodPost, checkMounts)},
	}
}

func listMounts(method string, prepare func(path string)) caddy.AdminHandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return caddy.APIError{HTTPStatus: http.StatusMethodNotAllowed, Err: errors.New("method not allowed")}
		}
		if err := awaitFirstConfig(r.Context()); err != nil {
			return caddy.APIError{HTTPStatus: http.StatusServiceUnavailable, Err: err}
		}
		path := r.URL.Query().Get("path")
		if path != "" {
			path = filepath.Clean(path)
		}
		prepare(path)
		mounts := slices.DeleteFunc(activeStatuses(), func(s reload.Status) bool { return !s.Matches(path) })
		if len(mounts) == 0 && path != "" {
			return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("no mount has the path %q", path)}
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(mountList{mounts})
	}
}

func checkMounts(path string) {
	var group errgroup.Group
	group.SetLimit(256) // far more than the cores, since some may hang
	for _, source := range activeConfig().sources() {
		group.Go(func() error {
			source.Check(path)
			return nil
		})
	}
	_ = group.Wait() // none fails
}

// awaitFirstConfig keeps an empty list from passing a readiness probe. The
// admin endpoint is up before any mount is, and Caddy has no signal for a
// config that has none.
func awaitFirstConfig(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for activeConfig() == nil && caddy.ActiveContext().Context == nil {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-ctx.Done():
			return errors.New("the config is still loading")
		}
	}
	return nil
}

// Interface guards
var (
	_ caddy.AdminRouter = adminAPI{}
	_ caddy.Provisioner = adminAPI{}
)
