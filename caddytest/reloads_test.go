package caddytest

import (
	"os"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A CA's cron job does this: it writes the CRL and then forces a reload, which
// ends the config that is about to store the CRL.
func TestReloadAfterEachCRL(t *testing.T) {
	t.Parallel()
	rounds := int64(200)
	if testing.Short() {
		rounds = 20
	}
	pair, cert := mounted(t, pki.Name)
	cas, good := t.TempDir(), Root.Leaf()
	trust(Root).Write(cas)
	config := site(pki.Name, pair, clientAuth(block("verifier mount", cas)))
	c := Start(t, config)

	var revoked *pki.Cert
	for round := range rounds {
		revoked = Root.Leaf()
		pki.Files{"ca.crl": Root.List(round+1, pki.Revoking(revoked))}.Write(cas)
		if err := c.TryLoad(config); err != nil {
			t.Fatalf("reload %d failed: %v", round+1, err)
		}
		c.wantAdmitted(t, good)
	}
	c.Recheck()
	c.WantServed(cert)
	c.wantTurnedAway(t, revoked)
}

// Other hosts make a new glob, which takes over the listings of the old glob
// while directories are vanishing from them.
func TestReloadsOfATwoLevelGlobThatLosesTenants(t *testing.T) {
	t.Parallel()
	const tenants, rounds, removedEachRound = 200, 20, 5
	base := t.TempDir()
	var certs []*pki.Cert
	for i := range tenants {
		certs = append(certs, leafOf(tenantName(i)))
		pki.Files{"site.pem": pki.Join(certs[i].ChainPEM(), certs[i].KeyPEM())}.Write(base + "/" + tenantName(i))
	}
	config := func(round int) string { return site(tenantName(round), mount(base+"/*/*.pem")) }
	c := Start(t, config(0))

	left := tenants
	for round := 1; round <= rounds; round++ {
		for range removedEachRound {
			left--
			must(t, os.RemoveAll(base+"/"+tenantName(left)))
		}
		if err := c.TryLoad(config(round)); err != nil {
			t.Fatalf("reload %d failed: %v", round, err)
		}
		c.WantServed(certs[round])
	}

	renewed := leafOf(tenantName(rounds))
	pki.Files{"site.pem": pki.Join(renewed.ChainPEM(), renewed.KeyPEM())}.Write(base + "/" + tenantName(rounds))
	c.AwaitServed(renewed)
}
