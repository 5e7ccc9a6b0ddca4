package layout

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// isPattern reports whether name is a glob. It is not if a file has exactly that name.
func isPattern(s *snapshot.Snapshot, name string) bool {
	return strings.ContainsAny(filepath.Base(name), "*?[") && name != s.Path() && !s.Exists(name)
}

func readOne(s *snapshot.Snapshot, name string, limit int64) Selection {
	s.Read(name, limit)
	return Selection{Names: []string{name}}
}

// readMatches reads the files that match any of the patterns, which must all be in one directory.
// With dangling, it includes links whose targets are missing.
func readMatches(s *snapshot.Snapshot, limit int64, dangling bool, patterns ...string) Selection {
	dir, sel := filepath.Dir(patterns[0]), Selection{Glob: patterns[0]}
	entries, complete, f := s.ListDir(dir, maxTrustEntries)
	switch {
	case f != nil:
		sel.Fault = &fault.Fault{Reason: f.Reason, File: sel.Glob, Cause: "its directory " + f.Cause, Remedy: f.Remedy}
	case !complete:
		sel.Fault = fault.New(fault.TooLarge, sel.Glob, "its directory has more than %d entries", maxTrustEntries).Fix("combine the files into fewer files")
	}
	// Kubelet adds and removes the visible links only after it has swapped ..data. Look inside
	// ..data too, so that a new CA is never trusted before its CRL has been read.
	generation := filepath.Join(dir, "..data")
	if s.Exists(generation) {
		inside, _, _ := s.ListDir(generation, maxTrustEntries)
		entries, dangling = slices.Compact(slices.Sorted(slices.Values(append(entries, inside...)))), false
	}
	for _, entry := range entries {
		if !slices.ContainsFunc(patterns, func(pattern string) bool { return matches(filepath.Base(pattern), entry) }) {
			continue
		}
		name := filepath.Join(dir, entry)
		if unlinked := filepath.Join(generation, entry); !s.Exists(name) && s.Exists(unlinked) {
			name = unlinked
		}
		if kind, _, _ := s.Stat(name); (dangling || s.Exists(name)) && !kind.IsDir() {
			s.Read(name, limit)
			sel.Names = append(sel.Names, name)
		}
	}
	return sel
}

func matches(pattern, name string) bool {
	matched, _ := filepath.Match(pattern, name) // a bad pattern matches nothing, which is reported
	return matched
}

// Files returns the content of the selected files. Call it once the snapshot has settled.
func (sel Selection) Files(s *snapshot.Snapshot) []certfile.File {
	files := make([]certfile.File, len(sel.Names))
	for i, name := range sel.Names {
		files[i] = s.File(name)
		files[i].Name = strings.Replace(name, filepath.FromSlash("..data/"), "", 1) // the name that its link will have
	}
	return files
}

// Nothing returns a placeholder file that carries the fault of a selection without any file of the
// wanted kind.
func (sel Selection) Nothing() certfile.File {
	f := fault.New(fault.Missing, sel.Glob, "matches no file with the expected content").Fix("wait for the issuer, or check the pattern")
	return certfile.File{Name: sel.Glob, Fault: cmp.Or(sel.Fault, f)}
}
