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
	"golang.org/x/sync/errgroup"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status"
)

const (
	statusRoute = "/certmount/status"
	reloadRoute = "/certmount/reload"
)

// adminAPI shows the mounts at /certmount/status, and has them read their
// files at /certmount/reload. Both take ?path= to pick a mount or a glob.
type adminAPI struct{}

// A mountList is the answer of both routes, and the output of --json.
type mountList struct {
	Mounts []status.Status `json:"mounts"`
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
	guardLoad(ctx)
	return registerMetrics(ctx)
}

// Routes implements caddy.AdminRouter.
func (adminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		{Pattern: statusRoute, Handler: listMounts(http.MethodGet, func(context.Context, string) {})},
		{Pattern: reloadRoute, Handler: listMounts(http.MethodPost, checkMounts)},
	}
}

func listMounts(method string, prepare func(ctx context.Context, path string)) caddy.AdminHandlerFunc {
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
		prepare(r.Context(), path)
		statuses := activeStatuses
		if path == "" && r.URL.Query().Has("probe") {
			statuses = probeStatuses
		}
		list := slices.DeleteFunc(statuses(), func(s status.Status) bool { return !s.Matches(path) })
		mounts.Flush() // so that the log is never behind the answer
		if len(list) == 0 && path != "" {
			return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("no mount has the path %q", path)}
		}
		w.Header().Set("Content-Type", "application/json")
		return json.NewEncoder(w).Encode(mountList{list})
	}
}

func checkMounts(ctx context.Context, path string) {
	activeScope()
	var group errgroup.Group
	group.SetLimit(256) // far more than the cores, since some may hang
	for _, source := range mounts.Sources() {
		group.Go(func() error {
			source.Check(ctx, path, watch.Requested)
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
	for activeConfigID() == nil {
		if !sleep(ctx, 5*time.Millisecond) {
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
