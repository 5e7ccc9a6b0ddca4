package staple

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"
	"golang.org/x/crypto/ocsp"

	"github.com/certmount/caddy-certmount/internal/mount/store"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestRefreshAtHalfLife(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		cert := r.leaf("ocsp.test")
		o := r.follow(cert, policy.OCSP{})
		pass(life)
		r.wantAsked(0, life/2, life)
		resp, err := ocsp.ParseResponseForCert(o.last().Staple, cert.Certificate, r.ca.Certificate)
		if err != nil {
			t.Fatal(err)
		}
		if !resp.ThisUpdate.Equal(time.Now()) {
			t.Errorf("the staple is that of %v", resp.ThisUpdate)
		}
		if warnings := r.warned(); len(warnings) > 0 {
			t.Errorf("it warned: %v", warnings)
		}
	})
}

func TestRetriesWithGrowingPauses(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		r.set(down)
		o := r.follow(r.leaf("ocsp.test"), policy.OCSP{})
		pass(time.Minute)
		if warnings := r.warned(); len(warnings) > 0 {
			t.Errorf("it warned early: %v", warnings)
		}
		pass(2 * time.Hour)
		r.set(r.good)
		pass(time.Hour)
		const s = time.Second
		r.wantAsked(0, 2*s, 12*s, 72*s, 672*s, time.Hour+672*s, 2*time.Hour+672*s)
		if n := len(o.all()); n != 7 {
			t.Errorf("7 tries gave %d updates", n)
		}
		if o.last().Staple == nil {
			t.Error("the responder is back, and there is no staple")
		}
		if warnings := r.warned(); len(warnings) != 1 {
			t.Errorf("want one warning, got %v", warnings)
		}
	})
}

func TestStapleIsDroppedWhenItExpires(t *testing.T) {
	for name, failure := range map[string]func(*rig) answer{
		"the responder is down": func(*rig) answer { return down },
		"the responder repeats itself": func(r *rig) answer {
			return func(resp *ocsp.Response) *pki.Cert {
				resp.ThisUpdate, resp.NextUpdate = r.began, r.began.Add(life)
				return r.ca
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				o := r.follow(r.leaf("ocsp.test"), policy.OCSP{})
				r.set(failure(r))
				if pass(life - time.Second); o.last().Staple == nil {
					t.Error("the staple was dropped early")
				}
				if pass(time.Second); o.last().Staple != nil {
					t.Error("an expired staple is kept")
				}
				if !slices.ContainsFunc(r.warned(), func(err error) bool { return errors.Is(err, errExpired) }) {
					t.Errorf("no warning tells of the expiry: %v", r.warned())
				}
				if pass(life); o.last().Staple != nil {
					t.Error("the expired staple came back")
				}
			})
		})
	}
}

func TestStapleExpiresWhileARequestHangs(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		o := r.follow(r.leaf("hung.test"), policy.OCSP{Staple: []byte("old"), ThisUpdate: time.Now().Add(-life), Expires: time.Now().Add(time.Second)})
		pass(time.Second)
		if updates := o.all(); len(updates) != 1 || updates[0].Staple != nil {
			t.Errorf("want one update with no staple, got %v", updates)
		}
	})
}

func TestRevocation(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		cert := r.leaf("ocsp.test")
		o := r.follow(cert, policy.OCSP{})
		r.set(r.revoked)
		if pass(life / 2); !o.last().Revoked {
			t.Fatal("the revocation is not reported")
		}
		if o.last().Staple != nil {
			t.Error("the good staple is kept")
		}
		if r.storage.Exists(t.Context(), storageKey(cert.TLS())) {
			t.Error("the good staple is still in storage")
		}

		r.set(down)
		if pass(2 * life); !o.last().Revoked {
			t.Error("a silent responder lifted the revocation")
		}
		r.set(func(resp *ocsp.Response) *pki.Cert {
			resp.ThisUpdate = r.began
			return r.ca
		})
		if pass(life); !o.last().Revoked {
			t.Error("an older response lifted the revocation")
		}
		r.set(r.good)
		if pass(time.Hour); o.last().Revoked {
			t.Error("a later response did not lift the hold")
		}
	})
}

func TestWhichResponsesAreStapled(t *testing.T) {
	forOCSP := pki.Usage(x509.ExtKeyUsageOCSPSigning)
	embed := func(resp *ocsp.Response, signer *pki.Cert) *pki.Cert {
		resp.Certificate = signer.Certificate
		return signer
	}
	for name, test := range map[string]struct {
		sign    func(ca *pki.Cert, resp *ocsp.Response) *pki.Cert
		edit    func(*ocsp.Response)
		stapled bool
	}{
		"the issuer, embedded":  {sign: func(ca *pki.Cert, r *ocsp.Response) *pki.Cert { return embed(r, ca) }, stapled: true},
		"a delegated responder": {sign: func(ca *pki.Cert, r *ocsp.Response) *pki.Cert { return embed(r, ca.Leaf(forOCSP)) }, stapled: true},
		"an expired responder":  {sign: func(ca *pki.Cert, r *ocsp.Response) *pki.Cert { return embed(r, ca.Leaf(forOCSP, pki.Expired)) }},
		"an ordinary leaf":      {sign: func(ca *pki.Cert, r *ocsp.Response) *pki.Cert { return embed(r, ca.Leaf()) }},
		"another CA":            {sign: func(*pki.Cert, *ocsp.Response) *pki.Cert { return pki.NewCA("other") }},
		"another CA's responder": {sign: func(_ *pki.Cert, r *ocsp.Response) *pki.Cert {
			return embed(r, pki.NewCA("other").Leaf(forOCSP))
		}},
		"no next update":           {edit: func(r *ocsp.Response) { r.NextUpdate = time.Time{} }, stapled: true},
		"another certificate":      {edit: func(r *ocsp.Response) { r.SerialNumber.Lsh(r.SerialNumber, 1) }},
		"unknown":                  {edit: func(r *ocsp.Response) { r.Status = ocsp.Unknown }},
		"expired":                  {edit: func(r *ocsp.Response) { r.NextUpdate = time.Now() }},
		"outlives the certificate": {edit: func(r *ocsp.Response) { r.NextUpdate = time.Now().AddDate(1, 0, 0) }},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				r.set(func(resp *ocsp.Response) *pki.Cert {
					if test.sign != nil {
						return test.sign(r.ca, resp)
					}
					test.edit(resp)
					return r.ca
				})
				o := r.follow(r.leaf("ocsp.test"), policy.OCSP{})
				r.wantAsked(0)
				if got := o.last().Staple != nil; got != test.stapled {
					t.Errorf("stapled is %v, want %v", got, test.stapled)
				}
			})
		})
	}
}

