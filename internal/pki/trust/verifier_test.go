package trust

import (
	"crypto/x509"
	"slices"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestReasons(t *testing.T) {
	revoked, serverOnly := issuer.Leaf(), issuer.Leaf(pki.Usage(x509.ExtKeyUsageServerAuth))
	served := newRig().deliver(secret(cas(root), issuer.CRL(1, revoked))).Serve
	named := Rules{Peers: pki.Must(ParsePeers([]string{pki.Name}))}
	lenient := Rules{Peers: named.Peers, AllowServerUsage: true}
	for name, c := range map[string]struct {
		rules          Rules
		peer           *pki.Cert
		client, server Reason
	}{
		"good":                  {named, leaf, accepted, accepted},
		"another CA":            {named, pki.NewCA("root").Leaf(), Untrusted, Untrusted},
		"expired":               {named, issuer.Leaf(pki.Expired), Expired, Expired},
		"revoked":               {named, revoked, Revoked, Revoked},
		"another name":          {named, issuer.Leaf(pki.Names("other.test")), WrongName, WrongName},
		"for servers":           {named, serverOnly, WrongUsage, accepted},
		"for clients":           {named, issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)), accepted, WrongUsage},
		"for servers, allowed":  {lenient, serverOnly, accepted, accepted},
		"for code, not allowed": {lenient, issuer.Leaf(pki.Usage(x509.ExtKeyUsageCodeSigning)), WrongUsage, WrongUsage},
		"no list of the root":   {Rules{Peers: named.Peers, RequireCRL: true}, leaf, NoCRL, NoCRL},
	} {
		t.Run(name, func(t *testing.T) {
			v := NewVerifier(served, c.rules)
			if err := v.verifyDER(c.peer.Chain(), time.Now()); reason(err) != c.client {
				t.Errorf("as a client it got %v, want %q", err, c.client)
			}
			if remembered := len(v.accepted) > 0; remembered != (c.client == accepted) {
				t.Errorf("remembered is %t", remembered)
			}
			c.rules.Upstream, c.rules.AllowServerUsage = true, false
			if err := NewVerifier(served, c.rules).verifyDER(c.peer.Chain(), time.Now()); reason(err) != c.server {
				t.Errorf("as a server it got %v, want %q", err, c.server)
			}
		})
	}
}

func TestAcceptanceEndsWithItsDatesAndChain(t *testing.T) {
	client, now := upper.Leaf(), time.Now()
	served := newRig().deliver(secret(cas(root), root.List(1), upper.List(1))).Serve
	for name, c := range map[string]struct {
		rules Rules
		chain [][]byte
		at    time.Time
		want  Reason
	}{
		"without the intermediate": {Rules{}, client.Chain()[:1], now, Untrusted},
		"without a certificate":    {Rules{}, nil, now, Untrusted},
		"after its end":            {Rules{}, client.Chain(), client.NotAfter.Add(time.Millisecond), Expired},
		"with the clock set back":  {Rules{}, client.Chain(), client.NotBefore.Add(-time.Second), Expired},
		"once a list is overdue":   {Rules{RequireCRL: true}, client.Chain(), now.Add(25 * time.Hour), NoCRL},
	} {
		t.Run(name, func(t *testing.T) {
			v, chain := NewVerifier(served, c.rules), client.Chain()
			if err := v.verifyDER(chain, now); err != nil {
				t.Fatal(err)
			}
			certs := pki.Must(x509.ParseCertificates(slices.Concat(chain...)))
			if allocs := testing.AllocsPerRun(10, func() { _, _ = v.AcceptedUntil(certs, now) }); allocs > 0 {
				t.Errorf("a known chain was verified again, with %v allocations", allocs)
			}
			if err := v.verifyDER(c.chain, c.at); reason(err) != c.want {
				t.Errorf("got %v, want %q", err, c.want)
			}
		})
	}
}

func TestNoCAsTrustNoOne(t *testing.T) {
	r := newRig()
	r.options.OptionalBundle = true
	r.deliver(nil).wantPeer(t, leaf, Untrusted)
}
