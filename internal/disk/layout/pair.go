// Package layout decides which files make a pair or a bundle.
package layout

import (
	"cmp"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// PairFiles names a certificate file and a key file. Either may be unknown.
type PairFiles struct{ Certificate, Key string }

var layouts = []PairFiles{
	{"tls.crt", "tls.key"},
	{"fullchain.pem", "privkey.pem"},
	{"cert-chain.pem", "key.pem"},
	{"svid.pem", "svid_key.pem"},
}

// A PairConfig is what the configuration says of a mount's files.
type PairConfig struct {
	Named           PairFiles
	Chain, Password string
	// Names picks one of several pairs.
	Names []string
	// OnlyDirectories makes a path that leads to a file no mount.
	OnlyDirectories bool
}

// A PairPlan says which files of a mount make its pair.
type PairPlan struct {
	*PairConfig
	// chosen was detected earlier, and stays while either file exists.
	chosen PairFiles
	// searched is set if it was found by content, and picked if by its names.
	searched, picked bool
	// improvable is set if it was found by content and is a leaf without its
	// issuers, or one file for everything. A better pair of files may come.
	improvable bool
	// completed is set while the leaf's issuer is known to come in a side file.
	completed bool
}

// Picked returns the certificate file, if the names picked it among several.
func (p PairPlan) Picked() string {
	if p.picked {
		return p.chosen.Certificate
	}
	return ""
}

// A PairSelection is the files that were read for a pair.
type PairSelection struct {
	// Present is set if the mount's path leads to something that can be a mount.
	Present bool

	plan PairPlan
	// files is zero until a search has found them.
	files     PairFiles
	sideFiles []string
	search    *search // nil unless content decides
	noLeaf    bool
}

// Read reads the files that the plan calls for.
func (p PairPlan) Read(s *snapshot.Snapshot) PairSelection {
	if p.isFileMount(s) {
		return p.readFile(s)
	}
	p.readOptional(s)
	if p.chosen == (PairFiles{}) || !s.Exists(p.chosen.Certificate) && !s.Exists(p.chosen.Key) {
		p = PairPlan{PairConfig: p.PairConfig, chosen: p.knownLayout(s), completed: p.completed}
	}
	sel := PairSelection{Present: !s.IsAbsent() && !s.IsFile(), plan: p, files: p.chosen}
	unknown := p.chosen == PairFiles{}
	if !unknown {
		s.Read(p.chosen.Certificate, certfile.MaxPairFile)
		s.Read(p.chosen.Key, certfile.MaxPairFile)
	}
	switch {
	case unknown || p.searched:
		sel.search = p.search(s, unknown || p.improvable)
		sel.sideFiles = sel.search.names
	case p.Chain == "" && s.File(p.chosen.Certificate).MayLackIssuer():
		sel.sideFiles = readSideFiles(s, p.chosen.Certificate)
	case p.Chain == "" && !(p.OnlyDirectories && s.Atomic()):
		// A fleet of Secrets is spared this look for an upper intermediate.
		sel.sideFiles = readExisting(s, []string{upperChain})
	}
	return sel
}

// readOptional reads the password and the chain, if they are named.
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

// Parse is called once the snapshot has settled. It also returns the plan for
// the next read.
func (sel PairSelection) Parse(s *snapshot.Snapshot) (parsed certfile.Parsed, next PairPlan) {
	switch p := sel.plan; {
	case sel.search == nil:
		parsed, next = p.parse(s, sel.files), p
	case sel.files == PairFiles{}:
		parsed = sel.search.detect(s, p.PairConfig)
		next = p.adopt(parsed)
	default:
		parsed = p.review(s, p.parse(s, sel.files), sel.search)
		next = p.adopt(parsed)
	}
	parsed.NoLeaf = sel.noLeaf
	return next.complete(s, parsed, sel.sideFiles)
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

func (p PairPlan) adopt(parsed certfile.Parsed) PairPlan {
	if parsed.Pair != nil {
		p.chosen, p.searched, p.picked = PairFiles{parsed.Certificate, parsed.Key}, true, p.picked || parsed.Picked
		p.improvable = parsed.Pair.Bare() || parsed.Certificate == parsed.Key
	}
	return p
}

func contents(s *snapshot.Snapshot, names []string) []certfile.File {
	files := make([]certfile.File, len(names))
	for i, name := range names {
		files[i] = s.File(name)
	}
	return files
}
