package layout

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/snapshot"
)

// bundleNames are the only files that are trusted without being named.
var bundleNames = []string{"ca.crt", "ca-bundle.crt", "service-ca.crt", "root-cert.pem", "svid_bundle.pem"}

const defaultCRL = "ca.crl"

// A TrustPlan says which files of a mount hold its CAs and revocation lists.
type TrustPlan struct {
	// Bundle is named by the configuration, or chosen once and for good.
	Bundle string
	// CRL is named by the configuration, or empty for an optional ca.crl.
	CRL string
}

// A TrustSelection is the files that were read for a trust mount.
type TrustSelection struct {
	// Plan is the plan for the next read.
	Plan TrustPlan
	crl  string
}

// Read reads the files that the plan calls for.
func (p TrustPlan) Read(s *snapshot.Snapshot) TrustSelection {
	// Beside a bundle file, names are relative to its directory.
	if p.Bundle == "" && s.IsFile() {
		p.Bundle = s.Path()
	}
	dir := ""
	if p.Bundle == s.Path() {
		dir = filepath.Dir(s.Path())
	}
	for _, name := range bundleNames {
		if p.Bundle == "" && s.Exists(name) {
			p.Bundle = name
		}
	}
	if p.Bundle != "" {
		s.Read(p.Bundle, certfile.MaxBundleFile)
	}

	crlName := cmp.Or(p.CRL, defaultCRL)
	if !filepath.IsAbs(crlName) {
		crlName = filepath.Join(dir, crlName)
	}
	// Kubelet links a new file only after the swap. Not waiting for the link
	// keeps a new CA from being trusted ahead of its list.
	switch unlinked := filepath.Join(dir, "..data", defaultCRL); {
	case p.CRL != "" || s.Exists(crlName):
		s.Read(crlName, certfile.MaxCRLFile)
	case s.Exists(unlinked):
		crlName = unlinked
		s.Read(crlName, certfile.MaxCRLFile)
	}
	return TrustSelection{p, crlName}
}

// Files is called once the snapshot has settled.
func (sel TrustSelection) Files(s *snapshot.Snapshot) (bundle, crl certfile.File) {
	bundle = s.File(sel.Plan.Bundle)
	if sel.Plan.Bundle == "" {
		bundle.Fault = fault.New(fault.Missing, "", "holds none of %s", strings.Join(bundleNames, ", ")).
			Fix("supply one, or name the file with the bundle option")
	}
	return bundle, s.File(sel.crl)
}
