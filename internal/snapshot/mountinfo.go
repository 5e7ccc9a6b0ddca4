package snapshot

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"
)

var (
	// inGeneration matches the root of a subPath mount, which kubelet binds
	// from within the generation of that moment.
	inGeneration = regexp.MustCompile(`/\.\.\d{4}_\d\d_\d\d_[^/]*(/|$)`)
	octalEscape  = regexp.MustCompile(`\\[0-3][0-7]{2}`)
)

// mountTable tells for each mount point whether it is a subPath.
type mountTable map[string]bool

func parseMountTable(mountinfo string) mountTable {
	table := make(mountTable)
	for line := range strings.Lines(mountinfo) {
		fields := strings.Fields(line)
		if len(fields) < 5 {
			continue
		}
		point := octalEscape.ReplaceAllStringFunc(fields[4], func(code string) string {
			char, _ := strconv.ParseUint(code[1:], 8, 8) // the pattern admits only a byte
			return string([]byte{byte(char)})
		})
		table[point] = inGeneration.MatchString(fields[3])
	}
	return table
}

// warning says why the file at path will not update, if that is so.
func (t mountTable) warning(path string) string {
	for at := path; ; at = filepath.Dir(at) {
		subPath, mounted := t[at]
		switch {
		case subPath:
			return at + " is a subPath mount, which kubelet never updates; mount the whole volume"
		case mounted && at == path:
			return at + " is a single-file bind mount, which never updates when the file is replaced; mount its directory"
		case mounted, at == filepath.Dir(at):
			return ""
		}
	}
}

// mounts is read once for a burst of snapshots: it has a line for each volume.
var mounts struct {
	sync.Mutex
	table mountTable
	read  time.Time
}

// BindWarnings names the files that are mounted so that they never update.
func (s *Snapshot) BindWarnings() []string {
	if s.Atomic() {
		return nil
	}
	mounts.Lock()
	defer mounts.Unlock()
	if time.Since(mounts.read).Abs() > time.Second {
		mountinfo, _ := os.ReadFile("/proc/self/mountinfo") // only Linux has it
		mounts.table, mounts.read = parseMountTable(string(mountinfo)), time.Now()
	}
	// A directory subPath loses its files, so the directory is asked too.
	paths := []string{filepath.Join(s.dir.path, dataLink)}
	for _, f := range s.files {
		paths = append(paths, f.resolved.path)
	}
	var warnings []string
	for _, path := range paths {
		if w := mounts.table.warning(path); w != "" && (len(warnings) == 0 || warnings[len(warnings)-1] != w) {
			warnings = append(warnings, w)
		}
	}
	return warnings
}
