package caddytest

import (
	"fmt"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestIdleAfterAnIntermediateExpiresUnderAStream(t *testing.T) {
	t.Parallel()
	pair, _ := mounted(t, pki.Name)
	cas := published(t, trust(Root).With("ca.crl", Root.List(1)))
	c := Start(t, site(pki.Name, pair, clientAuth(block("verifier mount", cas)), "reverse_proxy /ws "+echoBackend(t)))

	// On a busy machine an intermediate may expire before it is used, and then the next is tried.
	var (
		client *pki.Cert
		stream duplex
		unused wire
	)
	Eventually(t, "a client connects before its intermediate expires", func() bool {
		client = Root.Intermediate("brief", pki.Valid(-time.Hour, 3*time.Second)).Leaf()
		var err error
		if unused, err = dialWire(t, c, client, "2"); err != nil || unused.Try() != nil {
			return false
		}
		stream, err = dialStream(t.Context(), NewClient(c.Addr, TLS(pki.Name, client), false), true)
		return err == nil
	})
	defer stream.Close()

	Eventually(t, "Caddy notices the date, and closes the connection that has no stream", unused.isClosed)
	c.wantTurnedAway(t, client)
	c.Recheck()
	c.awaitIdle()
	if err := stream.ping(); err != nil {
		t.Errorf("the stream has ended: %v", err)
	}
}

// A mount remembers only 256 of the intermediates that peers present.
func TestIdleWithManyIntermediatesOnOpenConnections(t *testing.T) {
	t.Parallel()
	c := verifying(t, published(t, trust(Root).With("ca.crl", Root.List(1))))
	var wires []wire
	for i := range 270 {
		w, err := dialWire(t, c, Root.Intermediate(fmt.Sprint("issuer ", i)).Leaf(), "1.1")
		must(t, err)
		must(t, w.Try())
		wires = append(wires, w)
	}
	c.Recheck()
	c.awaitIdle()
	for i, w := range wires {
		if err := w.Try(); err != nil {
			t.Fatalf("connection %d has ended: %v", i, err)
		}
	}
}
