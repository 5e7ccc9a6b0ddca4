package staple

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/crypto/ocsp"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestWarningSaysWhyTheResponderWasNotAsked(t *testing.T) {
	for name, test := range map[string]struct {
		responder string
		// issuerAt is the address in a leaf that has been delivered with no chain.
		issuerAt  []string
		withChain bool
		want      string
	}{
		"no address for the issuer":   {responder: "ocsp.test", want: "gives no address"},
		"the issuer's host is silent": {responder: "ocsp.test", issuerAt: []string{"http://hung.test"}, want: "fetching the issuer"},
		"the issuer is junk":          {responder: "ocsp.test", issuerAt: []string{"http://junk.test"}, want: "reading the fetched issuer: x509: malformed"},
		"a bad responder URL":         {responder: "bad host", withChain: true, want: "invalid character"},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				cert := r.leaf(test.responder, func(c *pki.Cert) { c.IssuingCertificateURL = test.issuerAt })
				if !test.withChain {
					cert.Parent = nil
				}
				o := r.follow(cert, policy.OCSP{})
				pass(5 * time.Minute)
				if o.last().Staple != nil {
					t.Error("there is a staple")
				}
				warnings := r.warned()
				if len(warnings) != 1 {
					t.Fatalf("got the warnings %v, want one", warnings)
				}
				if !strings.Contains(warnings[0].Error(), test.want) {
					t.Errorf("the warning %q lacks %q", warnings[0], test.want)
				}
			})
		})
	}
}

func TestFetchedIssuerMustHaveSignedTheLeaf(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		cert := pki.NewCA("issuer").Leaf(func(c *pki.Cert) { c.IssuingCertificateURL = []string{"http://ca.test"} })
		if _, err := r.ask(t.Context(), cert.TLS(), "http://ocsp.test"); !strings.Contains(fmt.Sprint(err), "reading the fetched issuer") {
			t.Errorf("got %v, want the issuer to be refused", err)
		}
		r.wantAsked()
	})
}

// A survivor is an observer that expects panics.
type survivor struct {
	observer
	panics chan error
}

func (s *survivor) Panicked(err error) { s.panics <- err }

func TestJobGoesOnAfterAPanic(t *testing.T) {
	t.Cleanup(panics.SetLogger(func(error, []byte) {}))
	run(t, func(t *testing.T, r *rig) {
		r.set(func(*ocsp.Response) *pki.Cert { panic("a bug") })
		s := &survivor{panics: make(chan error, 8)}
		r.Fetcher.follow(s, &certfile.Pair{TLS: r.leaf("ocsp.test").TLS()}, "http://ocsp.test", policy.OCSP{})
		synctest.Wait()
		r.set(r.good)
		pass(pauseAfterPanic)

		r.wantAsked(0, pauseAfterPanic)
		if s.last().Staple == nil {
			t.Error("there is no staple after the panic")
		}
		if len(s.panics) != 1 {
			t.Fatalf("the mount was told of %d panics, want 1", len(s.panics))
		}
		if err := <-s.panics; !errors.Is(err, panics.ErrPanic) {
			t.Errorf("the mount was told %q, want a panic", err)
		}
	})
}

func TestStapleOfAnEarlierConfig(t *testing.T) {
	for name, staplingStaysOn := range map[string]bool{"is kept": true, "is dropped when stapling is turned off": false} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				dir := t.TempDir()
				r.leaf("ocsp.test").Secret().Publish(dir)
				load := func(old *mount.Source, stapling bool) *mount.Source {
					source := mount.NewSource(mount.Env{Hub: watch.NewHub(nil), Report: func(status.Change) {}}, &mount.PairOptions{
						Rules: policy.Rules{Role: status.RoleServer, Stapling: policy.Stapling{On: stapling}},
						Path:  dir, Timing: mount.Timing{PollInterval: time.Hour, PollOnly: true},
					}, old)
					t.Cleanup(source.Close)
					pki.Check(source.Read())
					source.Start(nil)
					source.Subscribe(r.Follow)
					synctest.Wait()
					return source
				}
				isStapled := func(source *mount.Source) bool {
					return source.Single().State().Newest.Certificate().OCSPStaple != nil
				}
				first := load(nil, true)
				if !isStapled(first) {
					t.Fatal("the first config has no staple")
				}
				r.restart()
				if got := isStapled(load(first, staplingStaysOn)); got != staplingStaysOn {
					t.Errorf("the second config has a staple: %v, want %v", got, staplingStaysOn)
				}
				r.wantAsked(0)
			})
		})
	}
}
