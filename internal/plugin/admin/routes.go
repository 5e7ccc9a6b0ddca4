// Package admin reports on the mounts of the running Caddy, through admin API routes, metrics and
// a readiness probe.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"golang.org/x/sync/errgroup"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
	"github.com/certmount/caddy-certmount/internal/release"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// The routes.
const (
	StatusRoute  = "/certmount/status"
	ReloadRoute  = "/certmount/reload"
	ExplainRoute = "/certmount/explain"
	AcceptRoute  = "/certmount/accept"
)

// API adds certmount's routes to the admin endpoint.
//
// `/certmount/status` lists the mounts. `/certmount/reload` makes them read their files first.
// Both take `?path=` to select one mount or glob.
//
// `/certmount/explain` says which certificate a name gets, or why a peer is refused.
//
// `/certmount/accept` confirms that a change to the files of the mount at `?path=` is intended.
type API struct{}

// A MountList is the response of the status and reload routes, and the output of their commands
// with --json.
type MountList struct {
	Mounts []status.Status `json:"mounts"`
	// Ready is the answer of the readiness probe.
	Ready bool `json:"ready"`
	// Version is the plugin's version.
	Version string `json:"version"`
}

// CaddyModule returns the Caddy module information.
func (API) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "admin.api.certmount",
		New: func() caddy.Module { return new(API) },
	}
}

// Provision runs at the start of every config load, before any app. It registers the metrics here
// because, after a failed load, the admin endpoint goes on serving the failed config's registry.
func (API) Provision(ctx caddy.Context) error {
	private.GuardLoad(ctx)
	return RegisterMetrics(ctx)
}

// Routes implements caddy.AdminRouter.
func (API) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		{Pattern: StatusRoute, Handler: listMounts(http.MethodGet, func(context.Context, string) {})},
		{Pattern: ReloadRoute, Handler: listMounts(http.MethodPost, checkMounts)},
		{Pattern: ExplainRoute, Handler: caddy.AdminHandlerFunc(explain)},
		{Pattern: AcceptRoute, Handler: caddy.AdminHandlerFunc(accept)},
	}
}

func listMounts(method string, prepare func(ctx context.Context, path string)) caddy.AdminHandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) error {
		if err := admit(w, r, method); err != nil {
			return err
		}
		path := r.URL.Query().Get("path")
		if path != "" {
			path = filepath.Clean(path)
		}
		prepare(r.Context(), path)
		onlyTroubled := path == "" && r.URL.Query().Has("probe")
		if config := scope.CommitActiveConfig(); config != nil && !onlyTroubled {
			config.Keeper.AwaitRecall(r.Context())
		}
		list := mountList(path, onlyTroubled)
		if len(list.Mounts) == 0 && path != "" {
			return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("no mount has the path %q", path)}
		}
		return answer(w, list)
	}
}

// Statuses returns the status of each mount of a config. With onlyTroubled, it leaves out the
// healthy mounts of globs.
func Statuses(config *scope.Config, onlyTroubled bool) []status.Status {
	return mtls.AddWarnings(config, site.Statuses(config, onlyTroubled))
}

func mountList(path string, onlyTroubled bool) MountList {
	config := scope.CommitActiveConfig()
	probe, _ := site.NewProbe(config, nil) // NewProbe fails only for an unknown tag
	mounts := slices.DeleteFunc(Statuses(config, onlyTroubled), func(s status.Status) bool { return !s.Matches(path) })
	return MountList{Mounts: mounts, Ready: probe.Ready(), Version: release.Built()}
}

// admit refuses a request unless it uses one of the methods. It then waits for the first config to
// load.
func admit(w http.ResponseWriter, r *http.Request, methods ...string) error {
	if !slices.Contains(methods, r.Method) {
		w.Header().Set("Allow", strings.Join(methods, ", "))
		return caddy.APIError{HTTPStatus: http.StatusMethodNotAllowed, Err: errors.New("method not allowed")}
	}
	if err := awaitFirstConfig(r.Context()); err != nil {
		return caddy.APIError{HTTPStatus: http.StatusServiceUnavailable, Err: err}
	}
	return nil
}

// An Answer is what a route returns.
type Answer interface {
	MountList | AcceptAnswer | NameAnswer | PeerAnswer
}

func answer[A Answer](w http.ResponseWriter, a A) error {
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(a)
}

// checkMounts makes the mounts at path, or all mounts if path is empty, read their files now.
func checkMounts(ctx context.Context, path string) {
	scope.CommitActiveConfig()
	mount.RereadSystemRoots()
	var group errgroup.Group
	group.SetLimit(256) // far more than the cores, since a read may hang
	for _, source := range scope.Sources() {
		group.Go(func() error { return panics.Catch(func() { source.Check(ctx, path, watch.Requested) }) })
	}
	_ = group.Wait() // a panic has been logged
}

// awaitFirstConfig waits until Caddy has loaded a config. The admin endpoint is up before any
// mount is, and the empty list of mounts would pass a readiness probe. It polls, because Caddy
// sends the plugin no signal for a config without mounts.
func awaitFirstConfig(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	for private.ActiveConfigID() == nil {
		if !store.Sleep(ctx, 5*time.Millisecond) {
			return errors.New("the config is still loading")
		}
	}
	return nil
}

// Interface guards
var (
	_ caddy.AdminRouter = API{}
	_ caddy.Provisioner = API{}
)
