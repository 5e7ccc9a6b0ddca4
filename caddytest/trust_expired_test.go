package caddytest

import (
	"errors"
	"net/http"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests peers whose certificate expires while they hold a stream.

func TestRenewedCACutsNoStreamOfAnExpiredPeer(t *testing.T) {
	t.Parallel()
	for role, newSide := range bothSides {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			ca, witness := pki.NewCA("peers"), backendCert(Root)
			s := newSide(t, trust(Root, ca))
			s.uses = streamUses
			s.Start(s.config())
			ofWitness := s.openAll(t, 1, witness)
			var late lines
			expired := shortLived(t, ca, func(cert *pki.Cert) (err error) {
				late, err = s.tryOpenAll(0, cert)
				return err
			})

			// The renewed certificate starts after the peer's has ended, so the two were never valid together.
			Eventually(t, "another second begins", func() bool { return time.Since(expired.NotAfter) > time.Second })
			renewed := pki.NewCA("peers", pki.Key(ca.Key), pki.Valid(0, 24*time.Hour))
			s.cas.put(trust(Root, renewed).With("ca.crl", Root.CRL(1, witness)))
			ofWitness.wantEnded(t, "the witness")
			late.wantAlive(t, "only expired")

			s.cas.put(trust(Root, pki.NewCA("peers")).With("ca.crl", Root.CRL(1, witness)))
			late.wantEnded(t, "its CA has another key")
		})
	}
}

func TestExpiredHTTP3ClientKeepsItsStreamAndGetsNoNewRequest(t *testing.T) {
	t.Parallel()
	s := clientSide(t, trust(Root), onlyVerifier)
	s.Start(s.config())
	var (
		busy   wire
		stream line
	)
	shortLived(t, Root, func(cert *pki.Cert) (err error) {
		if busy, err = dialWire(t, s.Caddy, cert, "3"); err != nil {
			return err
		}
		stream, err = use{"3", "stream"}.begin(t, busy)
		return err
	})
	var err error
	Eventually(t, "a new request is refused", func() bool {
		err = busy.Try()
		return err != nil
	})
	if !errors.Is(err, StatusError(http.StatusMisdirectedRequest)) {
		t.Errorf("a new request got %v, want status 421", err)
	}
	if err := stream.ping(); err != nil {
		t.Errorf("the stream has ended: %v", err)
	}
	if err := http3Client(t, s.Caddy, Root.Leaf()).Try(); err != nil {
		t.Errorf("a renewed client is refused: %v", err)
	}
}
