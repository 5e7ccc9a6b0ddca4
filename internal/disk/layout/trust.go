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

// bundleNames are the only files that are trusted without the bundle option.
var bundleNames = []string{"ca.crt", "ca-bundle.crt", "service-ca.crt", "root-cert.pem", "svid_bundle.pem"}

// defaultCRLs are the files that are read without the crl option. Only a fault in the first keeps
// Caddy from starting.
var defaultCRLs = []string{"ca.crl", "crl.pem", "*.crl"}

// maxTrustEntries limits the size of a directory of CAs or CRLs.
const maxTrustEntries = 4096

// A TrustPlan says which files of a mount hold its CAs and CRLs.
type TrustPlan struct {
	// Bundle and CRL are the options. Each may be a glob, or empty for the default names.
	Bundle, CRL string
	// MorePaths are further bundle files or directories.
	MorePaths []string
	// IsFile is set if the mount's path must be the bundle itself.
	IsFile bool
	// OwnList names the mount's CRL file, if the bundle shares its directory with the bundles of
	// other mounts. No other CRL file is then read.
	OwnList string

	// chosen has the bundle of the mount's path, and then of each of MorePaths. The slice is never
	// changed in place.
	chosen []chosenBundle
}

// A chosenBundle is the file that a path's CAs are read from. It stays the same while the mount
// runs, so that a new file or a vanished directory cannot change which CAs are trusted.
type chosenBundle struct {
	// name is empty until the path has had a bundle. If the path is a file, name is the path.
	name   string
	isFile bool
	volume snapshot.Volume // used only if name is a glob
}

// A Selection is the files that were read for one name or glob.
type Selection struct {
	Names []string
	// Glob is the pattern that found the names, if any.
	Glob string
	// Fault says why Names is empty. If it is nil, the glob simply has no match.
	Fault *fault.Fault
}

// A BundleSelection is the files of CAs in one path.
type BundleSelection struct {
	Selection
	// AtRestart has the files that a new mount would choose instead, or is nil if it would choose
	// the same.
	AtRestart *Selection
}

// FindBundle returns the first match of a glob that is a file of CAs, or a directory that holds
// such a file. It returns "" if there is none. bundle is the value of the bundle option.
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
				plan.Bundle = ""
			}
			selections, _ := plan.ReadBundles(s)
			files = selections[0].Files(s)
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

// ReadBundles reads the files of CAs in each path. It also returns the plan for the next read.
func (p TrustPlan) ReadBundles(s *snapshot.Snapshot) ([]BundleSelection, TrustPlan) {
	fresh := p.choose(s)
	next := p
	next.chosen = slices.Clone(fresh)
	selections := make([]BundleSelection, len(fresh))
	for i := range fresh {
		if i < len(p.chosen) && p.chosen[i].name != "" {
			next.chosen[i] = p.chosen[i]
		}
		selections[i].Selection = p.readBundle(s, i, &next.chosen[i])
		if name := fresh[i].name; name != "" && name != next.chosen[i].name && s.Exists(name) {
			selections[i].AtRestart = new(readOne(s, name, certfile.MaxBundleFile))
		}
	}
	return selections, next
}

// choose returns the bundles that a new mount would take.
func (p TrustPlan) choose(s *snapshot.Snapshot) []chosenBundle {
	own := chosenBundle{name: p.Bundle}
	switch {
	case p.Bundle != "":
	case p.IsFile, s.IsFile():
		own = chosenBundle{name: s.Path(), isFile: true}
	default:
		own.name = firstExisting(s, ".", bundleNames)
	}

	chosen := []chosenBundle{own}
	names := bundleNames
	if own.name != "" && !own.isFile {
		names = append([]string{own.name}, names...)
	}
	for _, path := range p.MorePaths {
		var next chosenBundle
		switch kind, _, err := s.Stat(path); {
		case err != nil:
		case !kind.IsDir():
			next = chosenBundle{name: path, isFile: true}
		case p.Bundle != "":
			next.name = cmp.Or(firstExisting(s, path, names), filepath.Join(path, p.Bundle))
		default:
			next.name = firstExisting(s, path, names)
		}
		chosen = append(chosen, next)
	}
	return chosen
}

// firstExisting returns the path of the first of the names that exists in dir, or "".
func firstExisting(s *snapshot.Snapshot, dir string, names []string) string {
	for _, name := range names {
		if path := filepath.Join(dir, name); s.Exists(path) {
			return path
		}
	}
	return ""
}

