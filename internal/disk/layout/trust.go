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

// bundleNames are the only files that are trusted without being named.
var bundleNames = []string{"ca.crt", "ca-bundle.crt", "service-ca.crt", "root-cert.pem", "svid_bundle.pem"}

// defaultLists are the files that are read without the crl option. Only the first fails a start.
var defaultLists = []string{"ca.crl", "crl.pem", "*.crl"}

// maxTrustEntries bounds a directory of CAs or lists.
const maxTrustEntries = 4096

// A TrustPlan says which files of a mount hold its CAs and revocation lists.
// Each may be a glob.
type TrustPlan struct {
	// Bundle is named by the configuration, or chosen once and for good.
	Bundle string
	// CRL is named by the configuration, or empty for the defaults.
	CRL string
	// MorePaths are further bundle files or directories.
	MorePaths []string

	volume snapshot.Volume // of a glob of bundles
}

// A TrustSelection is the files that were read for one part of a trust mount.
type TrustSelection struct {
	// Plan is the plan for the next read.
	Plan  TrustPlan
	Names []string
	// Glob is the pattern that found the names, if any.
	Glob string
	// Fault says why there are no names. Without one, a glob has no match.
	Fault *fault.Fault
}

// FindBundle returns the first match of a glob that is a file of CAs, or a directory
// with one. It returns "" if there is none. bundle is the option of that name.
func FindBundle(glob, bundle string) string {
	paths, _ := filepath.Glob(glob) // a bad pattern matches nothing
	for _, path := range paths {
		var files []certfile.File
		snapshot.Take(nil, path, func(s *snapshot.Snapshot) {
			plan := TrustPlan{Bundle: bundle}
			if s.IsFile() {
				// The glob may be a request path such as /proc/*, whose files must not be read.
				if _, size, _ := s.Stat(path); size == 0 {
					return
				}
				plan.Bundle = path
			}
			files = plan.ReadBundles(s).Files(s)
		})
		if slices.ContainsFunc(files, holdsCA) {
			return path
		}
	}
	return ""
}

func holdsCA(file certfile.File) bool {
	bundle, _ := certfile.ParseBundle(file)
	return bundle != nil
}

// ReadBundles reads the files of CAs.
func (p TrustPlan) ReadBundles(s *snapshot.Snapshot) TrustSelection {
	sel := p.readOwnBundles(s)
	if len(p.MorePaths) > 0 && sel.Plan.Bundle == "" {
		sel = sel.Plan.readOne(s, bundleNames[0], certfile.MaxBundleFile) // for its fault
	}
	for _, path := range p.MorePaths {
		if kind, _, _ := s.Stat(path); kind.IsDir() {
			names := bundleNames
			if own := sel.Plan.Bundle; own != s.Path() {
				names = append([]string{own}, names...)
			}
			path = filepath.Join(path, names[max(0, slices.IndexFunc(names, func(name string) bool { return s.Exists(filepath.Join(path, name)) }))])
		}
		if isPattern(s, path) {
			sel.Names = append(sel.Names, p.readMatches(s, certfile.MaxBundleFile, false, path).Names...)
		} else {
			sel.Names = append(sel.Names, p.readOne(s, path, certfile.MaxBundleFile).Names...)
		}
	}
	return sel
}

func (p TrustPlan) readOwnBundles(s *snapshot.Snapshot) TrustSelection {
	p = p.locate(s)
	for _, name := range bundleNames {
		if p.Bundle == "" && s.Exists(name) {
			p.Bundle = name
		}
	}
	if p.Bundle == "" {
		return TrustSelection{Plan: p, Fault: fault.New(fault.Missing, "", "holds none of %s", strings.Join(bundleNames, ", ")).
			Fix("supply one, or name the file with the bundle option")}
	}
	if !isPattern(s, p.Bundle) {
		return p.readOne(s, p.Bundle, certfile.MaxBundleFile)
	}
	// A link that leads nowhere is a file that was removed.
	sel := p.readMatches(s, certfile.MaxBundleFile, false, p.Bundle)
	if sel.Fault == nil {
		dir := filepath.Dir(p.Bundle)
		if err := sel.Plan.volume.Check(s.Listing(dir, sel.Names), Absolute(s.Path(), dir), func(string) bool { return true }); err != nil {
			sel.Fault = fault.New(fault.Missing, p.Bundle, "%v", err).Fix("check that its volume is mounted")
		}
	}
	return sel
}

