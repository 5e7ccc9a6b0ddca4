package caddytest

import (
	"os"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// With a settle of an hour, only what need not settle is served at all.
func TestWholePairThatIsRenamedIntoPlaceDoesNotSettle(t *testing.T) {
	t.Parallel()
	whole := func(cert *pki.Cert) []byte { return pki.Join(cert.ChainPEM(), cert.KeyPEM()) }
	dir, c := t.TempDir(), New(t)
	rename := func(name string, content []byte) {
		must(t, os.WriteFile(dir+"/"+name+"~", content, 0o600))
		must(t, os.Rename(dir+"/"+name+"~", dir+"/"+name))
	}
	c.Start(site("", mount(dir+"/*.pem", "settle 1h")))
	first := make(map[string]*pki.Cert)
	for _, host := range []string{"renamed.test", "in-place.test", "expired.test", "two-files.test"} {
		first[host] = Issuer.Leaf(pki.Names(host))
		rename(host+".pem", whole(first[host]))
		c.AwaitServed(first[host])
	}

	must(t, os.WriteFile(dir+"/in-place.test.pem", whole(Issuer.Leaf(pki.Names("in-place.test"))), 0o600))
	rename("expired.test.pem", whole(Issuer.Leaf(pki.Names("expired.test"), pki.Expired)))
	split := Issuer.Leaf(pki.Names("two-files.test"))
	rename("two-files.test.key", split.KeyPEM())
	rename("two-files.test.pem", split.ChainPEM())
	for range 2 { // the others have been read by the time that the second is served
		next := Issuer.Leaf(pki.Names("renamed.test"))
		rename("renamed.test.pem", whole(next))
		c.AwaitServed(next)
	}
	c.WantServed(first["in-place.test"], first["expired.test"], first["two-files.test"])
	if s := c.Statuses(dir + "/expired.test.pem")[0]; s.State != "current" {
		t.Errorf("a pair that does not work was judged before it had settled: %s", s.Error)
	}
}
