package snapshot

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/certmount/caddy-certmount/internal/watch"
)

const (
	// dataLink is the link that kubelet swaps to publish a generation.
	dataLink = "..data"
	maxLinks = 40
)

// resolved is where a path led.
type resolved struct {
	path     string // with no symbolic link in it
	metadata metadata
	// generation is the target of the ..data link that was passed on the way.
	generation string
}

// A resolver follows paths a step at a time, and notes each entry whose change
// would lead elsewhere. It follows a ..data link only once, so all that it
// finds there is of one generation.
type resolver struct {
	// targets leaves out frozen, the entries within a generation, which kubelet
	// replaces as a whole and does not edit.
	targets, frozen []watch.Target
	generations     map[string]resolved // by the link's path
}

func (r *resolver) note(dir resolved, name string) {
	p := watch.Target{Dir: dir.path, ID: dir.metadata.id, Name: name}
	if dir.generation != "" {
		r.frozen = append(r.frozen, p)
	} else {
		r.targets = append(r.targets, p)
	}
}

// resolve follows a path that is absolute, or relative to from.
func (r *resolver) resolve(from resolved, path string) (resolved, error) {
	links := 0
	return r.walk(from, path, &links)
}

func (r *resolver) walk(at resolved, path string, links *int) (resolved, error) {
	var err error
	if filepath.IsAbs(path) {
		volume := filepath.VolumeName(path)
		at, path = resolved{path: volume + string(filepath.Separator)}, path[len(volume):]
		if at.metadata, err = lstat(at.path); err != nil {
			return at, err
		}
	}
	for name := range strings.SplitSeq(filepath.ToSlash(path), "/") {
		if name == "" || name == "." {
			continue
		}
		if at, err = r.step(at, name, links); err != nil {
			return at, err
		}
	}
	return at, nil
}

func (r *resolver) step(dir resolved, name string, links *int) (resolved, error) {
	if !dir.metadata.kind.IsDir() {
		return dir, syscall.ENOTDIR
	}
	next := resolved{path: filepath.Join(dir.path, name)}
	if known, ok := r.generations[next.path]; ok {
		return known, nil
	}
	if strings.HasPrefix(next.path, dir.generation) {
		next.generation = dir.generation
	}
	var err error
	next.metadata, err = lstat(next.path)
	if !next.metadata.kind.IsDir() { // a directory's own watch tells when it goes
		r.note(dir, name)
	}
	if err != nil || next.metadata.kind != fs.ModeSymlink {
		return next, err
	}

	if *links++; *links > maxLinks {
		return next, errors.New("too many levels of symbolic links")
	}
	target, err := os.Readlink(next.path)
	if err != nil {
		return next, err
	}
	end, err := r.walk(dir, target, links)
	if err == nil && name == dataLink {
		end.generation = end.path
		if r.generations == nil {
			r.generations = make(map[string]resolved, 1)
		}
		r.generations[next.path] = end
	}
	return end, err
}
