// Package snapshot makes stable, size-limited reads of a mount. It never writes.
package snapshot

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// attempts is how often Take starts over when files change under it.
const attempts = 3

// A Snapshot is a set of files as they were at one moment.
type Snapshot struct {
	resolver
	path   string
	dir    resolved
	dirErr error

	lookups []lookup
	files   []file
	records Records
	// loose is set when something was not of the files' generation.
	loose bool
	// doubtful is set when a conclusion was drawn from a listing or from a
	// file's absence, which a generation's deletion can fake.
	doubtful bool
}

type lookup struct {
	name     string
	resolved resolved
	record   record
	err      error
}

type file struct {
	certfile.File
	record   record
	resolved resolved
}

// Take calls pick, which reads what it wants of the directory at path, until
// the result is stable. Files that will not hold still come back as unstable.
// The task, which may be nil, is the one that is running.
func Take(task *watch.Task, path string, pick func(*Snapshot)) *Snapshot {
	for attempt := 1; ; attempt++ {
		s := &Snapshot{resolver: newResolver(task), path: path}
		// There is room for a pair, so that the slices do not grow step by step.
		s.lookups, s.files, s.records, s.targets = make([]lookup, 0, 2), make([]file, 0, 2), make(Records, 0, 2), make([]watch.Target, 0, 3)
		s.dir, s.dirErr = s.resolveMount(path)
		pick(s)
		if s.Atomic() && !s.doubtful || !s.records.Changed(task) {
			return s
		}
		if attempt == attempts {
			s.loose = true
			for i, f := range s.files {
				if f.record.changed(task) {
					s.files[i].unsettle()
				}
			}
			return s
		}
	}
}

func (f *file) unsettle() {
	f.Data = nil
	f.Fault = fault.New(fault.Unstable, f.Name, "keeps changing").Fix("stop what is rewriting it, or have it rename a finished file into place")
}

// Atomic reports whether all files were read whole from one ..data generation.
func (s *Snapshot) Atomic() bool {
	generation := ""
	for _, f := range s.files {
		if f.resolved.generation == "" || generation != "" && f.resolved.generation != generation {
			return false
		}
		generation = f.resolved.generation
	}
	return generation != "" && !s.loose
}

// OneGeneration reports whether the snapshot is atomic, and depends on no other file than
// those that it has read.
func (s *Snapshot) OneGeneration() bool {
	return s.Atomic() && !s.doubtful && len(s.records) == len(s.files)
}

// Records returns the metadata for a poll to compare.
func (s *Snapshot) Records() Records { return slices.Clone(s.records) }

// Size returns the bytes that were read.
func (s *Snapshot) Size() (size int) {
	for _, f := range s.files {
		size += len(f.Data)
	}
	return size
}

// Targets returns what to watch for the next change. A mount with a fault wants
// all of them: kubelet sets a generation's owner after publishing it.
func (s *Snapshot) Targets(all bool) []watch.Target {
	if all {
		return slices.Concat(s.targets, s.frozen, s.entered())
	}
	return s.targets
}

// Digest identifies the names and content of the files, and their faults.
func (s *Snapshot) Digest() (sum [sha256.Size]byte) {
	h := sha256.New()
	for _, f := range s.files {
		_, _ = fmt.Fprintf(h, "%q %d %v\n", f.Name, len(f.Data), f.Fault) // a hash never fails
		h.Write(f.Data)
	}
	h.Sum(sum[:0])
	return sum
}

// File returns what was read under a name.
func (s *Snapshot) File(name string) certfile.File {
	for _, f := range s.files {
		if f.Name == name {
			return f.File
		}
	}
	return certfile.File{Name: name, Fault: readFault(name, fs.ErrNotExist)}
}

// IsFile reports whether the mount's path is itself a file.
func (s *Snapshot) IsFile() bool { return s.dirErr == nil && !s.dir.metadata.kind.IsDir() }

// IsAbsent reports whether the mount's path leads nowhere.
func (s *Snapshot) IsAbsent() bool { return absent(s.dirErr) }

// Path returns the mount's path.
func (s *Snapshot) Path() string { return s.path }

// EnterParent makes the directory that holds the mount's path the snapshot's
// path. It is for a mount of a file, and must come before the first read.
func (s *Snapshot) EnterParent() {
	s.path = filepath.Dir(s.path)
	s.dir, s.dirErr = s.resolve(resolved{}, s.path)
}

