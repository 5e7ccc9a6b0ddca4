// Package layout decides which files of a directory make a pair or a bundle.
package layout

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/snapshot"
)

// Bounds on a search by content.
const (
	maxEntries    = 20_000
	maxCandidates = 64
	maxSearched   = 8 << 20
)

// PairFiles names a certificate file and a key file. Either may be unknown.
type PairFiles struct{ Certificate, Key string }

var layouts = []PairFiles{
	{"tls.crt", "tls.key"},
	{"fullchain.pem", "privkey.pem"},
	{"cert-chain.pem", "key.pem"},
	{"svid.pem", "svid_key.pem"},
}

// sideFile matches what editors, package managers, certbot and people leave
// beside the real files.
var sideFile = regexp.MustCompile(`(?i)~$|^#|\.(dpkg-\w+|rpm\w+|sw[op]|part|save|new|te?mp\w*)$` +
	`|^(old|previous|prev|backup|bak)[_-]|^(old|previous|backup)\.\w+$|^copy of ` +
	`|[._-](bak|backup|old|orig|prev|previous)([._-]?\d[\d._-]*)?(\.\w{1,4})?$|[ _-]copy( \(?\d+\)?)?(\.\w{1,4})?$` +
	`|\.(pem|crt|cer|key|p12|pfx)[._-]\d[\d._T:-]*$`)

// A PairPlan says which files of a mount make its pair.
type PairPlan struct {
	// Named is what the configuration says.
	Named    PairFiles
	Password string
	// Chosen was detected earlier, and stays while either file exists.
	Chosen PairFiles
	// Improvable is set when Chosen was found by content and is a leaf without
	// its issuers, or one file for everything. Other files may complete it.
	Improvable bool
}

// A PairSelection is the files that were read for a pair.
type PairSelection struct {
	plan   PairPlan
	search *search // nil if the chosen files are all that was read
}

// Read reads the files that the plan calls for.
func (p PairPlan) Read(s *snapshot.Snapshot) PairSelection {
	if p.Password != "" {
		s.Read(p.Password, certfile.MaxPairFile)
	}
	if p.Chosen == (PairFiles{}) || !s.Exists(p.Chosen.Certificate) && !s.Exists(p.Chosen.Key) {
		p.Chosen, p.Improvable = p.knownLayout(s), false
	}
	if p.Chosen != (PairFiles{}) {
		s.Read(p.Chosen.Certificate, certfile.MaxPairFile)
		s.Read(p.Chosen.Key, certfile.MaxPairFile)
		if !p.Improvable {
			return PairSelection{plan: p}
		}
	}
	return PairSelection{p, p.search(s)}
}

// Parse is called once the snapshot has settled. It also returns the plan for
// the next read.
func (sel PairSelection) Parse(s *snapshot.Snapshot) (certfile.Parsed, PairPlan) {
	p := sel.plan
	if p.Chosen == (PairFiles{}) {
		return p.adopt(sel.search.detect(s, p.password(s)))
	}
	parsed := p.parseChosen(s)
	if sel.search == nil {
		return parsed, p
	}
	if parsed.Pair != nil && !parsed.Pair.Bare() {
		return p.adopt(parsed)
	}
	if found := sel.search.detect(s, p.password(s)); improves(found, parsed) {
		return p.adopt(found)
	}
	return parsed, p
}

// improves reports whether a search found the rest of the chosen certificate:
// its issuers, or the key that has moved out of its file.
func improves(found, chosen certfile.Parsed) bool {
	if found.Pair == nil || !found.Leaf.Equal(chosen.Leaf) {
		return false
	}
	if chosen.Pair == nil {
		return found.Certificate == chosen.Certificate
	}
	return !found.Pair.Bare()
}

func (p PairPlan) adopt(parsed certfile.Parsed) (certfile.Parsed, PairPlan) {
	if parsed.Pair != nil {
		p.Chosen = PairFiles{parsed.Certificate, parsed.Key}
		p.Improvable = parsed.Pair.Bare() || parsed.Certificate == parsed.Key
	}
	return parsed, p
}

func (p PairPlan) password(s *snapshot.Snapshot) *certfile.File {
	if p.Password == "" {
		return nil
	}
	return new(s.File(p.Password))
}

