package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// An AcceptAnswer is the response to POST /certmount/accept, and the output of accept --json.
type AcceptAnswer struct {
	// Accepted are the serial numbers of the accepted pairs.
	Accepted []string `json:"accepted"`
	// Dropped is set if the path was a tenant whose directory is gone.
	Dropped bool `json:"dropped,omitempty"`
	MountList
}

func refuse(code int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: code, Err: fmt.Errorf(format, args...)}
}

func accept(w http.ResponseWriter, r *http.Request) error {
	if err := admit(w, r, http.MethodPost); err != nil {
		return err
	}
	path := r.URL.Query().Get("path")
	if path == "" {
		return refuse(http.StatusBadRequest, "accept needs the path of one mount")
	}
	path = filepath.Clean(path)
	// The work goes on if the caller gives up, so that storage is not left half updated.
	ctx := context.WithoutCancel(r.Context())
	checkMounts(ctx, path)
	var (
		result AcceptAnswer
		err    error
	)
	switch role := r.URL.Query().Get("role"); status.Role(role) {
	case "", status.RoleServer, status.RoleClient:
		result, err = acceptPairs(ctx, scope.CommitActiveConfig(), path)
	case status.RoleTrust:
		result.Accepted, err = []string{}, acceptTrust(ctx, scope.CommitActiveConfig(), path)
	default:
		err = refuse(http.StatusBadRequest, "unknown role %q; leave it out for a certificate and its key, or choose trust", role)
	}
	if err != nil {
		return err
	}
	result.MountList = mountList(path, false)
	return answer(w, result)
}

// acceptPairs accepts the files of every mount at path, since a config may use one directory under
// several sets of options. It fails unless at least one mount has changed.
func acceptPairs(ctx context.Context, config *scope.Config, path string) (result AcceptAnswer, err error) {
	mounts, err := pairMountsAt(path)
	if err != nil {
		return result, err
	}
	var errs []error
	result.Accepted = []string{}
	for _, m := range mounts {
		if m.Drop() {
			result.Dropped, errs = true, append(errs, nil)
			continue
		}
		accepted, err := config.Keeper.Accept(ctx, m)
		errs = append(errs, err)
		if accepted != nil && !slices.Contains(result.Accepted, accepted.Summary().Serial) {
			result.Accepted = append(result.Accepted, accepted.Summary().Serial)
		}
	}
	return result, conclude(config, path, errs)
}

// acceptTrust is acceptPairs for trust mounts.
func acceptTrust(ctx context.Context, config *scope.Config, path string) error {
	var errs []error
	for _, opened := range scope.Sources() {
		if source, ok := opened.(*mount.TrustSource); ok && source.Mount(path) != nil {
			errs = append(errs, config.Keeper.AcceptTrust(ctx, source.Mount(path)))
		}
	}
	if len(errs) == 0 {
		return refuse(http.StatusNotFound, "no trust mount has the path %q", path)
	}
	return conclude(config, path, errs)
}

// conclude combines the results of the mounts at path. One success is enough, but a failure to
// update storage is always reported.
func conclude(config *scope.Config, path string, errs []error) error {
	notStored := slices.IndexFunc(errs, func(err error) bool { return errors.Is(err, store.ErrNotStored) })
	if notStored < 0 && !slices.Contains(errs, nil) {
		return refuse(http.StatusConflict, "%w", errs[0])
	}
	config.Logger.Info("accepted", zap.String("path", fault.Printable(path)))
	if notStored >= 0 {
		return refuse(http.StatusInternalServerError, "%s: %w", fault.Printable(path), errs[notStored])
	}
	return nil
}

func pairMountsAt(path string) (mounts []*mount.Mount, err error) {
	err = refuse(http.StatusNotFound, "no mount of a certificate and its key has the path %q; for a trust mount, add the role trust", path)
	for _, opened := range scope.Sources() {
		source, ok := opened.(*mount.Source)
		if !ok {
			continue
		}
		if o := source.Options(); o.Glob && o.Path == path {
			err = refuse(http.StatusBadRequest, "%q is a glob's pattern; give the path of one of its mounts", path)
		} else if m := source.Mount(path); m != nil {
			mounts = append(mounts, m)
		}
	}
	if len(mounts) == 0 {
		return nil, err
	}
	return mounts, nil
}
