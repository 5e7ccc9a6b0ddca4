package layout

import (
	"path/filepath"
	"slices"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A search is the files that were read to find a pair by content.
type search struct {
	names []string
	// lookalikes are files that look like backups only because of the host in their name.
	lookalikes []string
	// must names the files that the pair has to include, because the config names them or because
	// they are one half of a known layout. awaited is the missing half of that layout.
	must    PairFiles
	awaited string
	fault   *fault.Fault // from listing the directory
}

// search reads the candidates. If the files with a certificate's extension hold a key and a leaf,
// it reads no other files, since changes to those would delay a rotation.
func (c *PairConfig) search(s *snapshot.Snapshot) *search {
	found, hasKey, hasLeaf := c.searchAmong(s, certfile.HasCertificateName), false, false
	for _, file := range contents(s, found.names) {
		survey := file.Survey()
		hasKey = hasKey || survey.HasKey
		hasLeaf = hasLeaf || !survey.NoLeaf && !survey.Foreign
		if hasKey && hasLeaf {
			return found
		}
	}
	return c.searchAmong(s, func(string) bool { return true })
}

func (c *PairConfig) searchAmong(s *snapshot.Snapshot, wanted func(name string) bool) *search {
	found := &search{must: c.Named}
	if found.must == (PairFiles{}) {
		found.must, found.awaited = halfLayout(s)
	}
	var suspects []string
	found.names, found.fault = candidates(s, c.Names, func(name string) bool {
		if !backupName.MatchString(name) {
			return name != c.Password && wanted(name)
		}
		if certfile.HasCertificateName(name) && len(suspects) < maxCandidates/4 {
			suspects = append(suspects, name)
		}
		return false
	})
	found.lookalikes = namedAfterTheirHost(s, readExisting(s, suspects))
	for _, name := range []string{found.must.Certificate, found.must.Key} {
		if name != "" && name != c.Password && !slices.Contains(found.names, name) {
			s.Read(name, certfile.MaxPairFile)
			found.names = append(found.names, name)
		}
	}
	return found
}

// halfLayout finds one file of a known layout, and returns the name of the missing file too. The
// file that it finds is taken to be part of the real pair, whatever else is in the directory.
// key.pem and privkey.pem do not count, since those names are too common.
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

func (found *search) detect(s *snapshot.Snapshot, c *PairConfig) certfile.Parsed {
	among := func(names []string) certfile.Parsed {
		return certfile.Search{
			Files: contents(s, names), Password: c.password(s), Certificate: found.must.Certificate, Key: found.must.Key, Names: c.Names,
		}.Detect()
	}
	parsed := among(found.names)
	if len(found.lookalikes) > 0 && (parsed.Pair == nil || !certfile.CoversAll(parsed.Leaf, c.Names)) {
		// Use the lookalikes if there is no other leaf at all. If there is a pair, even a broken
		// one, use them only if they cover Names.
		if other := among(found.lookalikes); parsed.Fault.Absent() && (parsed.Leaf == nil || parsed.Leaf.IsCA) {
			parsed = other
		} else if other.Pair != nil && len(c.Names) > 0 && certfile.CoversAll(other.Leaf, c.Names) {
			parsed = other
			parsed.Picked = true
		}
	}
	switch {
	case parsed.Pair != nil:
	case found.fault != nil:
		parsed.Fault = found.fault
	case found.awaited != "" && (parsed.Fault.Reason == fault.Missing || parsed.Fault.Reason == fault.KeyMismatch):
		parsed.Fault = s.File(found.awaited).Fault
	}
	return parsed
}

// HasSeveralPairs reports whether a directory without a known layout holds several keys,
// certificates for different names, or too many files to tell. A half-written or broken pair
// counts as a pair.
func HasSeveralPairs(dir string) (several bool) {
	snapshot.Take(nil, dir, func(s *snapshot.Snapshot) {
		config := new(PairConfig)
		if several = false; s.IsFile() || config.knownLayout(s) != (PairFiles{}) {
			return
		}
		found, keys, hosts := config.search(s), 0, make(map[string]bool)
		for _, file := range contents(s, slices.Concat(found.names, found.lookalikes)) {
			survey := file.Survey()
			if survey.HasKey || filepath.Ext(file.Name) == ".key" {
				keys++
			}
			if len(survey.DNSNames) > 0 {
				hosts[survey.DNSNames[0]] = true
			}
		}
		several = keys > 1 || len(hosts) > 1 || found.fault != nil && found.fault.Reason == fault.Ambiguous
	})
	return several
}
