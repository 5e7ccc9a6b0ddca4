package snapshot

import (
	"path/filepath"
	"sync/atomic"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

// A plainParent is a directory whose path has no symbolic link in it.
type plainParent struct {
	resolved
	entered watch.Target
	// mounts is the mount table at the time of the lookup. The table is replaced every second, and this
	// cached parent expires with it.
	mounts *mountTable
}

// lastParent is the parent of the last mount that was read. Thousands of mounts often
// share a parent, and are read one after another.
var lastParent atomic.Pointer[plainParent]

// resolveMount is resolve for the first path of a snapshot. It skips the walk to the parent directory if
// the parent's path still leads to lastParent.
func (r *resolver) resolveMount(path string) (resolved, error) {
	parent, name := filepath.Dir(path), filepath.Base(path)
	if !filepath.IsAbs(path) || path != join(parent, name) {
		return r.resolve(resolved{}, path)
	}
	if known := lastParent.Load(); known != nil && known.path == parent && known.mounts == r.mounts {
		at := known.resolved
		if r.lstat(&at) == nil && at.metadata.kind.IsDir() && at.metadata.id == known.metadata.id {
			r.lastEntered = known.entered
			return r.resolve(at, name)
		}
	}
	at, err := r.resolve(resolved{}, parent)
	if err != nil {
		return at, err
	}
	if len(r.targets) == 0 && at.metadata.id != (watch.FileID{}) {
		lastParent.Store(&plainParent{at, r.lastEntered, r.mounts})
	}
	return r.resolve(at, name)
}
