package testpki

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// Files holds contents by name, which may have slashes.
type Files map[string][]byte

// With returns a copy in which the named file is added or replaced.
func (f Files) With(name string, content []byte) Files {
	f = maps.Clone(f)
	f[name] = content
	return f
}

// Write writes the files in place, in the order of their names.
func (f Files) Write(dir string) {
	Check(os.MkdirAll(dir, 0o755))
	for _, name := range slices.Sorted(maps.Keys(f)) {
		path := filepath.Join(dir, name)
		if strings.Contains(name, "/") {
			Check(os.MkdirAll(filepath.Dir(path), 0o755))
		}
		Check(os.WriteFile(path, f[name], 0o644))
	}
}

// Publish replaces the content of a directory in the steps that kubelet takes.
func (f Files) Publish(dir string) {
	swap, tidy := f.Stage(dir)
	swap()
	tidy()
}

// Stage writes a new generation of the files, as kubelet does. swap is the rename that publishes
// it. tidy updates the visible links and deletes the old generation.
func (f Files) Stage(dir string) (swap, tidy func()) {
	Check(os.MkdirAll(dir, 0o755))
	data, temporary := filepath.Join(dir, "..data"), filepath.Join(dir, "..data_tmp")
	old, _ := os.Readlink(data) // there may be none
	generation := Must(os.MkdirTemp(dir, time.Now().UTC().Format("..2006_01_02_15_04_05.")))
	Check(os.Chmod(generation, 0o755))
	f.Write(generation)
	Check(os.Symlink(filepath.Base(generation), temporary))

	return func() { Check(os.Rename(temporary, data)) }, func() {
		wanted := make(map[string]bool)
		for name := range f {
			top, _, _ := strings.Cut(name, "/")
			wanted[top] = true
		}
		for _, entry := range Must(os.ReadDir(dir)) {
			if name := entry.Name(); !strings.HasPrefix(name, "..") && !wanted[name] {
				Check(os.Remove(filepath.Join(dir, name)))
			}
			delete(wanted, entry.Name())
		}
		for name := range wanted {
			Check(os.Symlink(filepath.Join("..data", name), filepath.Join(dir, name)))
		}
		if old != "" {
			Check(os.RemoveAll(filepath.Join(dir, old)))
		}
	}
}
