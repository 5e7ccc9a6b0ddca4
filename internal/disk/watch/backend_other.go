//go:build !linux

package watch

import (
	"errors"
	"path/filepath"
	"sync"

	"github.com/fsnotify/fsnotify"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// A backend wraps an fsnotify watcher, and gives each watched directory a numeric id as inotify does.
type backend struct {
	watcher *fsnotify.Watcher

	mu     sync.Mutex
	ids    map[string]int
	paths  map[int]string
	lastID int
}

func newBackend(e *events) (*backend, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	b := &backend{watcher: watcher, ids: make(map[string]int), paths: make(map[int]string)}
	panics.Go(func() { b.read(e) })
	go func() {
		for err := range watcher.Errors {
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				go e.overflowed() // fsnotify may be holding a lock that overflowed has to wait for
			}
		}
	}()
	return b, nil
}

func (b *backend) add(dir string) (id int, err error) {
	if err := b.watcher.Add(dir); err != nil {
		return 0, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ids[dir] == 0 {
		b.lastID++
		b.ids[dir], b.paths[b.lastID] = b.lastID, dir
	}
	return b.ids[dir], nil
}

func (b *backend) remove(id int) {
	b.mu.Lock()
	dir := b.paths[id]
	delete(b.paths, id)
	delete(b.ids, dir)
	b.mu.Unlock()
	_ = b.watcher.Remove(dir) // fails if the directory was deleted, which removes the watch too
}

func (b *backend) close() { _ = b.watcher.Close() } // nothing was written

func (b *backend) read(e *events) {
	for event := range b.watcher.Events {
		path := filepath.Clean(event.Name)
		b.mu.Lock()
		self, parent := b.ids[path], b.ids[filepath.Dir(path)]
		b.mu.Unlock()
		e.dispatch(b, self, Event{}, event.Has(fsnotify.Create|fsnotify.Remove|fsnotify.Rename))
		e.dispatch(b, parent, Event{Name: filepath.Base(path)}, false)
	}
}
