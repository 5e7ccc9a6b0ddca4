package layout

import (
	"cmp"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// bundleNames are the only files that are trusted without being named.
var bundleNames = []string{"ca.crt", "ca-bundle.crt", "service-ca.crt", "root-cert.pem", "svid_bundle.pem"}

const (
	defaultCRL = "ca.crl"
	// maxTrustEntries bounds a directory of CAs or lists.
	maxTrustEntries = 4096
	// maxStrays bounds the files that are read only to warn of them.
	maxStrays = 16
)

var (
	// listName and maybeListName pick the files that may be lists under another name.
	listName      = regexp.MustCompile(`(?i)crl|revo[ck]|\.r\d+$`)
	maybeListName = regexp.MustCompile(`(?i)\.(pem|der)$`)
)

// A TrustPlan says which files of a mount hold its CAs and revocation lists.
// Each may be a glob.
type TrustPlan struct {
	// Bundle is named by the configuration, or chosen once and for good.
	Bundle string
	// CRL is named by the configuration, or empty for an optional ca.crl.
	CRL string
}

// A TrustSelection is the files that were read for one part of a trust mount.
type TrustSelection struct {
	// Plan is the plan for the next read.
	Plan  TrustPlan
	Names []string
	// Glob is the pattern that found the names, if any.
	Glob string
	// Fault says why there are no names.
	Fault *fault.Fault
}

// ReadBundles reads the files of CAs.
func (p TrustPlan) ReadBundles(s *snapshot.Snapshot) TrustSelection {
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
	return p.read(s, p.Bundle, certfile.MaxBundleFile)
}

// ReadLists reads the files of revocation lists.
func (p TrustPlan) ReadLists(s *snapshot.Snapshot) TrustSelection {
	p = p.locate(s)
	name := p.beside(s.Path(), cmp.Or(p.CRL, defaultCRL))
	if p.CRL != "" || s.Exists(name) {
		return p.read(s, name, certfile.MaxCRLFile)
	}
	// Kubelet links a new file only after the swap. Not waiting for the link
	// keeps a new CA from being trusted ahead of its list.
	if unlinked := p.beside(s.Path(), filepath.Join("..data", defaultCRL)); s.Exists(unlinked) {
		return p.read(s, unlinked, certfile.MaxCRLFile)
	}
	return TrustSelection{Plan: p, Names: []string{name}}
}

// ReadStrays reads the files beside the bundle that may hold lists, and that
// ReadLists passes over.
func (p TrustPlan) ReadStrays(s *snapshot.Snapshot) TrustSelection {
	p = p.locate(s)
	dir := p.beside(s.Path(), ".")
	entries, _, _ := s.ListDir(dir, maxTrustEntries) // it is only for a warning
	sel := TrustSelection{Plan: p}
	for _, likely := range []*regexp.Regexp{listName, maybeListName} {
		for _, entry := range entries {
			name := filepath.Join(dir, entry)
			if len(sel.Names) < maxStrays && likely.MatchString(entry) && !strings.Contains(entry, "key") &&
				!slices.Contains(sel.Names, name) && !p.ReadsList(s.Path(), name) {
				s.Read(name, certfile.MaxPairFile)
				sel.Names = append(sel.Names, name)
			}
		}
	}
	return sel
}

// ReadsList reports whether the mount at path takes lists from a file.
func (p TrustPlan) ReadsList(path, name string) bool {
	pattern := Absolute(path, p.beside(path, cmp.Or(p.CRL, defaultCRL)))
	name = strings.Replace(Absolute(path, name), filepath.FromSlash("/..data/"), string(filepath.Separator), 1)
	return name == pattern || filepath.Dir(name) == filepath.Dir(pattern) && matches(filepath.Base(pattern), filepath.Base(name))
}

// LooksLikeList reports whether a file's name suggests a revocation list.
func LooksLikeList(name string) bool { return listName.MatchString(filepath.Base(name)) }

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

// read reads a file, or all that a glob matches. A file of that very name wins.
func (p TrustPlan) read(s *snapshot.Snapshot, name string, limit int64) TrustSelection {
	dir, pattern := filepath.Split(name)
	if !strings.ContainsAny(pattern, "*?[") || name == s.Path() || s.Exists(name) {
		s.Read(name, limit)
		return TrustSelection{Plan: p, Names: []string{name}}
	}
	sel := TrustSelection{Plan: p, Glob: name}
	entries, complete, f := s.ListDir(filepath.Clean(dir), maxTrustEntries)
	switch {
	case f != nil:
		sel.Fault = &fault.Fault{Reason: f.Reason, File: name, Cause: "its directory " + f.Cause, Remedy: f.Remedy}
	case !complete:
		sel.Fault = fault.New(fault.TooLarge, name, "its directory has more than %d entries", maxTrustEntries).Fix("join the files into fewer")
	}
	for _, entry := range entries {
		if !matches(pattern, entry) {
			continue
		}
		// A link that leads nowhere is a file that was removed.
		if kind, _, _ := s.Stat(dir + entry); s.Exists(dir+entry) && !kind.IsDir() {
			s.Read(dir+entry, limit)
			sel.Names = append(sel.Names, dir+entry)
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
	}
	return files
}

// Nothing returns what stands for a selection with no file of the wanted kind.
func (sel TrustSelection) Nothing() certfile.File {
	f := fault.New(fault.Missing, sel.Glob, "matches no file of its kind").Fix("wait for the issuer, or check the pattern")
	return certfile.File{Name: cmp.Or(sel.Glob, sel.Plan.Bundle), Fault: cmp.Or(sel.Fault, f)}
}
