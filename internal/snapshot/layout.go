package snapshot

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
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

// Read reads the files that the plan calls for. The function it returns parses
// them once the snapshot has settled, and gives the plan for next time.
func (p PairPlan) Read(s *Snapshot) func() (certfile.Parsed, PairPlan) {
	if p.Password != "" {
		s.Read(p.Password, certfile.MaxPairFile)
	}
	if p.Chosen == (PairFiles{}) || !s.Exists(p.Chosen.Certificate) && !s.Exists(p.Chosen.Key) {
		p.Chosen, p.Improvable = p.knownLayout(s), false
	}
	if p.Chosen == (PairFiles{}) {
		search := p.search(s, p.Named)
		return func() (certfile.Parsed, PairPlan) { return p.adopt(search()) }
	}

	s.Read(p.Chosen.Certificate, certfile.MaxPairFile)
	s.Read(p.Chosen.Key, certfile.MaxPairFile)
	if !p.Improvable {
		return func() (certfile.Parsed, PairPlan) { return p.parseChosen(s), p }
	}
	search := p.search(s, p.Named)
	return func() (certfile.Parsed, PairPlan) {
		parsed := p.parseChosen(s)
		if parsed.Pair != nil && !parsed.Pair.Bare() {
			return p.adopt(parsed)
		}
		if found := search(); improves(found, parsed) {
			return p.adopt(found)
		}
		return parsed, p
	}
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

func (p PairPlan) password(s *Snapshot) *certfile.File {
	if p.Password == "" {
		return nil
	}
	return new(s.File(p.Password))
}

func (p PairPlan) parseChosen(s *Snapshot) certfile.Parsed {
	certificate, key := s.File(p.Chosen.Certificate), s.File(p.Chosen.Key)
	if key.Fault.Absent() && p.Named.Key == "" {
		// The key may have moved into the certificate's file.
		if parsed := certfile.ParsePair(certificate, certificate, p.password(s)); parsed.Pair != nil {
			return parsed
		}
	}
	return certfile.ParsePair(certificate, key, p.password(s))
}

func (p PairPlan) knownLayout(s *Snapshot) PairFiles {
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

// search reads the candidates, and returns the function that picks among them.
func (p PairPlan) search(s *Snapshot, must PairFiles) func() certfile.Parsed {
	var awaited string
	if must == (PairFiles{}) {
		must, awaited = halfLayout(s)
	}
	names, f := candidates(s)
	for _, name := range []string{must.Certificate, must.Key} {
		if name != "" && !slices.Contains(names, name) {
			s.Read(name, certfile.MaxPairFile)
			names = append(names, name)
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == p.Password })

	return func() certfile.Parsed {
		search := certfile.Search{Password: p.password(s), Certificate: must.Certificate, Key: must.Key}
		for _, name := range names {
			search.Files = append(search.Files, s.File(name))
		}
		parsed := search.Detect()
		switch {
		case parsed.Pair != nil:
		case f != nil:
			parsed.Fault = f
		case awaited != "" && (parsed.Fault.Reason == fault.Missing || parsed.Fault.Reason == fault.KeyMismatch):
			parsed.Fault = s.File(awaited).Fault
		}
		return parsed
	}
}

// halfLayout finds one file of a known layout, and names the other. Such a
// file is the real one, whatever else is there; but key.pem and privkey.pem
// are names that anyone might use.
func halfLayout(s *Snapshot) (present PairFiles, awaited string) {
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
func candidates(s *Snapshot) ([]string, *fault.Fault) {
	crowded := fault.New(fault.Ambiguous, "", "holds too many files to search").
		Fix("name the pair with the certificate and key options")
	names, complete, err := s.list(maxEntries)
	if err != nil {
		return nil, readFault("", err)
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
		at, _, err := s.find(name)
		small := err == nil && at.stamp.kind.IsRegular() && at.stamp.size <= certfile.MaxPairFile
		if small {
			total += at.stamp.size
		} else if at.stamp.kind.IsDir() || !certfile.HasCertificateName(name) {
			continue
		}
		if total > maxSearched {
			if !certfile.HasCertificateName(name) {
				continue
			}
			if at.stamp.size > maxSearched/maxCandidates {
				return nil, crowded
			}
		}
		s.Read(name, certfile.MaxPairFile)
		read = append(read, name)
	}
	return read, nil
}
