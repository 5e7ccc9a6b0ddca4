package caddytest

import (
	"io"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// The handler counts the requests of a connection, so the end of the first must not
// stop it from following the second.
func TestCloseStreamsEndsTheSecondOfTwoRequests(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	cas, cert := newVolume(t, trust(Root)), Issuer.Leaf()
	// There is no verifier, which would end the connection by itself.
	c := Start(t, site(pki.Name, mount(v.dir), clientAuth("mode require"),
		block("tls_mount_verify", cas.dir, "close_streams"), "reverse_proxy h2c://"+echoBackend(t)))
	connection, err := dialWire(t, c, cert, "2")
	must(t, err)
	first, second := openRPC(t, connection.Client), openRPC(t, connection.Client)
	must(t, first.ping())
	must(t, second.ping())

	must(t, first.Close())
	_, err = io.Copy(io.Discard, first)
	must(t, err)
	must(t, second.ping())

	cas.put(trust(Root).With("ca.crl", Issuer.CRL(1, cert)))
	Eventually(t, "the connection of the second request is closed", connection.isClosed)
}

func TestVerifierThatAReloadAddsJudgesOpenStreams(t *testing.T) {
	t.Parallel()
	root, otherRoot := pki.NewCA("root"), pki.NewCA("other root")
	added := newVolume(t, trust(root))
	s := clientSide(t, trust(root, otherRoot), func(dir string, more ...string) string {
		return clientAuth(append([]string{block("verifier mount", dir)}, more...)...)
	})
	s.uses = streamUses
	s.Start(s.config())
	revokedLater := root.Leaf()
	distrusted, revoked, staying := s.openAll(t, 0, otherRoot.Leaf()), s.openAll(t, 0, revokedLater), s.openAll(t, 0, root.Leaf())

	s.Load(s.config(block("verifier mount", added.dir)))
	distrusted.wantEnded(t, "only the first verifier trusts it")
	revoked.wantAlive(t, "both verifiers trust it")

	added.put(trust(root).With("ca.crl", root.CRL(1, revokedLater)))
	revoked.wantEnded(t, "revoked in the added mount")
	staying.wantAlive(t, "another peer")
}
