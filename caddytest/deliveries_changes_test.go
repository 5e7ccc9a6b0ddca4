package caddytest

import (
	"crypto/ecdsa"
	"fmt"
	"slices"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// deliverChange delivers what an operator might on purpose: the mount's last good
// pair again, whole and with at most one thing changed.
func (s *scenario) deliverChange(to *slot) {
	old := to.lastGood.leaf
	issuer, names, key := old.Parent, old.DNSNames, old.Key
	var change string
	switch s.IntN(7) {
	case 0:
		change = "a renewal"
	case 1:
		change, names = "a renewal for the right names", s.inDomain(to.names)
	case 2:
		change, names = "a name dropped", slices.Clone(names)
		if i := s.IntN(len(names)); len(names) > 1 {
			names = slices.Delete(names, i, i+1)
		} else {
			change, names = "the name replaced", s.inDomain([]string{s.oneOf(strayNames)})
		}
	case 3:
		change, issuer = "a new private CA", pki.NewCA(fmt.Sprint("new root ", len(s.deliveries))).Intermediate(s.nextCAName())
	case 4:
		change, issuer = "a new public CA", Root.Intermediate(s.nextCAName())
	case 5:
		change, key = "another key type", sharedRSAKey()
		if _, wasECDSA := old.Key.(*ecdsa.PrivateKey); !wasECDSA {
			key = nil // a new one on P-256
		}
	default:
		change, issuer = "a self-signed stopgap", nil
	}
	d := s.newDelivery(to, issuer, pki.Names(names...), pki.Key(key))
	for ca := issuer; ca != nil && ca.Parent != nil; ca = ca.Parent {
		d.cas = append(d.cas, ca)
	}
	s.publish(d, chained(d.certificates()...), change)
}

func (s *scenario) inDomain(names []string) (full []string) {
	for _, name := range names {
		full = append(full, name+s.domain)
	}
	return full
}
