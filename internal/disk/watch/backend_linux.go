package watch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// A backend is an inotify instance. It does not go through fsnotify, which holds
// one lock both to add a watch and to deliver events: a volume that hangs while
// it is being added would stop the events of all others.
type backend struct {
	fd   int
	file *os.File
}

func newBackend(e *events) (*backend, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, err
	}
	b := &backend{fd, os.NewFile(uintptr(fd), "inotify")}
	panics.Go(func() { b.read(e) })
	return b, nil
}

// add watches a directory. The same directory gets the same id, whatever path leads to it. add may hang.
func (b *backend) add(dir string) (id int, err error) {
	const mask = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE | unix.IN_MODIFY | unix.IN_CLOSE_WRITE | unix.IN_ATTRIB |
		unix.IN_DELETE_SELF | unix.IN_MOVE_SELF
	id, err = unix.InotifyAddWatch(b.fd, dir, mask)
	if errors.Is(err, unix.ENOSPC) {
		err = errors.New("the limit fs.inotify.max_user_watches is reached")
	}
	return id, err
}

func (b *backend) remove(id int) {
	_, _ = unix.InotifyRmWatch(b.fd, uint32(id)) // fails if the directory was deleted, which removes the watch too
}

func (b *backend) close() { _ = b.file.Close() } // nothing was written

func (b *backend) read(e *events) {
	buffer := make([]byte, 64<<10)
	for {
		n, err := b.file.Read(buffer)
		if err != nil {
			return // it was closed
		}
		for rest := buffer[:n]; len(rest) > 0; {
			id, mask := int(int32(binary.NativeEndian.Uint32(rest))), binary.NativeEndian.Uint32(rest[4:])
			end := unix.SizeofInotifyEvent + binary.NativeEndian.Uint32(rest[12:])
			if mask&unix.IN_Q_OVERFLOW != 0 {
				e.overflowed()
			} else {
				name := string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:end], "\x00"))
				e.dispatch(b, id, Event{Name: name, Renamed: mask&unix.IN_MOVED_TO != 0, action: actionOf(mask)}, mask&unix.IN_IGNORED != 0)
			}
			rest = rest[end:]
		}
	}
}

func actionOf(mask uint32) action {
	switch {
	case mask&unix.IN_ISDIR != 0:
	case mask&unix.IN_CREATE != 0:
		return created
	case mask&unix.IN_MODIFY != 0:
		return modified
	case mask&(unix.IN_CLOSE_WRITE|unix.IN_DELETE|unix.IN_MOVE) != 0:
		return finished
	}
	return other
}
