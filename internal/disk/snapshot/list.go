package snapshot

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A Listing is the entries of a directory.
type Listing struct {
	Names []string
	// Targets are what to watch in order to notice a change of the listing.
	Targets []watch.Target
	// Err is set if Names may be incomplete.
	Err error

	id directoryID // zero inside a kubelet generation, since each update replaces the directories there
}

// A directoryID identifies a directory. It includes the creation time, since a new directory may reuse
// the inode of a deleted directory.
type directoryID struct {
	watch.FileID
	born int64
}

// A Volume remembers which directory last had entries. If a different, empty directory appears at the
// same path, as after an unmount, the volume is lost and its entries must not count as deleted.
type Volume struct{ id directoryID }

// Check returns the listing's error, or an error if the volume is lost. Only the names that wanted
// selects count as entries.
func (v *Volume) Check(l Listing, path string, wanted func(name string) bool) error {
	switch {
	case l.Err != nil:
		return l.Err
	case slices.ContainsFunc(l.Names, wanted):
		v.id = l.id
	case v.id != directoryID{} && l.id != directoryID{} && v.id != l.id:
		return fmt.Errorf("%s has been replaced by an empty directory, so its volume is gone: %w", path, fs.ErrNotExist)
	}
	return nil
}

// List lists a directory. A missing directory is an error, since it may mean that a volume is lost. The
// exception is a directory that kubelet has left out of a new generation, which is listed as empty.
func List(task *watch.Task, path string) Listing {
	r := newResolver(task)
	dir, err := r.resolve(resolved{}, path)
	var names []string
	if err == nil {
		r.note(dir, "")
		names, err = r.readNames(dir, 0)
	}
	if absent(err) && len(r.frozen) > 0 && absent(Probe(task, path)) {
		err = nil
	}
	if err != nil {
		err = fmt.Errorf("%s: %w", path, withoutPath(err))
	}
	return Listing{Names: names, Targets: append(r.targets, r.entered()...), Err: err, id: r.identify(dir)}
}

func (r *resolver) identify(dir resolved) (id directoryID) {
	if dir.generation == "" && dir.metadata.kind.IsDir() {
		_ = r.task.Call(dir.gate, func() error { // if the file system hangs, the listing has failed already
			id = directoryID{dir.metadata.id, birth(dir.path)}
			return nil
		})
	}
	return id
}

// An EntryID distinguishes a directory from a later directory of the same name. Links and files in the
// same parent all have the same EntryID. So do the directories in a kubelet generation, since each
// update replaces them.
type EntryID struct{ parent, directory directoryID }

// Replaces reports whether the entry has taken the place of an earlier entry in the same parent.
// If the parent differs too, a tool has published a whole new tree, as kubelet does.
func (e EntryID) Replaces(earlier EntryID) bool {
	return e.parent == earlier.parent && e.directory != earlier.directory
}

// IdentifyEntry returns the EntryID of a path, or false if the path does not exist. It does not follow a
// link at the end of the path.
func IdentifyEntry(task *watch.Task, path string) (EntryID, bool) {
	r := newResolver(task)
	at, err := r.resolve(resolved{}, filepath.Dir(path))
	if err != nil {
		return EntryID{}, false
	}
	parent := r.identify(at)
	at.path = join(at.path, filepath.Base(path))
	at.gate = r.mounts.gateAt(at.path, at.gate)
	if err := r.lstat(&at); err != nil {
		return EntryID{}, false
	}
	return EntryID{parent, r.identify(at)}, true
}

// Absent reports whether the listing failed because there is no such directory.
func (l Listing) Absent() bool { return absent(l.Err) }

// Probe returns the error, if any, of following a path. The task may be nil.
func Probe(task *watch.Task, path string) error {
	r := newResolver(task)
	_, err := r.resolve(resolved{}, path)
	return err
}

func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// List returns the sorted names in the mount's directory, without hidden names. If the directory has
// more than limit entries, List returns no names and complete is false.
func (s *Snapshot) List(limit int) (names []string, complete bool, f *fault.Fault) {
	if s.dirErr != nil {
		s.records = append(s.records, record{path: s.path, gate: s.dir.gate})
	} else {
		s.records = append(s.records, record{s.path, s.dir.metadata, s.dir.gate})
	}
	return s.list(s.dir, s.dirErr, limit)
}

// HasMoreThan reports whether the mount's directory has more than limit entries. Unlike List, it does
// not make the snapshot depend on the entries.
func (s *Snapshot) HasMoreThan(limit int) bool {
	names, _ := s.readNames(s.dir, limit+1) // List reports any error
	return len(names) > limit
}

// ListDir is List for a directory that is named relative to the mount, or absolutely.
func (s *Snapshot) ListDir(name string, limit int) (names []string, complete bool, f *fault.Fault) {
	dir, _, err := s.find(name)
	return s.list(dir, err, limit)
}

func (s *Snapshot) list(dir resolved, err error, limit int) ([]string, bool, *fault.Fault) {
	s.doubtful = true
	if err != nil {
		return nil, false, readFault("", err)
	}
	s.note(dir, "")
	names, err := s.readNames(dir, limit+1)
	if err != nil {
		return nil, false, readFault("", err)
	}
	if len(names) > limit {
		return nil, false, nil
	}
	names = visible(names)
	// Kubelet adds and removes links only after it has swapped the generation.
	if generation, err := s.resolve(dir, dataLink); err == nil {
		if inside, _ := s.readNames(generation, limit+1); !slices.Equal(visible(inside), names) {
			s.loose = true
		}
	}
	return names, true, nil
}

func visible(names []string) []string {
	slices.Sort(names)
	return slices.DeleteFunc(names, func(name string) bool { return strings.HasPrefix(name, ".") })
}

// readNames returns up to limit names, or all names if limit is 0.
func (r *resolver) readNames(dir resolved, limit int) (names []string, err error) {
	if !dir.metadata.kind.IsDir() {
		return nil, syscall.ENOTDIR
	}
	err = r.task.Call(dir.gate, func() error {
		f, err := os.OpenFile(dir.path, openFlags, 0)
		if err != nil {
			return err
		}
		defer f.Close()
		names, err = f.Readdirnames(limit)
		return err
	})
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return names, err
}

// Listing builds the Listing of a directory in the mount from names that were already read.
func (s *Snapshot) Listing(dir string, names []string) Listing {
	at, _, err := s.find(dir)
	return Listing{Names: names, Err: err, id: s.identify(at)}
}
