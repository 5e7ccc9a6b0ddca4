package staple

import (
	"context"
	"crypto/x509"
	"errors"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/certmagic"
	"golang.org/x/crypto/ocsp"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// life is that of the rig's responses.
const life = 8 * time.Hour

// A rig is a fetcher on a fake clock, and the network that it sees.
type rig struct {
	*Fetcher
	t       *testing.T
	cancel  context.CancelFunc
	storage certmagic.Storage
	ca      *pki.Cert
	began   time.Time

	mu       sync.Mutex
	answer   answer
	asked    []time.Duration // since the test began
	warnings []error
}

// An answer edits a good response and returns its signer, or nil to be down.
type answer func(*ocsp.Response) *pki.Cert

func run(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, storage: &certmagic.FileStorage{Path: t.TempDir()}, ca: pki.NewCA("root").Intermediate("issuer"), began: time.Now()}
		r.answer = r.good
		r.restart()
		test(t, r)
	})
}

func (r *rig) good(*ocsp.Response) *pki.Cert { return r.ca }

func (r *rig) revoked(resp *ocsp.Response) *pki.Cert {
	resp.Status, resp.RevokedAt = ocsp.Revoked, time.Now()
	return r.ca
}

func down(*ocsp.Response) *pki.Cert { return nil }

func (r *rig) set(a answer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.answer = a
}

// restart replaces the fetcher and keeps the storage.
func (r *rig) restart() {
	if r.cancel != nil {
		r.cancel()
	}
	ctx, cancel := context.WithCancel(r.t.Context())
	r.cancel = cancel
	r.Fetcher = NewFetcher(ctx, r.storage, func(_ *x509.Certificate, err error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.warnings = append(r.warnings, err)
	})
	r.client.Transport = r
}

// RoundTrip serves the issuer at ca.test and junk at junk.test, hangs at hung.test, and is a responder elsewhere.
func (r *rig) RoundTrip(req *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	if req.URL.Host == "ca.test" {
		pki.Must(w.Write(r.ca.Raw))
		return w.Result(), nil
	}
	if req.URL.Host == "junk.test" {
		pki.Must(w.WriteString("junk"))
		return w.Result(), nil
	}
	r.mu.Lock()
	r.asked = append(r.asked, time.Since(r.began))
	answer := r.answer
	r.mu.Unlock()
	if req.URL.Host == "hung.test" {
		<-req.Context().Done()
		return nil, req.Context().Err()
	}
	request := pki.Must(pki.OCSPRequest(req))
	resp := ocsp.Response{Status: ocsp.Good, SerialNumber: request.SerialNumber, ThisUpdate: time.Now(), NextUpdate: time.Now().Add(life)}
	signer := answer(&resp)
	if signer == nil {
		return nil, errors.New("connection refused")
	}
	pki.Must(w.Write(pki.Must(ocsp.CreateResponse(r.ca.Certificate, signer.Certificate, resp, signer.Key))))
	return w.Result(), nil
}

func (r *rig) leaf(host string, options ...pki.Option) *pki.Cert {
	return r.ca.Leaf(append(options, func(c *pki.Cert) { c.OCSPServer = []string{"http://" + host} })...)
}

func (r *rig) wantAsked(want ...time.Duration) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Equal(r.asked, want) {
		r.t.Errorf("the responder was asked at %v, want %v", r.asked, want)
	}
}

func (r *rig) warned() []error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.warnings)
}

// An observer has the updates of one certificate.
type observer struct {
	stop func()

	mu      sync.Mutex
	updates []policy.OCSP
}

func (r *rig) follow(cert *pki.Cert, last policy.OCSP) *observer {
	o := new(observer)
	o.stop = r.Fetcher.follow(o, &certfile.Pair{TLS: cert.TLS()}, cert.OCSPServer[0], last)
	synctest.Wait()
	return o
}

func (o *observer) SetOCSP(_ *certfile.Pair, result policy.OCSP) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.updates = append(o.updates, result)
}

func (*observer) Panicked(err error) { panic(err) }

func (o *observer) all() []policy.OCSP {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.updates)
}

func (o *observer) last() policy.OCSP {
	if all := o.all(); len(all) > 0 {
		return all[len(all)-1]
	}
	return policy.OCSP{}
}

// pass moves the fake clock, and lets all that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}
