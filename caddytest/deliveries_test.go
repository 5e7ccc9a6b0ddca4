package caddytest

import (
	"crypto/x509"
	"flag"
	"math/rand/v2"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var deliveryCount = flag.Int("deliveries", 150, "how many random certificates to deliver to one site")

// A delivery is a renewal that may have faults, each of which fails a client.
type delivery struct {
	leaf   *pki.Cert
	files  pki.Files
	faults []string
}

func randomDelivery(random *rand.Rand, issuers []*pki.Cert) (d delivery) {
	has := func(fault string) bool {
		if random.IntN(14) > 0 {
			return false
		}
		d.faults = append(d.faults, fault)
		return true
	}
	issuer := issuers[random.IntN(len(issuers))]
	names := [][]string{{"a.app.test", "b.app.test"}, {"*.app.test"}, {"b.app.test", "unused.test", "a.app.test"}}[random.IntN(3)]
	if has("lacks a host") {
		names = [][]string{{"a.app.test"}, {"b.app.test", "app.test"}, {"*.test"}}[random.IntN(3)]
	}
	options := []pki.Option{pki.Names(names...)}
	switch {
	case has("expired"):
		options = append(options, pki.Expired)
	case has("not yet valid"):
		options = append(options, pki.Valid(24*time.Hour, 48*time.Hour))
	case has("for clients only"):
		options = append(options, pki.Usage(x509.ExtKeyUsageClientAuth))
	}
	switch {
	case has("from a staging CA"):
		issuer = pki.NewCA(Root.Subject.CommonName).Intermediate(Issuer.Subject.CommonName)
	case has("from an expired intermediate"):
		issuer = Root.Intermediate("old issuer", pki.Expired)
	case has("self-signed"):
		issuer = nil
	}
	d.leaf = issuer.Leaf(options...)
	d.files = d.leaf.Secret()
	switch {
	case issuer == nil || issuer == Root:
	case has("no intermediate"):
		d.files = chained(d.leaf)
	case has("the wrong intermediate"):
		d.files = chained(d.leaf, Root.Intermediate(issuer.Subject.CommonName))
	}
	if has("the wrong key") {
		d.files = d.files.With("tls.key", Root.Leaf().KeyPEM())
	}
	return d
}

func TestGreenMeansThatClientsConnect(t *testing.T) {
	t.Parallel()
	random, hosts := rand.New(rand.NewPCG(*caseSeed, 0)), []string{"a.app.test", "b.app.test"}
	issuers := []*pki.Cert{Issuer, Issuer, Root, Root.Intermediate("second issuer"), Root.Intermediate("policy CA").Intermediate("third issuer")}
	v, good := issued(t, pki.Names(hosts...))
	config := site(hosts[0]+":{$PORT}, "+hosts[1], mount(v.dir))
	c := withSystemRoots(t, Root).Start(config)
	for i := range *deliveryCount {
		d := randomDelivery(random, issuers)
		if v.put(d.files); len(d.faults) == 0 {
			good = d.leaf
		}
		if random.IntN(10) == 0 {
			c.Load(config)
		}
		s := decided(c, v.dir)
		if green := s.State == "current" && s.Reason == ""; green != (len(d.faults) == 0) {
			t.Fatalf("delivery %d has the faults %q, and the status %+v", i, d.faults, s)
		}
		for _, host := range hosts {
			state, err := Handshake(c.Addr, TLS(host, nil))
			if err != nil {
				t.Fatalf("after delivery %d, with the faults %q, a client of %s fails: %v", i, d.faults, host, err)
			}
			if !state.PeerCertificates[0].Equal(good.Certificate) {
				t.Fatalf("after delivery %d, with the faults %q, %s does not have the last good certificate", i, d.faults, host)
			}
		}
	}
}