func (p PairPlan) parseChosen(s *snapshot.Snapshot) certfile.Parsed {
	certificate, key := s.File(p.Chosen.Certificate), s.File(p.Chosen.Key)
	if key.Fault.Absent() && p.Named.Key == "" {
		// The key may have moved into the certificate's file.
		if parsed := certfile.ParsePair(certificate, certificate, p.password(s)); parsed.Pair != nil {
			return parsed
		}
	}
	return certfile.ParsePair(certificate, key, p.password(s))
}

func (p PairPlan) knownLayout(s *snapshot.Snapshot) PairFiles {
	if p.Named.Certificate != "" && p.Named.Key != "" {
		return p.Named
	}
	for _, l := range layouts {
		fits := l == PairFiles{cmp.Or(p.Named.Certificate, l.Certificate), cmp.Or(p.Named.Key, l.Key)}
		if fits && s.Exists(l.Certificate) && s.Exists(l.Key) {
			return l
		}
	}
	return PairFiles{}
}

// A search is the files that were read to find a pair by content.
type search struct {
	names []string
	// must is what the configuration or half a known layout demands, and awaited
	// the other half of that layout.
	must    PairFiles
	awaited string
	fault   *fault.Fault // of the listing
}

func (p PairPlan) search(s *snapshot.Snapshot) *search {
	found := &search{must: p.Named}
	if found.must == (PairFiles{}) {
		found.must, found.awaited = halfLayout(s)
	}
	found.names, found.fault = candidates(s)
	for _, name := range []string{found.must.Certificate, found.must.Key} {
		if name != "" && !slices.Contains(found.names, name) {
			s.Read(name, certfile.MaxPairFile)
			found.names = append(found.names, name)
		}
	}
	found.names = slices.DeleteFunc(found.names, func(name string) bool { return name == p.Password })
	return found
}

func (found *search) detect(s *snapshot.Snapshot, password *certfile.File) certfile.Parsed {
	search := certfile.Search{Password: password, Certificate: found.must.Certificate, Key: found.must.Key}
	for _, name := range found.names {
		search.Files = append(search.Files, s.File(name))
	}
	parsed := search.Detect()
	switch {
	case parsed.Pair != nil:
	case found.fault != nil:
		parsed.Fault = found.fault
	case found.awaited != "" && (parsed.Fault.Reason == fault.Missing || parsed.Fault.Reason == fault.KeyMismatch):
		parsed.Fault = s.File(found.awaited).Fault
	}
	return parsed
}

// halfLayout finds one file of a known layout, and names the other. Such a
// file is the real one, whatever else is there; but key.pem and privkey.pem
// are names that anyone might use.
func halfLayout(s *snapshot.Snapshot) (present PairFiles, awaited string) {
	for _, l := range layouts {
		if s.Exists(l.Certificate) {
			return PairFiles{Certificate: l.Certificate}, l.Key
		}
		if l.Key != "key.pem" && l.Key != "privkey.pem" && s.Exists(l.Key) {
			return PairFiles{Key: l.Key}, l.Certificate
		}
	}
	return PairFiles{}, ""
}

// candidates reads the files that could be half of a pair.
func candidates(s *snapshot.Snapshot) ([]string, *fault.Fault) {
	crowded := fault.New(fault.Ambiguous, "", "holds too many files to search").
		Fix("name the pair with the certificate and key options")
	names, complete, f := s.List(maxEntries)
	if f != nil {
		return nil, f
	}
	if len(names) > maxCandidates {
		names = slices.DeleteFunc(names, func(name string) bool { return !certfile.HasCertificateName(name) })
	}
	names = slices.DeleteFunc(names, sideFile.MatchString)
	if !complete || len(names) > maxCandidates {
		return nil, crowded
	}

	var (
		read  []string
		total int64
	)
	for _, name := range names {
		kind, size, err := s.Stat(name)
		small := err == nil && kind.IsRegular() && size <= certfile.MaxPairFile
		if small {
			total += size
		} else if kind.IsDir() || !certfile.HasCertificateName(name) {
			continue
		}
		if total > maxSearched {
			if !certfile.HasCertificateName(name) {
				continue
			}
			if size > maxSearched/maxCandidates {
				return nil, crowded
			}
		}
		s.Read(name, certfile.MaxPairFile)
		read = append(read, name)
	}
	return read, nil
}