// readBundle reads the bundle of one path, and updates chosen.volume. Index 0 is the mount's own
// path, and MorePaths follow.
func (p TrustPlan) readBundle(s *snapshot.Snapshot, index int, chosen *chosenBundle) Selection {
	if chosen.name == "" {
		f := fault.New(fault.Missing, "", "holds none of %s", strings.Join(bundleNames, ", ")).Fix("supply one of these files, or name the file with the bundle option")
		if index == 0 {
			return Selection{Fault: f}
		}
		if path := p.MorePaths[index-1]; s.Exists(path) {
			return Selection{Fault: f.In(path)}
		}
		return readOne(s, p.MorePaths[index-1], certfile.MaxBundleFile) // this gives the fault of the missing path
	}
	if chosen.isFile || !isPattern(s, chosen.name) {
		return readOne(s, chosen.name, certfile.MaxBundleFile)
	}
	// A dangling link counts as a file that was removed.
	sel := readMatches(s, certfile.MaxBundleFile, false, chosen.name)
	if sel.Fault == nil {
		dir := filepath.Dir(chosen.name)
		if err := chosen.volume.Check(s.Listing(dir, sel.Names), Absolute(s.Path(), dir), func(string) bool { return true }); err != nil {
			sel.Fault = fault.New(fault.Missing, chosen.name, "%v", err).Fix("check that its volume is mounted")
		}
	}
	return sel
}

// Restarted returns the plan as it would be after a restart, with no bundle chosen yet.
func (p TrustPlan) Restarted() TrustPlan {
	p.chosen = nil
	return p
}

// FirstBundle returns the absolute path, or glob, of the bundle of the mount at path.
func (p TrustPlan) FirstBundle(path string) string {
	if len(p.chosen) == 0 {
		return Absolute(path, p.Bundle)
	}
	return Absolute(path, p.chosen[0].name)
}

// ReadLists reads the CRL files.
func (p TrustPlan) ReadLists(s *snapshot.Snapshot) Selection {
	if p.OwnList != "" {
		// Kubelet creates the visible link only after it has published the file in ..data.
		for _, name := range []string{p.Beside(s, p.OwnList), p.Beside(s, filepath.Join("..data", p.OwnList))} {
			if s.Exists(name) {
				return readOne(s, name, certfile.MaxCRLFile)
			}
		}
		return Selection{}
	}
	if p.CRL != "" {
		name := p.Beside(s, p.CRL)
		if isPattern(s, name) {
			return readMatches(s, certfile.MaxCRLFile, true, name)
		}
		return readOne(s, name, certfile.MaxCRLFile)
	}
	own := p.Beside(s, ".")
	sel, dirs := readDefaultCRLs(s, own), []string{Absolute(s.Path(), own)}
	for i, dir := range p.MorePaths {
		if p.isFile(s, i+1) {
			dir = filepath.Dir(dir)
		}
		if !slices.Contains(dirs, dir) {
			sel.Names, dirs = append(sel.Names, readDefaultCRLs(s, dir).Names...), append(dirs, dir)
		}
	}
	return sel
}

// isFile reports whether a path is itself the bundle file. Index 0 is the mount's own path, and
// MorePaths follow.
func (p TrustPlan) isFile(s *snapshot.Snapshot, index int) bool {
	switch {
	case index < len(p.chosen) && p.chosen[index].name != "":
		return p.chosen[index].isFile
	case index == 0:
		return p.IsFile || p.Bundle == "" && s.IsFile()
	}
	kind, _, err := s.Stat(p.MorePaths[index-1])
	return err == nil && !kind.IsDir()
}

// Beside resolves the name of another file of the mount. If the mount's path is the bundle file, a
// relative name starts at that file's directory.
func (p TrustPlan) Beside(s *snapshot.Snapshot, name string) string {
	if p.isFile(s, 0) && !filepath.IsAbs(name) {
		return filepath.Join(filepath.Dir(s.Path()), name)
	}
	return filepath.Clean(name)
}

func readDefaultCRLs(s *snapshot.Snapshot, dir string) Selection {
	patterns := slices.Clone(defaultCRLs)
	for i, name := range patterns {
		patterns[i] = filepath.Join(dir, name)
	}
	sel := readMatches(s, certfile.MaxCRLFile, true, patterns...)
	for _, name := range patterns[:2] { // the fixed names can be read even if listing fails
		if sel.Fault != nil && s.Exists(name) {
			s.Read(name, certfile.MaxCRLFile)
			sel.Names = append(sel.Names, name)
		}
	}
	return sel
}

// IsRequired reports whether a fault in this CRL file keeps Caddy from starting.
func (p TrustPlan) IsRequired(name string) bool {
	return p.CRL != "" || p.OwnList != "" || filepath.Base(name) == defaultCRLs[0]
}

// Absolute returns the path of a file of the mount at path.
func Absolute(path, name string) string {
	if filepath.IsAbs(name) {
		return filepath.Clean(name)
	}
	return filepath.Join(path, name)
}
