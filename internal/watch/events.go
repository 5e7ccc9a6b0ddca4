package watch

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/fsnotify/fsnotify"
)

// A Target is a directory entry whose change matters.
type Target struct {
	Dir string // with no symbolic link in it
	// ID tells a directory from its successor at the same path, and finds it
	// again under another. It is zero where the system has none.
	ID DirID
	// Name is the entry, or "" for all entries but kubelet's own.
	Name string
}

// A DirID is a device and an inode.
type DirID struct{ Device, Inode uint64 }

// events shares one fsnotify watcher, with one watch for each directory.
type events struct {
	warn func(error)

	mu      sync.Mutex
	watcher *fsnotify.Watcher
	byPath  map[string]*directory
	byID    map[DirID]*directory
	warned  bool
}

type directory struct {
	path  string
	id    DirID
	names map[string]audience // nil once the directory is no longer watched
}

// An audience nearly always has one member, and then needs no map.
type audience struct {
	first *Task
	rest  map[*Task]struct{}
}

type interest struct {
	dir  *directory
	name string
}

func (e *events) follow(t *Task, targets []Target) (added bool, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	wanted := make([]interest, 0, len(targets))
	for _, p := range targets {
		dir, dirErr := e.directory(p)
		if errors.Is(dirErr, syscall.ENOENT) {
			added = true // it went while the job was reading
			continue
		}
		if dirErr != nil {
			err = dirErr
			continue
		}
		in := interest{dir, p.Name}
		if slices.Contains(wanted, in) {
			continue
		}
		wanted = append(wanted, in)
		if !slices.Contains(t.followed, in) {
			dir.join(p.Name, t)
			added = true
		}
	}
	for _, in := range t.followed {
		if !slices.Contains(wanted, in) && in.dir.leave(in.name, t) {
			e.forget(in.dir)
		}
	}
	t.followed = wanted

	if err != nil && !e.warned {
		e.warned = true
		e.warn(err)
	}
	if len(targets) == 0 && len(e.byPath) == 0 && e.watcher != nil {
		go e.watcher.Close() // it waits for the kernel, and nothing depends on it
		e.watcher, e.warned = nil, false
	}
	return added, err
}

func (e *events) directory(p Target) (*directory, error) {
	if dir := e.byPath[p.Dir]; dir != nil {
		if dir.id == p.ID {
			return dir, nil
		}
		e.lose(dir)
	}
	// inotify has one watch for an inode, whichever bind mount it is seen through.
	if dir := e.byID[p.ID]; dir != nil && p.ID != (DirID{}) {
		return dir, nil
	}
	if e.watcher == nil {
		watcher, err := fsnotify.NewWatcher()
		if err != nil {
			return nil, fmt.Errorf("starting the file watcher: %w", err)
		}
		e.watcher, e.byPath, e.byID = watcher, make(map[string]*directory), make(map[DirID]*directory)
		go e.dispatch(watcher)
		go e.drainErrors(watcher)
	}
	if err := e.watcher.Add(p.Dir); err != nil {
		if errors.Is(err, syscall.ENOSPC) {
			err = errors.New("the limit fs.inotify.max_user_watches is reached")
		}
		return nil, fmt.Errorf("watching %s: %w", p.Dir, err)
	}
	dir := &directory{path: p.Dir, id: p.ID, names: make(map[string]audience)}
	e.byPath[p.Dir], e.byID[p.ID] = dir, dir
	return dir, nil
}

func (e *events) forget(dir *directory) {
	_ = e.watcher.Remove(dir.path) // the kernel has dropped it if the directory went
	delete(e.byPath, dir.path)
	delete(e.byID, dir.id)
	dir.names = nil
}

// lose gives up a watch that may be dead. Its followers run again, and so
// watch whatever is there now.
func (e *events) lose(dir *directory) {
	names := dir.names
	e.forget(dir)
	for _, a := range names {
		a.notify("")
	}
}

func (e *events) dispatch(watcher *fsnotify.Watcher) {
	for event := range watcher.Events {
		path := filepath.Clean(event.Name)
		e.mu.Lock()
		if dir := e.byPath[path]; dir != nil {
			if event.Has(fsnotify.Create | fsnotify.Remove | fsnotify.Rename) {
				e.lose(dir)
			}
			for _, a := range dir.names {
				a.notify("")
			}
		}
		if dir := e.byPath[filepath.Dir(path)]; dir != nil {
			name := filepath.Base(path)
			dir.names[name].notify("")
			if !strings.HasPrefix(name, "..") {
				dir.names[""].notify(name)
			}
		}
		e.mu.Unlock()
	}
}

// drainErrors never waits for e.mu: fsnotify may send while it holds the lock
// that Add, under e.mu, is waiting for.
func (e *events) drainErrors(watcher *fsnotify.Watcher) {
	for err := range watcher.Errors {
		if errors.Is(err, fsnotify.ErrEventOverflow) {
			go e.overflowed(err)
		}
	}
}

// overflowed starts afresh, since a lost event may have been a watch's end.
func (e *events) overflowed(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.warn(err)
	for _, dir := range e.byPath {
		e.lose(dir)
	}
}

func (d *directory) join(name string, t *Task) {
	a := d.names[name]
	switch {
	case a.first == nil:
		a.first = t
	case a.rest == nil:
		a.rest = map[*Task]struct{}{t: {}}
	default:
		a.rest[t] = struct{}{}
	}
	d.names[name] = a
}

// leave reports whether t was the directory's last follower.
func (d *directory) leave(name string, t *Task) bool {
	a, ok := d.names[name]
	if !ok {
		return false
	}
	if a.first == t {
		a.first = nil
	}
	delete(a.rest, t)
	if d.names[name] = a; a.first == nil && len(a.rest) == 0 {
		delete(d.names, name)
	}
	return len(d.names) == 0
}

func (a audience) notify(name string) {
	if a.first != nil {
		a.first.notify(name)
	}
	for t := range a.rest {
		t.notify(name)
	}
}

func (t *Task) notify(name string) {
	if t.onEvent != nil {
		t.onEvent(name)
	}
	t.pool.submit(t, Notified, true, nil)
}
