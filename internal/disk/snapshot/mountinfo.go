package snapshot

import (
	"cmp"
	"path/filepath"
	"regexp"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/prometheus/procfs"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

var (
	// inGeneration matches the root of a subPath mount. Kubelet binds a subPath from inside the
	// generation that is current when the container starts.
	inGeneration = regexp.MustCompile(`/\.\.\d{4}_\d\d_\d\d_[^/]*(/|$)`)
	octalEscape  = regexp.MustCompile(`\\[0-3][0-7]{2}`)
)

// A mountTable holds the operating system's mount points, as this process sees them. It is immutable.
type mountTable struct {
	points map[string]mountPoint
	gates  map[string]*watch.Gate // by device; each new table reuses the gates of the previous table
	readAt time.Time
}

type mountPoint struct {
	subPath bool
	gate    *watch.Gate // nil for a file system in memory, which cannot hang
}

// otherGate is the gate for paths that the mount table does not cover.
var otherGate watch.Gate

func newMountTable(mounts []*procfs.MountInfo, gates map[string]*watch.Gate) *mountTable {
	table := &mountTable{points: make(map[string]mountPoint), gates: make(map[string]*watch.Gate), readAt: time.Now()}
	for _, m := range mounts {
		device, entry := m.MajorMinorVer, mountPoint{subPath: inGeneration.MatchString(m.Root)}
		if m.FSType != "tmpfs" {
			entry.gate = cmp.Or(table.gates[device], gates[device], new(watch.Gate))
			table.gates[device] = entry.gate
		}
		table.points[unescape(m.MountPoint)] = entry
	}
	return table
}

// unescape decodes the kernel's escapes, such as \040 for a space, which procfs leaves in.
func unescape(path string) string {
	return octalEscape.ReplaceAllStringFunc(path, func(code string) string {
		char, _ := strconv.ParseUint(code[1:], 8, 8) // the pattern admits only a byte
		return string([]byte{byte(char)})
	})
}

// gateAt returns the gate of a path. above is the gate of the path's parent directory.
func (t *mountTable) gateAt(path string, above *watch.Gate) *watch.Gate {
	return cmp.Or(t.points[path].gate, above)
}

// warning says why the file at path will never update. It returns "" if the file can update.
func (t *mountTable) warning(path string) string {
	for at := path; ; at = filepath.Dir(at) {
		point, mounted := t.points[at]
		switch {
		case point.subPath:
			return at + " is a subPath mount, which kubelet never updates; mount the whole volume"
		case mounted && at == path:
			return at + " is a single-file bind mount, which never updates when the file is replaced; mount its directory"
		case mounted, at == filepath.Dir(at):
			return ""
		}
	}
}

var (
	latestMounts  atomic.Pointer[mountTable]
	readingMounts atomic.Bool
)

// currentMounts rereads the mount table at most once a second, since the table has a line for each
// volume and can be long. While one caller reads it, other callers get the previous table.
func currentMounts() *mountTable {
	last := latestMounts.Load()
	if last != nil && time.Since(last.readAt).Abs() < time.Second {
		return last
	}
	if isBeingRead := !readingMounts.CompareAndSwap(false, true); isBeingRead && last != nil {
		return last
	}
	defer readingMounts.Store(false)
	mounts, _ := procfs.GetMounts() // this fails on systems other than Linux, which leaves the table empty
	latestMounts.CompareAndSwap(last, newMountTable(mounts, cmp.Or(last, new(mountTable)).gates))
	return latestMounts.Load()
}

// BindWarnings returns warnings about files that are bind-mounted in a way that never updates.
func (s *Snapshot) BindWarnings() []string {
	if s.Atomic() {
		return nil
	}
	// Check the directory too, because a directory that is mounted by subPath loses its files.
	paths := []string{filepath.Join(s.dir.path, dataLink)}
	for _, f := range s.files {
		paths = append(paths, f.resolved.path)
	}
	var warnings []string
	for _, path := range paths {
		if w := s.mounts.warning(path); w != "" && (len(warnings) == 0 || warnings[len(warnings)-1] != w) {
			warnings = append(warnings, w)
		}
	}
	return warnings
}
