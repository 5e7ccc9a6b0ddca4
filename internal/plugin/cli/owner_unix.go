//go:build unix

package cli

import (
	"io/fs"
	"os"
	"syscall"
)

// isOnlyForRoot reports whether only root may read the file, or enter the directory, at path.
func isOnlyForRoot(path string) bool {
	info, err := os.Stat(path)
	if err != nil {
		return false
	}
	others, owner := fs.FileMode(0o4), info.Sys().(*syscall.Stat_t)
	if info.IsDir() {
		others = 0o1
	}
	return owner.Uid == 0 && info.Mode()&others == 0 && (owner.Gid == 0 || info.Mode()&(others<<3) == 0)
}
