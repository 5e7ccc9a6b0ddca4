package caddytest

import (
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file spells out the crls value that commit 08900ee stores. Users have it in
// their storage, so a change to releasedCRLs hides a change that breaks them.

// releasedCRLs has one CRL. Its line gives the file, how the signer was known, and whether
// the CRL was read under earlier options. The signer, which may be nil, follows the CRL.
func releasedCRLs(id, line string, list []byte, signer *pki.Cert) pki.Files {
	body := line + "\n" + string(list)
	if signer != nil {
		body += string(pki.Bundle(signer))
	}
	return releasedPublicValue(releasedKey("crls", id), body)
}

func TestReleasedCRLsComeIntoForce(t *testing.T) {
	t.Parallel()
	formerRoot := pki.NewCA("former root")
	for name, row := range map[string]struct {
		// id is what follows the path in the key's JSON array.
		options, id, line string
		issuer, signer    *pki.Cert
	}{
		"a bundled signer":           {"", `"",""`, `list "ca.crl" "bundled" false`, Root, Root},
		"a presented signer":         {"", `"",""`, `list "ca.crl" "presented" false`, Issuer, Issuer},
		"no known signer":            {"", `"",""`, `list "ca.crl" "" false`, Issuer, nil},
		"a signer that has departed": {"", `"",""`, `list "ca.crl" "departed" false`, certify(Root, formerRoot), formerRoot},
		"read under earlier options": {"", `"",""`, `list "old.crl" "bundled" true`, Root, Root},
		"with named files":           {"bundle ca.crt\ncrl *.crl", `"ca.crt","*.crl"`, `list "a.crl" "bundled" false`, Root, Root},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			revoked := row.issuer.Leaf()
			pair, _ := mounted(t, pki.Name)
			dir := published(t, trust(Root).With("ca.crl", row.issuer.List(4)))
			c := upgradedCaddy(t, releasedCRLs(`["`+dir+`",`+row.id+`]`, row.line, row.issuer.List(5, pki.Revoking(revoked)), row.signer))
			c.Start(site(pki.Name, pair, onlyVerifier(dir, row.options)))
			c.wantTurnedAway(t, revoked)
			c.wantAdmitted(t, row.issuer.Leaf())
			if warnings := c.Logged("ignoring"); len(warnings) > 0 {
				t.Errorf("the value was ignored: %q", warnings)
			}
		})
	}
}