func TestIssuerIsFetchedWhenTheChainLacksIt(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		cert := r.leaf("ocsp.test", func(c *pki.Cert) { c.IssuingCertificateURL = []string{"http://ca.test"} })
		cert.Parent = nil
		if r.follow(cert, policy.OCSP{}).last().Staple == nil {
			t.Error("there is no staple")
		}
	})
}

func TestLastResultSparesARequest(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		cert := r.leaf("ocsp.test")
		last := r.follow(cert, policy.OCSP{}).last()
		pass(time.Hour)
		r.storage = &certmagic.FileStorage{Path: t.TempDir()}
		r.restart()
		r.follow(cert, last)
		pass(life / 2)
		r.wantAsked(0, life/2)
	})
}

func TestStoredStapleServesAfterARestart(t *testing.T) {
	for name, test := range map[string]struct {
		age     time.Duration
		asked   []time.Duration
		stapled bool
	}{
		"fresh":              {time.Hour, []time.Duration{0}, true},
		"past half its life": {life - time.Hour, []time.Duration{0, life - time.Hour}, true},
		"expired":            {life, []time.Duration{0, life}, false},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				cert := r.leaf("ocsp.test")
				r.follow(cert, policy.OCSP{})
				r.restart()
				r.set(down)
				pass(test.age)
				if got := r.follow(cert, policy.OCSP{}).last().Staple != nil; got != test.stapled {
					t.Errorf("stapled is %v, want %v", got, test.stapled)
				}
				r.wantAsked(test.asked...)
			})
		})
	}
}

func TestCertMagicFindsTheStoredStaple(t *testing.T) {
	for name, option := range map[string]pki.Option{
		"DNS names":     pki.Names("z.test", "a.test"),
		"a common name": func(c *pki.Cert) { c.Subject.CommonName = "Common.test" },
		"an IP address": pki.Names("127.0.0.1"),
		"only a URI":    pki.Names("spiffe://prod/web"),
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				cert := r.leaf("127.0.0.1:0", option) // CertMagic can reach no responder there
				want := r.follow(cert, policy.OCSP{}).last().Staple

				cache := certmagic.NewCache(certmagic.CacheOptions{
					GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return nil, errors.ErrUnsupported },
					Logger:           zap.NewNop(),
				})
				defer cache.Stop()
				config := certmagic.New(cache, certmagic.Config{Storage: r.storage, Logger: zap.NewNop()})
				pki.Must(config.CacheUnmanagedTLSCertificate(t.Context(), cert.TLS(), nil))
				cached := cache.AllMatchingCertificates(policy.CoverageOf(cert.Certificate)[0])
				if got := cached[0].OCSPStaple; got == nil || !bytes.Equal(got, want) {
					t.Error("CertMagic does not have the stored staple")
				}
			})
		})
	}
}

func TestHungResponderHoldsUpNoOther(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		for range 3 * maxRequests {
			r.follow(r.leaf("hung.test"), policy.OCSP{})
		}
		r.wantAsked(make([]time.Duration, maxRequests)...)
		if r.follow(r.leaf("ocsp.test"), policy.OCSP{}).last().Staple == nil {
			t.Error("the healthy responder's certificate has no staple")
		}
	})
}

func TestStop(t *testing.T) {
	for name, stop := range map[string]func(*rig, *observer){
		"one certificate": func(_ *rig, o *observer) { o.stop() },
		"the context":     func(r *rig, _ *observer) { r.cancel() },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				o := r.follow(r.leaf("ocsp.test"), policy.OCSP{})
				stop(r, o)
				pass(2 * life)
				r.wantAsked(0)
				if n := len(o.all()); n != 1 {
					t.Errorf("got %d updates, want only the first", n)
				}
			})
		})
	}
}

type slowStorage struct {
	certmagic.Storage
	delay time.Duration
}

func (s slowStorage) Load(ctx context.Context, key string) ([]byte, error) {
	time.Sleep(s.delay)
	return s.Storage.Load(ctx, key)
}

func TestWaitForStorage(t *testing.T) {
	for name, test := range map[string]struct{ delay, want time.Duration }{
		"idle": {0, 0},
		"slow": {time.Second, time.Second},
		"hung": {time.Hour, store.Timeout},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				r.storage = slowStorage{r.storage, test.delay}
				r.restart()
				r.follow(r.leaf("ocsp.test"), policy.OCSP{})
				r.cancel()
				r.Wait()
				if got := time.Since(r.began); got != test.want {
					t.Errorf("waited %v, want %v", got, test.want)
				}
				pass(test.delay)
			})
		})
	}
}
