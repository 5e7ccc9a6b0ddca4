package layout

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// NamesCertificate reports whether a path or a pattern ends in the extension of
// a certificate or a keystore.
func NamesCertificate(path string) bool {
	return slices.Contains([]string{".pem", ".crt", ".cer", ".cert", ".der", ".p7b", ".p12", ".pfx"}, strings.ToLower(filepath.Ext(path)))
}

func (c *PairConfig) isFileMount(s *snapshot.Snapshot) bool {
	return !c.OnlyDirectories && c.Named.Certificate == "" && (s.IsFile() || s.IsAbsent() && NamesCertificate(s.Path()))
}

// readFile reads a mount whose path is a file. It finds the key and the side files by name,
// without listing the directory, so that a change among thousands of files affects only one mount.
func (p PairPlan) readFile(s *snapshot.Snapshot) PairSelection {
	sel := PairSelection{Present: !s.IsAbsent(), plan: p}
	certificate, key := filepath.Base(s.Path()), p.Named.Key
	s.EnterParent()
	p.readOptional(s)
	s.Read(certificate, certfile.MaxPairFile)
	survey := s.File(certificate).Survey()
	switch {
	case key != "":
	case survey.HasKey:
		key = certificate
	default:
		names := keyNames(certificate)
		if survey.NoLeaf { // probably a side file, so do not watch many names for its key
			names = names[:1]
		}
		key = names[max(0, slices.IndexFunc(names, s.Exists))]
	}
	s.Read(key, certfile.MaxPairFile)
	if p.Chain == "" && survey.MayLackIssuer {
		sel.sideFiles = readExisting(s, chainNames(certificate))
	}
	sel.files, sel.noLeaf = PairFiles{certificate, key}, survey.NoLeaf
	return sel
}

// IsBystander reports whether path is a file that is clearly not meant as a mount, such as a lone
// key, a CA or a README.
func IsBystander(path string) bool {
	path, err := filepath.Abs(path)
	if err != nil {
		return false
	}
	var file certfile.File
	snapshot.Take(nil, filepath.Dir(path), func(s *snapshot.Snapshot) {
		s.Read(filepath.Base(path), certfile.MaxPairFile)
		file = s.File(filepath.Base(path))
	})
	survey := file.Survey()
	return survey.NoLeaf || survey.Foreign && !NamesCertificate(path)
}

func stem(name string) string { return strings.TrimSuffix(name, filepath.Ext(name)) }

// certificateWord matches the end of site-cert or site.fullchain.
var certificateWord = regexp.MustCompile(`[._-](cert|crt|fullchain|bundle)$`)

// keyNames returns the usual names for the key of a certificate file, the likeliest first.
func keyNames(certificate string) []string {
	site := stem(certificate)
	names := []string{site + ".key", certificate + ".key"}
	if short := certificateWord.ReplaceAllString(site, ""); short != site {
		names, site = append(names, short+".key"), short
	}
	names = append(names, site+"-key.pem", site+"_key.pem", site+".key.pem")
	for _, known := range []string{"fullchain.pem", "cert.pem", "cert-chain.pem"} {
		if prefix, ok := strings.CutSuffix(certificate, known); ok {
			names = append(names, prefix+"privkey.pem", prefix+"key.pem")
		}
	}
	return names
}
