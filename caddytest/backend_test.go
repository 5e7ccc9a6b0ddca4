package caddytest

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A backend answers with the serial of the client's certificate. At /slow it
// waits before the head of its answer, at /stream after it; /ws and /rpc echo.
type backend struct {
	*httptest.Server
	config           atomic.Pointer[tls.Config]
	arrived, release chan struct{}
	open             atomic.Int32
}

func newBackend(t testing.TB) *backend {
	b := &backend{arrived: make(chan struct{}, 9), release: make(chan struct{})}
	b.Server = httptest.NewUnstartedServer(b)
	b.Config.ErrorLog = log.New(io.Discard, "", 0)
	b.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		b.open.Add(map[http.ConnState]int32{http.StateNew: 1, http.StateClosed: -1, http.StateHijacked: -1}[state])
	}
	t.Cleanup(func() {
		b.CloseClientConnections()
		b.Close()
	})
	return b
}

func backendCert(ca *pki.Cert) *pki.Cert { return ca.Leaf(pki.Names("127.0.0.1")) }

// serve sets the certificate, and the CAs of clients if they need one. The
// first call starts the server.
func (b *backend) serve(cert *pki.Cert, clientCAs ...*pki.Cert) *backend {
	config := &tls.Config{Certificates: []tls.Certificate{cert.TLS()}, NextProtos: []string{"h2", "http/1.1"}}
	if len(clientCAs) > 0 {
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, pki.Pool(clientCAs...)
	}
	if b.config.Swap(config) == nil {
		b.EnableHTTP2 = true
		b.TLS = &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) { return b.config.Load(), nil }}
		b.StartTLS()
	}
	return b
}

// moveToHTTP3 gives a backend that serves another URL.
func (b *backend) moveToHTTP3(t testing.TB) {
	socket := pki.Must(net.ListenPacket("udp", "127.0.0.1:0"))
	server := &http3.Server{
		Handler: b, TLSConfig: &tls.Config{GetConfigForClient: b.TLS.GetConfigForClient}, QUICConfig: &quic.Config{KeepAlivePeriod: time.Second},
		ConnContext: func(ctx context.Context, conn *quic.Conn) context.Context {
			b.open.Add(1)
			context.AfterFunc(conn.Context(), func() { b.open.Add(-1) })
			return ctx
		},
	}
	go server.Serve(socket) //nolint:errcheck // it ends with the test
	t.Cleanup(func() { _ = errors.Join(server.Close(), socket.Close()) })
	b.URL = "https://" + socket.LocalAddr().String()
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.RawQuery == "close" {
		w.Header().Set("Connection", "close")
	}
	switch r.URL.Path {
	case "/ws":
		if conn, err := websocket.Accept(w, r, nil); err == nil {
			stream := websocket.NetConn(r.Context(), conn, websocket.MessageText)
			_, _ = io.Copy(stream, stream)
			_ = conn.CloseNow()
		}
		return
	case "/rpc":
		_ = http.NewResponseController(w).EnableFullDuplex() // only HTTP/1 needs it
		for buffer := make([]byte, 64); ; {
			n, err := r.Body.Read(buffer)
			if _, _ = w.Write(buffer[:n]); err != nil {
				return
			}
			w.(http.Flusher).Flush()
		}
	case "/stream":
		w.(http.Flusher).Flush()
		fallthrough
	case "/slow":
		b.arrived <- struct{}{}
		select {
		case <-b.release:
		case <-r.Context().Done():
		}
	case "/about":
		_, _ = fmt.Fprint(w, r.Proto, " ", r.TLS.ServerName)
		return
	}
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		_, _ = fmt.Fprint(w, r.TLS.PeerCertificates[0].SerialNumber)
	}
}

// inFlight starts a slow request, a stream and a WebSocket through Caddy. The
// function it returns sees each of them through to its end.
func (b *backend) inFlight(t *testing.T, c *Caddy) (finish func()) {
	ws, _, err := websocket.Dial(t.Context(), "wss://"+pki.Name+"/ws", &websocket.DialOptions{ //nolint:bodyclose // the library does
		HTTPClient: &NewClient(c.Addr, TLS(pki.Name, nil), false).Client,
	})
	must(t, err)
	results := make(chan error, 2)
	for path, http2 := range map[string]bool{"/slow": false, "/stream": true} {
		go func() {
			client := NewClient(c.Addr, TLS(pki.Name, nil), http2)
			defer client.CloseIdleConnections()
			_, err := client.Fetch(path)
			results <- err
		}()
		select {
		case <-b.arrived:
		case err := <-results:
			t.Fatalf("%s ended early: %v", path, err)
		}
	}
	return func() {
		t.Helper()
		close(b.release)
		must(t, <-results)
		must(t, <-results)
		must(t, ws.Write(t.Context(), websocket.MessageText, []byte("alive")))
		_, echo, err := ws.Read(t.Context())
		must(t, err)
		wantText(t, string(echo), "alive")
		must(t, ws.CloseNow())
	}
}
