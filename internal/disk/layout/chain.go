package layout

import (
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// upperChain is the only side file that may extend a chain that already includes the leaf's
// issuer.
const upperChain = "chain.pem"

// complete adds intermediates to the chain, from the file that the chain option names. Without
// that option it uses the side files: other files in the directory that may hold intermediates.
func (p PairPlan) complete(s *snapshot.Snapshot, parsed certfile.Parsed, sideFiles []string) (certfile.Parsed, PairPlan) {
	switch {
	case p.Chain != "":
		parsed = parsed.CompleteFrom(s.File(p.Chain))
	case parsed.Pair != nil && parsed.Pair.LacksIssuer():
		parsed = parsed.Complete(contents(s, sideFiles), p.completed)
	case slices.Contains(sideFiles, upperChain):
		parsed = parsed.Complete([]certfile.File{s.File(upperChain)}, false)
	}
	if parsed.Pair != nil {
		p.completed = len(parsed.Chain) > 0 || parsed.Pair.AwaitsIssuer()
	}
	return parsed, p
}

// readSideFiles reads the files of a directory that may hold intermediates.
func (c *PairConfig) readSideFiles(s *snapshot.Snapshot, certificate string) []string {
	switch {
	case c.Chain != "":
		return nil
	case s.File(certificate).MayLackIssuer():
	case s.GenerationLacks(certificate, upperChain):
		return nil
	default:
		return readExisting(s, []string{upperChain})
	}
	names, f := candidates(s, nil, func(name string) bool {
		return certfile.HasCertificateName(name) && !strings.HasSuffix(name, ".key") && !backupName.MatchString(name)
	})
	if f != nil {
		return readExisting(s, chainNames(certificate))
	}
	return names
}

// chainNames returns the names under which CAs and ACME clients deliver a
// certificate's intermediates.
func chainNames(certificate string) []string {
	site := stem(certificate)
	names := []string{
		site + ".issuer.crt", site + ".ca-bundle", site + ".chain.pem", site + "-chain.pem", site + ".chain.crt", site + ".fullchain.crt", site + ".p7b",
		"chain.pem", "ca.crt", "ca.cer", "ca_bundle.crt", "intermediate.crt",
	}
	if prefix, ok := strings.CutSuffix(certificate, "cert.pem"); ok {
		names = append(names, prefix+"chain.pem", prefix+"fullchain.pem")
	}
	return names
}

func readExisting(s *snapshot.Snapshot, names []string) []string {
	names = slices.DeleteFunc(names, func(name string) bool { return !s.Exists(name) })
	for _, name := range names {
		s.Read(name, certfile.MaxPairFile)
	}
	return names
}
