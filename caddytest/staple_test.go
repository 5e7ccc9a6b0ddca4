package caddytest

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/crypto/ocsp"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// responderDown is a status at which briefResponder answers with an error.
const responderDown = -1

// briefResponder gives responses that last a few seconds, with the status that is set.
func briefResponder(t *testing.T) (option pki.Option, status *atomic.Int32) {
	status = new(atomic.Int32)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		request, err := pki.OCSPRequest(r)
		now, status := time.Now(), int(status.Load())
		if err != nil || status == responderDown {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		_, _ = w.Write(pki.Must(ocsp.CreateResponse(Issuer.Certificate, Issuer.Certificate, ocsp.Response{
			Status: status, SerialNumber: request.SerialNumber, ThisUpdate: now, NextUpdate: now.Add(4 * time.Second), RevokedAt: now,
		}, Issuer.Key)))
	}))
	t.Cleanup(server.Close)
	return func(c *pki.Cert) { c.OCSPServer = []string{server.URL} }, status
}

// stapleOf returns what a verifying client is given.
func stapleOf(t *testing.T, c *Caddy) string {
	t.Helper()
	state, err := Handshake(c.Addr, TLS(pki.Name, nil))
	must(t, err)
	return string(state.OCSPResponse)
}

func TestStapleIsRefreshedAndThenExpires(t *testing.T) {
	t.Parallel()
	option, status := briefResponder(t)
	v, _ := issued(t, option)
	c := Start(t, app(v.dir))
	seen := map[string]bool{"": true}
	Eventually(t, "a second staple comes", func() bool {
		seen[stapleOf(t, c)] = true
		return len(seen) > 2
	})

	status.Store(responderDown)
	c.Load(app(v.dir))
	Eventually(t, "the staple is dropped", func() bool { return stapleOf(t, c) == "" })
	if c.Load(app(v.dir)); stapleOf(t, c) != "" {
		t.Error("a reload brought the expired staple back")
	}
}

func TestRevokedCertificateFailsStatus(t *testing.T) {
	t.Parallel()
	option, status := briefResponder(t)
	v, cert := issued(t, option)
	c := Start(t, app(v.dir))
	Eventually(t, "the staple comes", func() bool { return stapled(c, cert) })

	status.Store(ocsp.Revoked)
	revoked := func(s Status) bool { return s.Reason == "revoked" }
	c.Await(v.dir, "is revoked", revoked)
	Eventually(t, "the good staple is dropped", func() bool { return stapleOf(t, c) == "" })
	wantText(t, wantExit(t, c, false, "status"), "revoked")

	status.Store(responderDown)
	if c.Load(app(v.dir)); !revoked(decided(c, v.dir)) {
		t.Error("a reload forgot the revocation")
	}
	if stapleOf(t, c) != "" {
		t.Error("a reload brought the good staple back")
	}

	c.AwaitServed(v.rotate())
	wantState(t, decided(c, v.dir), "current", "")
}
