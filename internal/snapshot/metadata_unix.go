//go:build unix

package snapshot

import (
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/certmount/caddy-certmount/internal/watch"
)

// openFlags keep a named pipe that replaces a file at the last moment from
// blocking the open.
const openFlags = os.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY

func stat(path string) (metadata, error)  { return statWith(path, 0) }
func lstat(path string) (metadata, error) { return statWith(path, unix.AT_SYMLINK_NOFOLLOW) }

// statWith is nearly all the work of a poll, and allocates less than os.Stat.
func statWith(path string, flags int) (metadata, error) {
	var st unix.Stat_t
	err := unix.Fstatat(unix.AT_FDCWD, path, &st, flags)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fstatat(unix.AT_FDCWD, path, &st, flags)
	}
	if err != nil {
		return metadata{}, err
	}
	s := metadata{
		id:       watch.DirID{Device: uint64(st.Dev), Inode: st.Ino}, //nolint:unconvert // Dev's type varies by system
		size:     st.Size,
		modified: st.Mtim.Nano(),
		changed:  st.Ctim.Nano(),
	}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
	case unix.S_IFDIR:
		s.kind = fs.ModeDir
	case unix.S_IFLNK:
		s.kind = fs.ModeSymlink
	default:
		s.kind = fs.ModeIrregular
	}
	return s, nil
}
