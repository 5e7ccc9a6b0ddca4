package snapshot

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

const (
	// dataLink is the link that kubelet swaps to publish a generation.
	dataLink = "..data"
	maxLinks = 40
)

var errLinkLoop = errors.New("too many levels of symbolic links")

// resolved is where a path led.
type resolved struct {
	path     string // with no symbolic link in it
	metadata metadata
	// generation is the target of the ..data link that the path went through, or "" if there was none.
	generation string
	// linked is when the ..data link was made, in Unix nanoseconds.
	linked int64
	// gate belongs to the last file system along the path that can hang.
	gate *watch.Gate
}

// A resolver follows paths one element at a time, and notes each directory entry whose change would make
// a path lead elsewhere. It reads each ..data link only once, so all files that it finds through the
// link come from the same generation.
type resolver struct {
	task   *watch.Task // may be nil
	mounts *mountTable
	// targets holds the entries to watch. Entries inside a generation go in frozen instead, because
	// kubelet replaces a generation as a whole and never edits it.
	targets, frozen []watch.Target
	generations     []generation
	lastEntered     watch.Target
}

// A generation is the directory that a ..data link led to. Kubelet writes each version of a volume into
// a new directory, and then points ..data at it.
type generation struct {
	link string
	resolved
}

// generationAt returns where a ..data link led, or the zero value if the resolver has not followed it.
func (r *resolver) generationAt(link string) resolved {
	for _, g := range r.generations {
		if g.link == link {
			return g.resolved
		}
	}
	return resolved{}
}

func newResolver(task *watch.Task) resolver { return resolver{task: task, mounts: currentMounts()} }

func (r *resolver) lstat(at *resolved) error {
	return r.task.Call(at.gate, func() (err error) {
		at.metadata, err = lstat(at.path)
		return err
	})
}

func (r *resolver) note(dir resolved, name string) {
	p := watch.Target{Dir: dir.path, ID: dir.metadata.id, Gate: dir.gate, Name: name}
	if dir.generation != "" {
		r.frozen = append(r.frozen, p)
	} else {
		r.targets = append(r.targets, p)
	}
}

// entered returns a target for the last directory that was entered, as an entry of its parent. A watch
// on the directory itself does not report its removal while any process holds it open.
func (r *resolver) entered() []watch.Target {
	if r.lastEntered.Dir == "" {
		return nil
	}
	return []watch.Target{r.lastEntered}
}

// resolve follows a path that is absolute, or relative to from.
func (r *resolver) resolve(from resolved, path string) (resolved, error) {
	links := 0
	return r.walk(from, path, &links)
}

// resolveFile is resolve with a shortcut for the link that kubelet makes for each file.
// Reading that link at once saves an lstat.
func (r *resolver) resolveFile(dir resolved, name string) (resolved, error) {
	if dir.metadata.kind.IsDir() && dir.generation == "" {
		link := join(dir.path, name)
		target, _ := r.readlink(link, r.mounts.gateAt(link, dir.gate)) // resolve reports any error
		if target == dataLink+"/"+name && filepath.Base(name) == name {
			r.note(dir, name)
			return r.resolve(dir, target)
		}
	}
	return r.resolve(dir, name)
}

func (r *resolver) readlink(path string, gate *watch.Gate) (target string, err error) {
	err = r.task.Call(gate, func() (err error) {
		target, err = os.Readlink(path)
		return err
	})
	return target, err
}

func (r *resolver) walk(at resolved, path string, links *int) (resolved, error) {
	var err error
	if filepath.IsAbs(path) {
		volume := filepath.VolumeName(path)
		at, path = resolved{path: volume + string(filepath.Separator)}, path[len(volume):]
		at.metadata.kind, at.gate = fs.ModeDir, r.mounts.gateAt(at.path, &otherGate)
	}
	for name := range strings.SplitSeq(filepath.ToSlash(path), "/") {
		if name == "" || name == "." {
			continue
		}
		if at, err = r.step(at, name, links); err != nil {
			return at, err
		}
	}
	if at.metadata == (metadata{kind: fs.ModeDir}) { // the root directory, which no step has called lstat on
		err = r.lstat(&at)
	}
	return at, err
}

// join is filepath.Join for a clean directory and one name, which seldom needs cleaning.
func join(dir, name string) string {
	if name == ".." || os.IsPathSeparator(dir[len(dir)-1]) {
		return filepath.Join(dir, name)
	}
	return dir + string(filepath.Separator) + name
}

func (r *resolver) step(dir resolved, name string, links *int) (resolved, error) {
	if !dir.metadata.kind.IsDir() {
		return dir, syscall.ENOTDIR
	}
	next := resolved{path: join(dir.path, name)}
	next.gate = r.mounts.gateAt(next.path, dir.gate)
	if known := r.generationAt(next.path); known.path != "" {
		return known, nil
	}
	if strings.HasPrefix(next.path, dir.generation) {
		next.generation, next.linked = dir.generation, dir.linked
	}
	err := r.lstat(&next)
	if !next.metadata.kind.IsDir() { // the watch on a directory reports that directory's removal
		r.note(dir, name)
	} else if dir.generation == "" && !strings.HasPrefix(name, "..") {
		r.lastEntered = watch.Target{Dir: dir.path, ID: dir.metadata.id, Gate: dir.gate, Name: name}
	}
	if err != nil || next.metadata.kind != fs.ModeSymlink {
		return next, err
	}

	*links++
	if *links > maxLinks {
		return next, errLinkLoop
	}
	target, err := r.readlink(next.path, next.gate)
	if err != nil {
		return next, err
	}
	end, err := r.walk(dir, target, links)
	if err == nil && name == dataLink {
		end.generation, end.linked = end.path, next.metadata.changed
		r.generations = append(r.generations, generation{next.path, end})
	}
	return end, err
}
