package certfile

import (
	"crypto/sha256"
	"runtime"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestPairsShareTheirIssuersWhileInUse(t *testing.T) {
	ca := root.Intermediate("shared")
	one, two := ca.Leaf(), ca.Leaf()
	a, b := parse(one.ChainPEM(), one.KeyPEM()).Pair, parse(two.ChainPEM(), two.KeyPEM()).Pair
	if a.Issuers()[0] != b.Issuers()[0] {
		t.Error("each pair has parsed the intermediate")
	}
	if &a.TLS.Certificate[1][0] != &b.TLS.Certificate[1][0] {
		t.Error("each pair has a copy of the intermediate's DER")
	}
	for deadline := time.Now().Add(time.Minute); findShared(sha256.Sum256(ca.Raw)) != nil; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatal("the intermediate is still listed, with no pair that uses it")
		}
	}
}

func TestRememberedSignatureFitsNoOtherKey(t *testing.T) {
	good := parse(leaf.ChainPEM(), leaf.KeyPEM())
	namesake := root.Intermediate("upper", func(c *pki.Cert) { c.SubjectKeyId = upper.SubjectKeyId })
	if p := parse(pki.Bundle(leaf, issuer, namesake), leaf.KeyPEM()); p.Pair != nil {
		t.Error("a CA with the issuer's name and another key was taken for the issuer")
	}
	runtime.KeepAlive(good)
}
