package mount

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

func (r *rig) trust(edit func(*TrustOptions)) (*TrustSource, error) {
	o := TrustOptions{Path: r.Dir, Timing: timing}
	if edit != nil {
		edit(&o)
	}
	s := NewTrustSource(r.env, o, nil)
	r.Cleanup(s.Close)
	pki.Check(s.Read())
	if err := s.Single().Unusable(); err != nil {
		return nil, err
	}
	s.Start()
	return s, nil
}

func admits(m *TrustSource, client *pki.Cert) bool {
	_, err := trust.NewVerifier(m.Single().State().ForPeers, trust.Rules{}).Verify(pki.Must(x509.ParseCertificates(slices.Concat(client.Chain()...))), time.Now())
	return err == nil
}

func TestTrustAtStartUp(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		root := r.CA.Parent
		bundle := pki.Files{"ca.crt": pki.Bundle(root)}
		optional := func(o *TrustOptions) { o.Optional = true }
		for name, c := range map[string]struct {
			files pki.Files
			edit  func(*TrustOptions)
			want  string
		}{
			"a pair is no trust":     {r.CA.Leaf().Secret(), nil, "(missing)"},
			"empty":                  {pki.Files{"ca.crt": nil}, nil, "(empty)"},
			"damaged list":           {bundle.With("ca.crl", root.CRL(1)[:90]), nil, "ca.crl: PEM block 1 is cut short"},
			"named list is missing":  {bundle, func(o *TrustOptions) { o.CRL = "my.crl" }, "my.crl: does not exist"},
			"optional and damaged":   {pki.Files{"ca.crt": []byte("junk")}, optional, "(malformed)"},
			"optional and absent":    {pki.Files{}, optional, ""},
			"an expired CA beside":   {pki.Files{"root-cert.pem": pki.Bundle(root, pki.NewCA("old", pki.Expired))}, nil, ""},
			"the path is the bundle": {pki.Files{"cas.pem": pki.Bundle(root)}, func(o *TrustOptions) { o.Path += "/cas.pem" }, ""},
		} {
			c.files.Publish(r.Dir)
			if _, err := r.trust(c.edit); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
				r.Errorf("%s: got %v, want %q", name, err, c.want)
			}
		}
	})
}

func TestChosenBundleDoesNotChange(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		other := pki.NewCA("other")
		pki.Files{"service-ca.crt": pki.Bundle(r.CA.Parent)}.Publish(r.Dir)
		m := pki.Must(r.trust(nil))
		r.deliver(m, pki.Files{"ca.crt": pki.Bundle(other)})
		if admits(m, other.Leaf()) || !admits(m, r.CA.Leaf()) || m.Statuses()[0].Reason != fault.Missing {
			r.Fatalf("got %+v", m.Statuses())
		}
	})
}

func TestOverdueListIsStillEnforced(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		revoked := r.CA.Leaf()
		pki.Files{"ca.crt": pki.Bundle(r.CA.Parent), "ca.crl": r.CA.CRL(1, revoked)}.Publish(r.Dir)
		m := pki.Must(r.trust(nil))
		r.Pass(48 * time.Hour)
		if warning := r.WantReported(status.Loaded, status.Warned)[1].Warning; admits(m, revoked) || !strings.Contains(warning, "still enforced") {
			r.Fatal(warning)
		}
	})
}

func TestListMayLeaveWithItsCA(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		old, next := r.CA.Parent, pki.NewCA("next")
		pki.Files{"ca.crt": pki.Bundle(old, next), "ca.crl": pki.Join(old.CRL(1), next.CRL(1))}.Publish(r.Dir)
		m := pki.Must(r.trust(nil))
		r.deliver(m, pki.Files{"ca.crt": pki.Bundle(next), "ca.crl": next.CRL(2)})
		r.WantReported(status.Loaded, status.Rotated)
	})
}

// Polls wake the two readers in any order. With files written in place, each
// also waits for its own to settle.
func TestUpdateOfBundleAndListIsOneRotation(t *testing.T) {
	for name, write := range map[string]func(pki.Files, string){"kubelet": pki.Files.Publish, "in place": pki.Files.Write} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				files := func(ca *pki.Cert) pki.Files { return pki.Files{"ca.crt": pki.Bundle(ca), "ca.crl": ca.CRL(1)} }
				write(files(r.CA.Parent), r.Dir)
				m := pki.Must(r.trust(nil))
				r.WantReported(status.Loaded)
				m.Subscribe(func(_, next *TrustState) {
					served := next.ForPeers
					if lists := served.CRLs(); len(lists) != 1 || lists[0].Issuer != served.CAs[0].Subject.String() {
						r.Errorf("%s is served with the lists %+v", served.CAs[0].Subject, lists)
					}
				})
				for i := range 5 {
					write(files(pki.NewCA(fmt.Sprint("CA ", i))), r.Dir)
					r.Pass(testrig.Poll + time.Second)
					r.WantReported(status.Rotated)
				}
			})
		})
	}
}

func TestGlobsOfCAsAndListsPassOverOtherFiles(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		revoked := r.CA.Leaf()
		files := pki.Files{"cas/a.pem": pki.Bundle(r.CA), "cas/a-key.pem": r.CA.KeyPEM(), "cas/lists.pem": r.CA.CRL(1, revoked), "cas/old.pem/x": nil}
		files.Publish(r.Dir)
		m := pki.Must(r.trust(func(o *TrustOptions) { o.Bundle, o.CRL = "cas/*.pem", r.Dir+"/cas/*.pem" }))
		if s := m.Statuses()[0]; s.State != status.Current || len(s.Warnings) > 0 || len(s.Files) != 2 {
			r.Fatalf("got %+v", s)
		}
		if admits(m, revoked) {
			r.Error("the list is not enforced")
		}

		// The one file of CAs is overwritten by accident.
		r.deliver(m, files.With("cas/a.pem", r.CA.KeyPEM()))
		if s := m.Statuses()[0]; s.Reason != fault.Malformed || !admits(m, r.CA.Leaf()) {
			r.Fatalf("got %+v", s)
		}
	})
}
