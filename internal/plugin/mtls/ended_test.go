package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A request can arrive between a refusal and the closing of its socket. A test of a
// real process could not hit that moment.
func TestRequestOnAnEndedConnectionIsRefused(t *testing.T) {
	request := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)
	request.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{pki.NewCA("ca").Leaf().Certificate}}
	c, refusal := connOf(request.TLS), errors.New("revoked")
	defer c.forget()
	c.end(refusal)

	response := httptest.NewRecorder()
	err := (&counter{next: caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error {
		t.Error("the request reached the routes")
		return nil
	})}).ServeHTTP(response, request)

	if !errors.Is(err, refusal) {
		t.Errorf("got the error %v, want %v", err, refusal)
	}
	if failure, _ := errors.AsType[caddyhttp.HandlerError](err); failure.StatusCode != http.StatusForbidden {
		t.Errorf("got the status %d, want 403", failure.StatusCode)
	}
	if got := response.Header().Get("Connection"); got != "close" {
		t.Errorf("the Connection header is %q, want close", got)
	}
}
