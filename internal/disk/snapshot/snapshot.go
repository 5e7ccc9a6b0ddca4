// Package snapshot reads the files of a mount as they were at one moment, within size limits. It never
// writes.
//
// Start with [Take]. resolve.go follows symbolic links, including kubelet's ..data link. A [Settler]
// waits for files that are written in place, and [List] lists a directory for a glob.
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

// attempts is how many times Take reads the files if they keep changing during the read.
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
	// loose is set if the snapshot may not match a single ..data generation, and so is not atomic.
	loose bool
	// doubtful is set if the result depends on a listing or on a failed lookup or read. Kubelet's
	// deletion of an old generation can falsify these, so Take must check the metadata again.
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

// Take calls pick, which reads the files that it needs from the directory at path. If files change
// meanwhile, Take calls pick again with a new snapshot. Files that keep changing get the fault unstable.
// task is the task that is running, or nil.
func Take(task *watch.Task, path string, pick func(*Snapshot)) *Snapshot {
	for attempt := 1; ; attempt++ {
		s := &Snapshot{resolver: newResolver(task), path: path}
		// Reserve room for a certificate and a key, so that the slices do not grow step by step.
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

// OneGeneration reports whether the snapshot is atomic and depends only on the files that it has read.
func (s *Snapshot) OneGeneration() bool {
	return s.Atomic() && !s.doubtful && len(s.records) == len(s.files)
}

// Records returns the metadata for a poll to compare.
func (s *Snapshot) Records() Records { return slices.Clone(s.records) }

// Size returns the number of bytes that were read.
func (s *Snapshot) Size() (size int) {
	for _, f := range s.files {
		size += len(f.Data)
	}
	return size
}

// Targets returns what to watch for the next change. all adds the entries inside a generation and the
// last directory entered. A mount with a fault needs these, because kubelet sets the owner of a
// generation's files after publishing it.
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

// IsAbsent reports whether the mount's path does not exist.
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

// Exists reports whether a file exists, even if it cannot be read.
func (s *Snapshot) Exists(name string) bool {
	_, _, err := s.find(name)
	return !errors.Is(err, fs.ErrNotExist)
}

// GenerationLacks reports whether the file name is in a ..data generation, and has no file called
// neighbour beside it. Unlike Exists, it does not add neighbour to what is watched and polled.
func (s *Snapshot) GenerationLacks(name, neighbour string) bool {
	at, _, _ := s.find(name)
	at.path = filepath.Join(filepath.Dir(at.path), neighbour)
	return at.generation != "" && absent(s.lstat(&at))
}

// find resolves a name and caches the result, since most names are looked up first and then read.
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
	// Kubelet finishes a generation before it links to it. A file that is newer than the link was edited
	// by another tool, perhaps in a copy of the volume, so the read is not atomic.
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

// withoutPath removes the path from an error. The path may name a generation, which would make the same
// fault look new after each swap of ..data.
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
