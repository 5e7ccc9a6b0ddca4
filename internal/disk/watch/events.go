package watch

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// A Target is a directory entry whose change matters.
type Target struct {
	Dir string // with no symbolic link in it
	// ID distinguishes the directory from a later directory at the same path, and recognizes it under
	// another path. It is zero on systems without inodes.
	ID FileID
	// Gate limits the calls to the directory's file system.
	Gate *Gate
	// Name is the entry. "" stands for all entries except kubelet's, whose names start with "..".
	Name string
}

// A FileID is a device and an inode.
type FileID struct{ Device, Inode uint64 }

// events delivers file events to tasks. All tasks share one backend, with one watch for each directory.
type events struct {
	warn func(error)

	mu      sync.Mutex
	backend *backend
	byWatch map[int]*directory
	byID    map[FileID]*directory
	warned  bool
	// adding counts the watches that are being added outside the lock. A new watch may be for a directory
	// in unused, so those directories are kept until adding is zero.
	adding int
	unused []*directory
}

type directory struct {
	watch int
	id    FileID
	followers
	// writes holds the unfinished writes, by file name.
	writes map[string]write
}

type interest struct {
	dir  *directory
	name string
}

var errOverflow = errors.New("the kernel's queue of events overflowed")

func (e *events) follow(t *Task, targets []Target) (added bool, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	wanted := make([]interest, 0, len(targets))
	for _, target := range targets {
		dir, dirErr := e.directory(t, target)
		if errors.Is(dirErr, fs.ErrNotExist) {
			added = true // the directory was deleted while the job was reading, so the job must run again
			continue
		}
		if dirErr != nil {
			err = dirErr
			continue
		}
		if in := (interest{dir, target.Name}); !slices.Contains(wanted, in) {
			wanted = append(wanted, in)
			if !slices.Contains(t.followed, in) {
				dir.join(target.Name, t)
				added = true
			}
		}
	}
	for _, in := range t.followed {
		if !slices.Contains(wanted, in) && in.dir.leave(in.name, t) {
			e.unused = append(e.unused, in.dir)
		}
	}
	t.followed = slices.Clone(wanted) // without spare capacity, since it is kept
	e.removeUnused(len(targets) == 0)

	if err != nil && !e.warned {
		e.warned = true
		panics.Go(func() { e.warn(err) })
	}
	return added, err
}

// directory returns the watched directory of a target, and adds a watch if needed. The caller holds the
// lock. directory releases it while adding the watch, since that may hang.
func (e *events) directory(t *Task, target Target) (*directory, error) {
	if dir := e.byID[target.ID]; dir != nil && target.ID != (FileID{}) {
		return dir, nil
	}
	if e.backend == nil {
		b, err := newBackend(e)
		if err != nil {
			return nil, fmt.Errorf("starting the file watcher: %w", err)
		}
		e.backend, e.byWatch, e.byID = b, make(map[int]*directory), make(map[FileID]*directory)
	}

	b, watch := e.backend, 0
	e.adding++
	e.mu.Unlock()
	err := t.Call(target.Gate, func() (err error) {
		watch, err = b.add(target.Dir)
		return err
	})
	e.mu.Lock()
	e.adding--
	if err != nil {
		return nil, fmt.Errorf("watching %s: %w", target.Dir, err)
	}

	dir := e.byWatch[watch]
	if dir == nil {
		dir = &directory{watch: watch}
		e.byWatch[watch] = dir
	}
	e.unindex(dir)
	dir.id, e.byID[target.ID] = target.ID, dir
	return dir, nil
}

func (e *events) unindex(dir *directory) {
	if e.byID[dir.id] == dir {
		delete(e.byID, dir.id)
	}
}

func (e *events) removeUnused(mayClose bool) {
	if e.adding > 0 {
		return
	}
	for _, dir := range e.unused {
		if dir.isEmpty() {
			e.forget(dir)
		}
	}
	e.unused = nil
	if mayClose && len(e.byWatch) == 0 && e.backend != nil {
		go e.backend.close() // closing waits for the kernel, and nothing needs to wait for that
		e.backend, e.warned = nil, false
	}
}

func (e *events) forget(dir *directory) {
	if e.byWatch[dir.watch] == dir {
		e.backend.remove(dir.watch)
		delete(e.byWatch, dir.watch)
		e.unindex(dir)
	}
}

// An Event is a change in a directory.
type Event struct {
	// Name is the entry, or "" for the directory itself.
	Name string
	// Renamed is set if a file was renamed to Name.
	Renamed bool
	// Listed is set if the task follows the directory as a whole.
	Listed bool

	action action
}

// dispatch passes an event to the tasks that follow it. lost means that the watch has ended. All of the
// directory's tasks then run, and so watch whatever is at the path now.
func (e *events) dispatch(from *backend, watch int, event Event, lost bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch dir := e.byWatch[watch]; {
	case dir == nil || from != e.backend:
	case event.Name == "":
		dir.notifyAll()
		if lost {
			e.forget(dir)
		}
	default:
		dir.noteAction(event.Name, event.action)
		dir.notify(event.Name, event)
		if !strings.HasPrefix(event.Name, "..") {
			event.Listed = true
			dir.notify("", event)
		}
	}
}

// overflowed makes every task run and add its watches again, since a lost event may have reported the
// end of a watch.
func (e *events) overflowed() {
	e.mu.Lock()
	clear(e.byID)
	for _, dir := range e.byWatch {
		dir.writes = nil
		dir.notifyAll()
	}
	e.mu.Unlock()
	e.warn(errOverflow)
}
