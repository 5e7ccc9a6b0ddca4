//go:build unix

package snapshot

import (
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

// openFlags include O_NONBLOCK, so that the open cannot block if a named pipe has just replaced the
// file.
const openFlags = os.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC

// readFile avoids package os for two reasons. Package os makes more than the four system calls that a
// small file needs. It also registers the file with the network poller, which can hang on FUSE.
func readFile(path string, limit int64) ([]byte, error) {
	fd, err := uninterrupted(func() (int, error) { return unix.Open(path, openFlags, 0) })
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	var st unix.Stat_t
	if _, err := uninterrupted(func() (int, error) { return 0, unix.Fstat(fd, &st) }); err != nil {
		return nil, err
	}
	if st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, errNotRegular
	}
	data := make([]byte, 0, min(st.Size, limit)+1)
	for int64(len(data)) <= limit {
		data = slices.Grow(data, 1)
		n, err := uninterrupted(func() (int, error) { return unix.Read(fd, data[len(data):cap(data)]) })
		if err != nil {
			return nil, err
		}
		data = data[:len(data)+n]
		if n == 0 || int64(len(data)) == st.Size {
			break
		}
	}
	return data, nil
}

func uninterrupted(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func stat(path string) (metadata, error)  { return statWith(path, 0) }
func lstat(path string) (metadata, error) { return statWith(path, unix.AT_SYMLINK_NOFOLLOW) }

// statWith is nearly all the work of a poll, and allocates less than os.Stat.
func statWith(path string, flags int) (metadata, error) {
	var st unix.Stat_t
	if _, err := uninterrupted(func() (int, error) { return 0, unix.Fstatat(unix.AT_FDCWD, path, &st, flags) }); err != nil {
		return metadata{}, err
	}
	s := metadata{
		id:       watch.FileID{Device: uint64(st.Dev), Inode: st.Ino}, //nolint:unconvert // Dev's type varies by system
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