// ReadLists reads the files of revocation lists.
func (p TrustPlan) ReadLists(s *snapshot.Snapshot) TrustSelection {
	p = p.locate(s)
	if name := p.beside(s.Path(), p.CRL); p.CRL != "" && isPattern(s, name) {
		return p.readMatches(s, certfile.MaxCRLFile, true, name)
	} else if p.CRL != "" {
		return p.readOne(s, name, certfile.MaxCRLFile)
	}
	sel, dirs := p.readDefaultLists(s, p.beside(s.Path(), ".")), []string{Absolute(s.Path(), p.beside(s.Path(), "."))}
	for _, dir := range p.MorePaths {
		if kind, _, _ := s.Stat(dir); !kind.IsDir() {
			dir = filepath.Dir(dir)
		}
		if !slices.Contains(dirs, dir) {
			sel.Names, dirs = append(sel.Names, p.readDefaultLists(s, dir).Names...), append(dirs, dir)
		}
	}
	return sel
}

func (p TrustPlan) readDefaultLists(s *snapshot.Snapshot, dir string) TrustSelection {
	patterns := slices.Clone(defaultLists)
	for i, name := range patterns {
		patterns[i] = filepath.Join(dir, name)
	}
	sel := p.readMatches(s, certfile.MaxCRLFile, true, patterns...)
	for _, name := range patterns[:2] { // in a directory that cannot be listed
		if sel.Fault != nil && s.Exists(name) {
			s.Read(name, certfile.MaxCRLFile)
			sel.Names = append(sel.Names, name)
		}
	}
	return sel
}

// IsRequired reports whether a fault in a file of lists fails a start.
func (p TrustPlan) IsRequired(name string) bool {
	return p.CRL != "" || filepath.Base(name) == defaultLists[0]
}

// Absolute returns the path of a file of the mount at path.
func Absolute(path, name string) string {
	if filepath.IsAbs(name) {
		return filepath.Clean(name)
	}
	return filepath.Join(path, name)
}

// locate notices when the mount's path is the bundle itself.
func (p TrustPlan) locate(s *snapshot.Snapshot) TrustPlan {
	if p.Bundle == "" && s.IsFile() {
		p.Bundle = s.Path()
	}
	return p
}

// beside makes a name relative to the bundle's directory, if the path is the bundle.
func (p TrustPlan) beside(path, name string) string {
	if p.Bundle == path && !filepath.IsAbs(name) {
		return filepath.Join(filepath.Dir(path), name)
	}
	return filepath.Clean(name)
}

// isPattern is false if there is a file of that very name.
func isPattern(s *snapshot.Snapshot, name string) bool {
	return strings.ContainsAny(filepath.Base(name), "*?[") && name != s.Path() && !s.Exists(name)
}

func (p TrustPlan) readOne(s *snapshot.Snapshot, name string, limit int64) TrustSelection {
	s.Read(name, limit)
	return TrustSelection{Plan: p, Names: []string{name}}
}

// readMatches reads the files that match any of the patterns, which are in one directory.
func (p TrustPlan) readMatches(s *snapshot.Snapshot, limit int64, dangling bool, patterns ...string) TrustSelection {
	dir, sel := filepath.Dir(patterns[0]), TrustSelection{Plan: p, Glob: patterns[0]}
	entries, complete, f := s.ListDir(dir, maxTrustEntries)
	switch {
	case f != nil:
		sel.Fault = &fault.Fault{Reason: f.Reason, File: sel.Glob, Cause: "its directory " + f.Cause, Remedy: f.Remedy}
	case !complete:
		sel.Fault = fault.New(fault.TooLarge, sel.Glob, "its directory has more than %d entries", maxTrustEntries).Fix("join the files into fewer")
	}
	// Kubelet adds and removes links only after its swap. Not waiting for a link
	// keeps a new CA from being trusted ahead of its list.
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

// Files is called once the snapshot has settled.
func (sel TrustSelection) Files(s *snapshot.Snapshot) []certfile.File {
	files := make([]certfile.File, len(sel.Names))
	for i, name := range sel.Names {
		files[i] = s.File(name)
		files[i].Name = strings.Replace(name, filepath.FromSlash("..data/"), "", 1) // as it will be called
	}
	return files
}

// Nothing returns what stands for a selection with no file of the wanted kind.
func (sel TrustSelection) Nothing() certfile.File {
	f := fault.New(fault.Missing, sel.Glob, "matches no file of its kind").Fix("wait for the issuer, or check the pattern")
	return certfile.File{Name: cmp.Or(sel.Glob, sel.Plan.Bundle), Fault: cmp.Or(sel.Fault, f)}
}
