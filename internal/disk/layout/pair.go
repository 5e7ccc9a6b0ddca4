// Package layout decides which files of a mount hold its certificate and key, or its CAs and CRLs.
// Start with [PairPlan.Read] and [TrustPlan.ReadBundles].
package layout

import (
	"bytes"
	"cmp"
	"fmt"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// PairFiles names a certificate file and a key file. Either may be unknown.
type PairFiles struct{ Certificate, Key string }

// layouts are the well-known file names, in order of preference.
var layouts = []PairFiles{
	{"tls.crt", "tls.key"},
	{"fullchain.pem", "privkey.pem"},
	{"cert-chain.pem", "key.pem"},
	{"svid.pem", "svid_key.pem"},
}

// A PairConfig holds the options that say which files a mount reads.
type PairConfig struct {
	Named           PairFiles
	Chain, Password string
	// Names chooses the pair, if the directory holds several.
	Names []string
	// OnlyDirectories is set if a path that leads to a file does not count as a mount.
	OnlyDirectories bool
}

// A PairPlan is a mount's config, plus what the mount remembers from its last read. The choice of
// files depends only on what is on disk; see [PairPlan.keep] for the exception.
type PairPlan struct {
	*PairConfig
	// last names the files of the last usable pair, which is lastPair. picked is set if Names
	// chose that pair among several.
	last     PairFiles
	lastPair *certfile.Pair
	picked   bool
	// completed is set while the leaf's issuer is known to come in a side file.
	completed bool
}

// Picked returns the name of the certificate file if Names chose it among several, or else "".
func (p PairPlan) Picked() string {
	if p.picked {
		return p.last.Certificate
	}
	return ""
}

// A PairSelection is the files that were read for a pair.
type PairSelection struct {
	// Present is set if the mount's path leads to something that can be a mount.
	Present bool

	plan PairPlan
	// files is set if the files were found by name. Otherwise search has the candidates.
	files     PairFiles
	search    *search
	sideFiles []string
	// hasLast is set if the last pair came from other files, and at least one of those files still
	// exists.
	hasLast        bool
	noLeaf, picked bool
}

// Read reads the files of a known layout, or else the candidates for a search by content.
func (p PairPlan) Read(s *snapshot.Snapshot) PairSelection {
	if p.isFileMount(s) {
		return p.readFile(s)
	}
	p.readOptional(s)
	sel := PairSelection{Present: !s.IsAbsent() && !s.IsFile(), plan: p, files: p.knownLayout(s)}
	if sel.files == (PairFiles{}) {
		sel.files = p.namedAfterHost(s)
		sel.picked = sel.files != PairFiles{}
	}
	if sel.files == (PairFiles{}) {
		sel.search = p.search(s)
		sel.sideFiles = sel.search.names
	} else {
		sel.files.read(s)
		sel.sideFiles = p.readSideFiles(s, sel.files.Certificate)
	}
	sel.hasLast = p.last != (PairFiles{}) && p.last != sel.files && (s.Exists(p.last.Certificate) || s.Exists(p.last.Key))
	if sel.hasLast {
		p.last.read(s)
	}
	return sel
}

func (f PairFiles) read(s *snapshot.Snapshot) {
	s.Read(f.Certificate, certfile.MaxPairFile)
	s.Read(f.Key, certfile.MaxPairFile)
}

// readOptional reads the password file and the chain file, if the config names them.
func (c *PairConfig) readOptional(s *snapshot.Snapshot) {
	for _, name := range []string{c.Password, c.Chain} {
		if name != "" {
			s.Read(name, certfile.MaxPairFile)
		}
	}
}

func (c *PairConfig) knownLayout(s *snapshot.Snapshot) PairFiles {
	if c.Named.Certificate != "" && c.Named.Key != "" {
		return c.Named
	}
	for _, l := range layouts {
		fits := l == PairFiles{cmp.Or(c.Named.Certificate, l.Certificate), cmp.Or(c.Named.Key, l.Key)}
		if fits && s.Exists(l.Certificate) && s.Exists(l.Key) {
			return l
		}
	}
	return PairFiles{}
}

// namedAfterHost finds a site's pair in a crowded directory without listing the directory, so that
// a renewal there affects only one site. It returns no files unless exactly one host has a pair.
func (c *PairConfig) namedAfterHost(s *snapshot.Snapshot) (found PairFiles) {
	mayApply := len(c.Names) > 0 && len(c.Names) <= maxCandidates && c.Named == (PairFiles{})
	if !mayApply || !s.HasMoreThan(maxCandidates) {
		return found
	}
	for _, host := range c.Names {
		stem := strings.Replace(host, "*", "_", 1) // as lego writes a wildcard
		for _, files := range []PairFiles{{stem + ".crt", stem + ".key"}, {stem + ".pem", stem + ".key"}, {stem + ".pem", stem + ".pem"}} {
			if strings.Contains(stem, "/") || !s.Exists(files.Certificate) || !s.Exists(files.Key) {
				continue
			}
			if found != (PairFiles{}) {
				return PairFiles{}
			}
			found = files
			break
		}
	}
	return found
}

// Parse parses the selected files. Call it once the snapshot has settled. It also returns the plan
// for the next read.
func (sel PairSelection) Parse(s *snapshot.Snapshot) (certfile.Parsed, PairPlan) {
	var parsed certfile.Parsed
	p := sel.plan
	if sel.search == nil {
		parsed = p.parse(s, sel.files)
		parsed.Picked = sel.picked
	} else {
		parsed = sel.search.detect(s, p.PairConfig)
	}
	if sel.hasLast && (parsed.Pair == nil || p.last != PairFiles{parsed.Certificate, parsed.Key}) {
		parsed = p.keep(s, parsed)
	}
	if parsed.Pair != nil {
		p.last, p.lastPair, p.picked = PairFiles{parsed.Certificate, parsed.Key}, parsed.Pair, parsed.Picked
	}
	parsed.NoLeaf = sel.noLeaf
	return p.complete(s, parsed, sel.sideFiles)
}

// keep chooses between the files that the mount has been using and the files that a fresh start
// has found. The mount stays with its files in two cases, and warns that a restart would differ:
//
// If its files are good but the directory has a fault, such as a second pair, the files go on
// rotating. If its files are broken, the mount does not fall back to an older pair beside them.
func (p PairPlan) keep(s *snapshot.Snapshot, found certfile.Parsed) certfile.Parsed {
	last := p.parse(s, p.last)
	last.Picked = p.picked
	lastLeaf := p.lastPair.Leaf()
	switch {
	case last.Pair != nil && found.Pair == nil:
		last.Repairs = append(last.Repairs, fmt.Sprintf("a restart would find the directory %s: %s; %s",
			found.Fault.Reason, strings.TrimSpace(found.Fault.File+" "+found.Fault.Cause), found.Fault.Remedy))
	case last.Pair != nil, found.Pair == nil:
		return found
	case found.Leaf.NotBefore.After(lastLeaf.NotBefore),
		found.Certificate == p.last.Certificate && found.Leaf.Equal(last.Leaf),                                        // its key has moved
		found.Key == p.last.Key && !bytes.Equal(found.Leaf.RawSubjectPublicKeyInfo, lastLeaf.RawSubjectPublicKeyInfo): // a new key has come
		return found
	default:
		last.Repairs = []string{"a restart would serve " + found.Certificate + ", which is not newer than the served certificate; remove that file if it is left over"}
	}
	return last
}

func (c *PairConfig) parse(s *snapshot.Snapshot, files PairFiles) certfile.Parsed {
	certificate, key := s.File(files.Certificate), s.File(files.Key)
	if key.Fault.Absent() && c.Named.Key == "" {
		// The key may have moved into the certificate's file.
		if parsed := certfile.ParsePair(certificate, certificate, c.password(s)); parsed.Pair != nil {
			return parsed
		}
	}
	return certfile.ParsePair(certificate, key, c.password(s))
}

func (c *PairConfig) password(s *snapshot.Snapshot) *certfile.File {
	if c.Password == "" {
		return nil
	}
	return new(s.File(c.Password))
}

func contents(s *snapshot.Snapshot, names []string) []certfile.File {
	files := make([]certfile.File, len(names))
	for i, name := range names {
		files[i] = s.File(name)
	}
	return files
}