// Stat returns the type and size of what a name leads to.
func (s *Snapshot) Stat(name string) (kind fs.FileMode, size int64, err error) {
	at, _, err := s.find(name)
	return at.metadata.kind, at.metadata.size, err
}

// Exists reports whether a name leads anywhere, readable or not.
func (s *Snapshot) Exists(name string) bool {
	_, _, err := s.find(name)
	return !errors.Is(err, fs.ErrNotExist)
}

// GenerationLacks reports whether a file is of a generation that has no such
// neighbour. Unlike Exists, it leaves nothing more to watch or to poll.
func (s *Snapshot) GenerationLacks(name, neighbour string) bool {
	at, _, _ := s.find(name)
	at.path = filepath.Join(filepath.Dir(at.path), neighbour)
	return at.generation != "" && absent(s.lstat(&at))
}

// find resolves each name only once, since most are looked up and then read.
func (s *Snapshot) find(name string) (at resolved, m record, err error) {
	if i := slices.IndexFunc(s.lookups, func(l lookup) bool { return l.name == name }); i >= 0 {
		return s.lookups[i].resolved, s.lookups[i].record, s.lookups[i].err
	}
	switch {
	case filepath.IsAbs(name):
		m.path = name
		at, err = s.resolve(s.dir, name)
	case s.dirErr != nil:
		m.path, at, err = filepath.Join(s.path, name), s.dir, s.dirErr
	default:
		m.path = s.path + string(filepath.Separator) + name
		at, err = s.resolveFile(s.dir, name)
	}
	m.gate = at.gate
	if err == nil {
		m.metadata = at.metadata
	} else {
		at, s.doubtful = resolved{}, true
	}
	s.records, s.lookups = append(s.records, m), append(s.lookups, lookup{name, at, m, err})
	return at, m, err
}

// Read adds a file, named relative to the mount or absolutely, to the snapshot.
func (s *Snapshot) Read(name string, limit int64) {
	if slices.ContainsFunc(s.files, func(f file) bool { return f.Name == name }) {
		return
	}
	f := file{File: certfile.File{Name: name}}
	var err error
	f.resolved, f.record, err = s.find(name)
	if err == nil {
		f.Data, err = s.readRegular(f.resolved, limit)
	}
	// Kubelet writes a generation before it links to it. Other tools edit copies of one.
	s.loose = s.loose || f.resolved.generation != "" && f.resolved.metadata.modified > f.resolved.linked
	switch {
	case errors.Is(err, errTooLarge):
		f.Fault = fault.New(fault.TooLarge, name, "is larger than %d MiB", limit>>20).Fix("check that it is the right file")
	case errors.Is(err, fs.ErrNotExist):
		f.Fault, s.loose = readFault(name, err), true
	case err != nil:
		f.Fault, s.doubtful = readFault(name, err), true
	}
	s.files = append(s.files, f)
}

var (
	errTooLarge   = errors.New("too large")
	errNotRegular = errors.New("not a regular file")
)

func (s *Snapshot) readRegular(at resolved, limit int64) (data []byte, err error) {
	if !at.metadata.kind.IsRegular() {
		return nil, errNotRegular
	}
	if at.metadata.size > limit {
		return nil, errTooLarge
	}
	err = s.task.Call(at.gate, func() (err error) {
		data, err = readFile(at.path, limit)
		return err
	})
	if int64(len(data)) > limit {
		return nil, errTooLarge
	}
	return data, err
}

// withoutPath drops a path that names a generation, which would make the same
// fault look new at each swap.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	return err
}

func readFault(name string, err error) *fault.Fault {
	err = withoutPath(err)
	if errors.Is(err, fs.ErrNotExist) {
		return fault.New(fault.Missing, name, "does not exist").Fix("wait for the issuer, or check the path")
	}
	f := fault.New(fault.Unreadable, name, "cannot be read: %v", err)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return f.Fix("let Caddy's user read it; in a pod, see fsGroup and defaultMode")
	case errors.Is(err, errNotRegular), errors.Is(err, syscall.ENOTDIR), errors.Is(err, errLinkLoop):
		return f.Fix("a mount is a directory of regular files, or of links to them")
	}
	return f.Fix("check the file system")
}
