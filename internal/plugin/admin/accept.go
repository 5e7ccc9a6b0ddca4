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
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// An AcceptAnswer is that of POST /certmount/accept, and the output of --json.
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
	result, err := acceptPairs(ctx, scope.CommitActiveConfig(), path)
	if err != nil {
		return err
	}
	result.MountList = mountList(path, false)
	return answer(w, result)
}

// acceptPairs acts on each mount that has the path, since a config may use one directory
// under several options. It fails unless one of them has changed.
func acceptPairs(ctx context.Context, config *scope.Config, path string) (result AcceptAnswer, err error) {
	mounts, err := pairMountsAt(path)
	if err != nil {
		return result, err
	}
	var refusals, storageErrs []error
	result.Accepted = []string{}
	for _, m := range mounts {
		if m.Drop() {
			result.Dropped = true
			continue
		}
		accepted, err := config.Keeper.Accept(ctx, m)
		if accepted == nil {
			refusals = append(refusals, err)
			continue
		}
		storageErrs = append(storageErrs, err)
		if serial := accepted.Summary().Serial; !slices.Contains(result.Accepted, serial) {
			result.Accepted = append(result.Accepted, serial)
		}
	}
	if err := errors.Join(storageErrs...); err != nil {
		return result, refuse(http.StatusInternalServerError, "%s: %w", fault.Printable(path), err)
	}
	if len(refusals) == len(mounts) {
		return result, refuse(http.StatusConflict, "%w", refusals[0])
	}
	config.Logger.Info("accepted", zap.String("path", fault.Printable(path)), zap.Strings("serials", result.Accepted))
	return result, nil
}

func pairMountsAt(path string) (mounts []*mount.Mount, err error) {
	err = refuse(http.StatusNotFound, "no mount of a certificate and its key has the path %q", path)
	for _, opened := range scope.Sources() {
		source, ok := opened.(*mount.Source)
		if !ok {
			continue
		}
		if o := source.Options(); o.Glob && o.Path == path {
			err = refuse(http.StatusBadRequest, "%q is a glob's pattern; name one of its mounts", path)
		} else if m := source.Mount(path); m != nil {
			mounts = append(mounts, m)
		}
	}
	if len(mounts) == 0 {
		return nil, err
	}
	return mounts, nil
}
