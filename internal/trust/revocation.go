package trust

import (
	"crypto/x509"
	"errors"
	"fmt"
	"slices"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/fault"
)

// maxEditions bounds the lists kept for an issuer that no peer has presented
// yet. Until one does, nothing tells its newest list from a damaged one.
const maxEditions = 8

// MergeCRLs returns the lists in force once a file offers new ones. A list
// leaves only for a later edition that is proven to be its issuer's, so no
// accident to the file un-revokes anyone. The fault says how the file falls
// short of what is in force.
func MergeCRLs(file string, held, offered []*CRL, cas []*x509.Certificate) ([]*CRL, *fault.Fault) {
	signers := slices.Clone(cas)
	for _, list := range held {
		if signer := list.signer.Load(); signer != nil {
			signers = append(signers, signer)
		}
	}
	forged := func(list *CRL) bool {
		return !slices.ContainsFunc(signers, list.signedBy) &&
			slices.ContainsFunc(signers, func(ca *x509.Certificate) bool { return certfile.MayHaveIssued(ca, list.rawIssuer, list.keyID) })
	}

	var f *fault.Fault
	lists := slices.DeleteFunc(slices.Clone(held), forged)
	for _, list := range offered {
		if forged(list) {
			f = certfile.Malformed(file, fmt.Errorf("the list of %q is damaged: its issuer's signature does not fit", list.Issuer))
		} else if !slices.ContainsFunc(lists, list.same) {
			if i := slices.IndexFunc(held, list.sameSeries); i >= 0 {
				list.anchor.CompareAndSwap(nil, held[i].anchor.Load())
			}
			lists = append(lists, list)
		}
	}
	all := slices.Clone(lists)
	lists = slices.DeleteFunc(lists, func(list *CRL) bool { return list.outdated(all) })
	if f == nil {
		f = shortfall(file, lists, offered, cas)
	}
	return lists, f
}

func (l *CRL) same(other *CRL) bool { return l.id == other.id }

func (l *CRL) outdated(lists []*CRL) bool {
	later, signer := 0, l.signer.Load()
	for _, other := range lists {
		if !other.follows(l) {
			continue
		}
		if proven := other.signer.Load(); proven != nil && l.signedBy(proven) {
			return true
		}
		later++
	}
	return signer == nil && later >= maxEditions
}

// Newest leaves out the lists that are kept only until a later one is proven.
func Newest(lists []*CRL) []*CRL {
	return slices.DeleteFunc(slices.Clone(lists), func(list *CRL) bool {
		return slices.ContainsFunc(lists, func(other *CRL) bool { return other.follows(list) })
	})
}

func shortfall(file string, lists, offered []*CRL, cas []*x509.Certificate) *fault.Fault {
	const remedy = "publish the issuer's current list; the last good one stays in force"
	for _, list := range Newest(lists) {
		switch {
		case slices.ContainsFunc(offered, list.same), list.Retired(cas):
		case slices.ContainsFunc(offered, list.follows):
			return fault.New(fault.OlderCRL, file, "the list of %q is older than the one in force", list.Issuer).Fix(remedy)
		case !slices.ContainsFunc(offered, list.sameSeries):
			return fault.New(fault.Missing, file, "the list of %q has vanished", list.Issuer).Fix(remedy)
		}
	}
	return nil
}

// Retired reports whether the list's issuer has left the bundle, after which
// nobody need publish the list.
func (l *CRL) Retired(cas []*x509.Certificate) bool {
	signer := l.signer.Load()
	return signer != nil && !slices.ContainsFunc(cas, func(ca *x509.Certificate) bool {
		return l.signedBy(ca) || ca.Equal(l.anchor.Load()) || certfile.MayHaveIssued(ca, signer.RawIssuer, signer.AuthorityKeyId)
	})
}

// CheckRevocation accepts verified chains if one of them has no revoked certificate.
func (t *Trust) CheckRevocation(chains [][]*x509.Certificate) error {
	err := errors.New("no verified chain")
	for _, chain := range chains {
		if err = t.checkChain(chain); err == nil {
			break
		}
	}
	return err
}

func (t *Trust) checkChain(chain []*x509.Certificate) error {
	if len(t.CRLs) == 0 {
		return nil
	}
	// A chain ends at the first CA of the bundle, which a CA above it in the
	// bundle may have revoked.
	chain = slices.Clone(chain)
	for top := chain[len(chain)-1]; !certfile.SelfIssued(top) && len(chain) < 2*certfile.MaxChain; {
		i, _ := certfile.FindIssuer(top, t.CAs)
		if i < 0 || slices.ContainsFunc(chain, t.CAs[i].Equal) {
			break
		}
		top = t.CAs[i]
		chain = append(chain, top)
	}
	for i, cert := range chain[:len(chain)-1] {
		if t.revokes(chain[i+1], cert, chain[len(chain)-1]) {
			return fmt.Errorf("the certificate of %q with serial %x is revoked", cert.Subject, cert.SerialNumber)
		}
	}
	return nil
}

func (t *Trust) revokes(issuer, cert, anchor *x509.Certificate) bool {
	var lists []*CRL
	for _, list := range t.CRLs {
		if list.signedBy(issuer) {
			list.anchor.Store(anchor)
			lists = append(lists, list)
		}
	}
	return slices.ContainsFunc(Newest(lists), func(list *CRL) bool {
		_, listed := list.revoked[serialKey(cert.SerialNumber)]
		return listed
	})
}
