package caddytest

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests that a CRL signer which one peer presents changes nothing for other peers.

func TestSignerThatOnePeerPresentsCoversNoOtherPeer(t *testing.T) {
	t.Parallel()
	signer := Root.Intermediate(Issuer.Subject.CommonName, func(c *pki.Cert) { c.KeyUsage = x509.KeyUsageCRLSign })
	c := verifying(t, published(t, trust(Root).With("ca.crl", pki.Join(Root.List(1), signer.List(1)))), "require_crl")
	c.wantTurnedAway(t, Issuer.Leaf())

	withSigner, config := Issuer.Leaf().TLS(), TLS(pki.Name, nil)
	withSigner.Certificate = append(withSigner.Certificate, signer.Raw)
	config.Certificates = []tls.Certificate{withSigner}
	if err := Request(c.Addr, config); err != nil {
		t.Fatalf("the client that presents the signer is refused: %v", err)
	}
	c.Recheck()
	c.wantTurnedAway(t, Issuer.Leaf())
}

func TestSignerThatOnePeerPresentsLiftsNoRefusalOfAnother(t *testing.T) {
	t.Parallel()
	otherRoot := pki.NewCA("other root")
	sameName, client := otherRoot.Intermediate(Issuer.Subject.CommonName), Issuer.Leaf()
	c := verifying(t, published(t, trust(Root, otherRoot).With("ca.crl", sameName.List(1, pki.Revoking(client)))))
	c.wantTurnedAway(t, client)
	c.wantAdmitted(t, sameName.Leaf())
	c.Recheck()
	c.wantTurnedAway(t, client)
}

func TestHandshakeLeavesOnlyANote(t *testing.T) {
	t.Parallel()
	for name, takeNotesIn := range map[string]func(c *Caddy){
		"a status call": func(c *Caddy) { c.Statuses("") },
		"a reload":      func(c *Caddy) { c.Recheck() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			list, c := Issuer.List(1), New(t)
			restartable(t, c, trust(Root).With("ca.crl", pki.Join(Root.List(1), list)), "require_crl", eventsOnly)
			awaitValue(c, "crls", list)

			c.wantAdmitted(t, Issuer.Leaf())
			for i := range 5 {
				c.wantTurnedAway(t, Root.Intermediate(fmt.Sprint("with no CRL ", i)).Leaf())
			}
			if lines := c.Logged("rejected"); len(lines) > 0 {
				t.Errorf("a handshake made the mount decide: %s", lines[0])
			}

			takeNotesIn(c)
			c.AwaitLog("rejected", "with no CRL")
			awaitValue(c, "crls", pki.Bundle(Issuer))
		})
	}
}

func TestPollTakesInTheNotesOfHandshakes(t *testing.T) {
	t.Parallel()
	c := verifying(t, published(t, trust(Root).With("ca.crl", Issuer.List(1))), "poll_interval 100ms")
	c.wantAdmitted(t, Issuer.Leaf())
	awaitValue(c, "crls", pki.Bundle(Issuer))
}

func TestHandshakesGoOnWhileStorageHangs(t *testing.T) {
	t.Parallel()
	revoked, c := Issuer.Leaf(), New(t)
	storage, list := scriptStorage(t, c), Issuer.List(1, pki.Revoking(revoked))
	cas, _ := restartable(t, c, trust(Root).With("ca.crl", list))
	awaitValue(c, "crls", list)
	storage.set("load/", hangs)
	cas.put(trust(Root).With("ca.crl", Issuer.List(2, pki.Revoking(revoked))))
	storage.await("load/certmount/v1/crls/")

	c.wantTurnedAway(t, revoked)
	c.wantAdmitted(t, Issuer.Leaf(), Root.Intermediate("never seen").Leaf())
	if lines := c.Logged("deadline exceeded"); len(lines) > 0 {
		t.Errorf("the handshakes finished only after storage had timed out: %s", lines[0])
	}
}
