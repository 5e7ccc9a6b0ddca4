package caddytest

import (
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file spells out the keys and values that commit 08900ee stores. Users have
// them in their storage, so a change to the released* functions hides a change that breaks them.

// releasedKey takes the id's JSON array as text.
func releasedKey(purpose, id string) string {
	return fmt.Sprintf("certmount/v1/%s/%x.pem", purpose, sha256.Sum256([]byte(id)))
}

// releasedPublicValue starts with a line that ties the body to its key.
func releasedPublicValue(key, body string) pki.Files {
	return pki.Files{key: fmt.Appendf(nil, "certmount 1 %x\n%s", sha256.Sum256([]byte(key+body)), body)}
}

// releasedChain is a last good chain. verified says whether the system's CAs verified it.
func releasedChain(id string, leaf *pki.Cert, verified bool) pki.Files {
	body := string(leaf.ChainPEM())
	if verified {
		body = "verified by the system's CAs\n" + body
	}
	return releasedPublicValue(releasedKey("chain", id), body)
}

func releasedHolders(pattern, name, holder string) pki.Files {
	return releasedPublicValue(releasedKey("holders", `["`+pattern+`","","","",""]`), `{"`+name+`":"`+holder+`"}`)
}

// releasedPair is for persist and bootstrap: the chain, and then the key as PKCS#8.
func releasedPair(purpose, id string, leaf *pki.Cert) pki.Files {
	return pki.Files{releasedKey(purpose, id): pki.Join(leaf.ChainPEM(), pki.PEM("PRIVATE KEY", leaf.KeyDER()))}
}

// upgradedCaddy has the values in its storage, and is yet to start.
func upgradedCaddy(t *testing.T, values ...pki.Files) *Caddy {
	c := publicCaddy(t)
	for _, value := range values {
		value.Write(c.Data + "/caddy")
	}
	return c
}

func TestReleasedChainTakesEffect(t *testing.T) {
	t.Parallel()
	both := pki.Names("a.test", "b.test")
	private := pki.NewCA("private root").Intermediate("private issuer")
	for name, test := range map[string]struct {
		// id is what follows the path in the key's JSON array.
		options, id string
		lastGood    *pki.Cert
		files       pki.Files
		row         statusRow
	}{
		"a public chain doubts a private one": {
			"", `"","","","","server","a.test","b.test"`, Issuer.Leaf(both), private.Leaf(both).Secret(), exposedRow("untrusted"),
		},
		"a private chain doubts a bare leaf": {
			"", `"","","","","server","a.test","b.test"`, private.Leaf(both), chained(private.Leaf(both)), exposedRow("lost_intermediate"),
		},
		"a private chain lets another private CA pass": {
			"", `"","","","","server","a.test","b.test"`, private.Leaf(both), selfSigned(both).Secret(), greenRow,
		},
		"an unusable mount fails alone": {
			"", `"","","","","server","a.test","b.test"`, Issuer.Leaf(both), junk, statusRow{"failed", "malformed", false},
		},
		"with named files and names": {
			"certificate c.pem\nkey k.pem\npassword_file pw\nchain i.pem\nnames b.test", `"c.pem","k.pem","pw","i.pem","server","b.test"`,
			Issuer.Leaf(both), pki.Files{}, statusRow{"failed", "missing", false},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := published(t, test.files)
			c := upgradedCaddy(t, releasedChain(`["`+dir+`",`+test.id+`]`, test.lastGood, test.lastGood.Parent == Issuer))
			c.Start(siteOf("b.test a.test", mount(dir, test.options)))
			c.AwaitState(dir, test.row.state, test.row.reason)
			wantRow(t, c, dir, test.row)
			if warnings := c.Logged("ignoring"); len(warnings) > 0 {
				t.Errorf("the value was ignored: %q", warnings)
			}
		})
	}
}

func TestReleasedChainOfAnIdentityTakesEffect(t *testing.T) {
	t.Parallel()
	dir, b := published(t, chained(Issuer.Leaf())), newBackend(t).serve(backendCert(Root))
	c := upgradedCaddy(t, releasedChain(`["`+dir+`","","","","","client"]`, Issuer.Leaf(), true))
	front(t, c, proxy(b.URL, block("identity", dir)))
	c.AwaitState(dir, "current", "lost_intermediate")
}

func TestReleasedHoldersTakeEffect(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		issuer *pki.Cert
		option string
	}{
		"unverified pairs": {pki.NewCA("private root"), ""},
		"exclusive_names":  {Issuer, "exclusive_names"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// The holder has neither the first path nor the newer certificate.
			base, holder := t.TempDir(), test.issuer.Leaf(issuedAgo(48*time.Hour))
			holder.Secret().Publish(base + "/z")
			test.issuer.Leaf().Secret().Publish(base + "/a")
			c := upgradedCaddy(t, releasedHolders(base+"/*", pki.Name, base+"/z"))
			wantAccepted(t, c.Start(site("", mount(base+"/*", test.option))), pki.Name, holder)
		})
	}
}

func TestReleasedPersistedPairTakesEffect(t *testing.T) {
	t.Parallel()
	for reason, files := range map[string]pki.Files{
		"malformed": junk,
		"untrusted": fromOwnCA("a.test", "b.test").Secret(),
		"lost_name": leafFor("a.test").Secret(),
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			dir, persisted := published(t, files), leafFor("a.test", "b.test")
			c := upgradedCaddy(t,
				releasedPair("persist", `["`+dir+`","","","","a.test","b.test"]`, persisted),
				releasedChain(`["`+dir+`","","","","","server","a.test","b.test"]`, persisted, true))
			wantAccepted(t, c.Start(siteOf("b.test a.test", mount(dir, "persist"))), "b.test", persisted)
			wantRow(t, c, dir, guardedRow(reason))
		})
	}
}

func TestReleasedBootstrapPairTakesEffect(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	standIn := selfSigned(pki.Valid(-5*time.Minute, 24*time.Hour-5*time.Minute), pki.Usage(x509.ExtKeyUsageServerAuth),
		func(c *pki.Cert) { c.Subject = pkix.Name{Organization: []string{"certmount bootstrap"}} })
	c := upgradedCaddy(t, releasedPair("bootstrap", `["`+dir+`","","","","app.test"]`, standIn))
	wantAccepted(t, c.Start(app(dir, "bootstrap")), pki.Name, standIn)
	wantRow(t, c, dir, statusRow{"bootstrap", "missing", false})
}
