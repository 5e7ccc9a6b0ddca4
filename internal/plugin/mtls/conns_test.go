package mtls

import (
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func size(m *sync.Map) (n int) {
	for range m.Range {
		n++
	}
	return n
}

// accept returns the server's end of a connection, which the registry knows as a verifier would tell it.
func accept(t *testing.T, cert tls.Certificate) *tls.Conn {
	t.Helper()
	near, far := net.Pipe()
	server := tls.Server(near, &tls.Config{
		Certificates: []tls.Certificate{cert}, ClientAuth: tls.RequireAnyClientCert, SessionTicketsDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			connOf(&state)
			return nil
		},
	})
	noteState(server, http.StateNew)
	go tls.Client(far, &tls.Config{Certificates: []tls.Certificate{cert}, InsecureSkipVerify: true}).Handshake() //nolint:errcheck // the server fails too
	if err := server.Handshake(); err != nil {
		t.Fatal(err)
	}
	return server
}

func TestRegistryHoldsOnlyOpenConnections(t *testing.T) {
	cert := pki.NewCA("root").Leaf().TLS()
	await := func(t *testing.T, want int) {
		t.Helper()
		for deadline := time.Now().Add(time.Minute); size(&conns) != want; runtime.GC() {
			if time.Now().After(deadline) {
				t.Fatalf("%d connections are registered, want %d", size(&conns), want)
			}
		}
	}
	for name, open := range map[string]func(*testing.T) any{
		"hijacked": func(t *testing.T) any {
			server := accept(t, cert)
			noteState(server, http.StateActive)
			noteState(server, http.StateHijacked)
			return server
		},
		"to an upstream": func(t *testing.T) any {
			server := accept(t, cert)
			clients.Delete(server)
			connOf(new(server.ConnectionState())).attach(func() *socket { return socketOf(server, upstream{}, func() {}) })
			return server
		},
		"with no socket": func(*testing.T) any {
			state := &tls.ConnectionState{PeerCertificates: []*x509.Certificate{cert.Leaf}}
			connOf(state)
			return state
		},
	} {
		t.Run(name, func(t *testing.T) {
			kept := open(t)
			for range 20 {
				open(t)
			}
			await(t, 1)
			runtime.KeepAlive(kept)
			await(t, 0)
		})
	}
	t.Run("closed", func(t *testing.T) {
		server := accept(t, cert)
		noteState(server, http.StateClosed)
		await(t, 0)
		runtime.KeepAlive(server)
	})
	if n := size(&clients); n > 0 {
		t.Errorf("%d sockets are left", n)
	}
}
