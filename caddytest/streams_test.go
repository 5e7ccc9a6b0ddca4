package caddytest

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// echoBackend echoes WebSockets, and request bodies as gRPC does, over h2c.
func echoBackend(t testing.TB) string {
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/ws" {
			(*backend)(nil).ServeHTTP(w, r)
			return
		}
		for buffer := make([]byte, 64); ; {
			w.(http.Flusher).Flush()
			n, err := r.Body.Read(buffer)
			if _, _ = w.Write(buffer[:n]); err != nil {
				return
			}
		}
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server.Listener.Addr().String()
}

// streaming starts a site that proxies streams, and serves a file without end.
func streaming(t *testing.T, dir string, options ...string) *Caddy {
	v, _ := issued(t)
	echo, files := echoBackend(t), t.TempDir()
	pki.Files{"large": nil}.Write(files)
	must(t, os.Truncate(filepath.Join(files, "large"), 1<<40))
	return Start(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", dir)), block("tls_mount_verify", dir, options...),
		"reverse_proxy /ws "+echo, "reverse_proxy /rpc h2c://"+echo, "root "+files, "file_server"))
}

// A duplex is a stream in both directions.
type duplex struct {
	io.Reader
	io.WriteCloser
}

func (d duplex) ping() error {
	if _, err := d.Write([]byte{1}); err != nil {
		return err
	}
	_, err := io.ReadFull(d, make([]byte, 1))
	return err
}

func openWebSocket(t *testing.T, c *Caddy, cert *pki.Cert) duplex {
	t.Helper()
	ws, _, err := websocket.Dial(t.Context(), "wss://"+pki.Name+"/ws", &websocket.DialOptions{ //nolint:bodyclose // the library does
		HTTPClient: &NewClient(c.Addr, TLS(pki.Name, cert), false).Client,
	})
	must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	conn := websocket.NetConn(ctx, ws, websocket.MessageText)
	return duplex{conn, conn}
}

func openRPC(t *testing.T, client *Client) duplex {
	t.Helper()
	body, send := io.Pipe()
	resp, err := client.Post(client.URL+"/rpc", "application/grpc", body)
	must(t, err)
	t.Cleanup(func() { _ = errors.Join(send.Close(), resp.Body.Close()) })
	return duplex{resp.Body, send}
}

func http3Client(t *testing.T, c *Caddy, cert *pki.Cert) *Client {
	transport := &http3.Transport{
		TLSClientConfig: TLS(pki.Name, cert),
		Dial: func(ctx context.Context, _ string, config *tls.Config, options *quic.Config) (*quic.Conn, error) {
			options.KeepAlivePeriod = time.Second
			return quic.DialAddr(ctx, c.Addr, config, options)
		},
	}
	t.Cleanup(func() { _ = transport.Close() })
	return &Client{Client: http.Client{Transport: transport, Timeout: patience}, URL: "https://" + pki.Name}
}

func download(t *testing.T, client *Client) io.Reader {
	t.Helper()
	resp, err := client.Get(client.URL + "/large")
	must(t, err)
	t.Cleanup(func() { _ = resp.Body.Close() })
	return resp.Body
}

// wantCut reads a stream until the server breaks it off.
func wantCut(t *testing.T, stream io.Reader) {
	t.Helper()
	if _, err := io.Copy(io.Discard, stream); err == nil || errors.Is(err, context.DeadlineExceeded) || os.IsTimeout(err) {
		t.Errorf("the stream was not broken off, and ended with %v", err)
	}
}

func TestCloseStreamsEndsOnlyThoseOfARefusedClient(t *testing.T) {
	t.Parallel()
	doomed := pki.NewCA("goes")
	revoked, distrusted := Issuer.Leaf(), doomed.Leaf()
	cas := newVolume(t, trust(Root, doomed))
	c := streaming(t, cas.dir, "close_streams")
	before := c.Usage()
	http2Client := func(cert *pki.Cert) *Client { return NewClient(c.Addr, TLS(pki.Name, cert), true) }

	var (
		others  []duplex
		clients []*Client
	)
	for range 50 {
		client := http2Client(Issuer.Leaf())
		others, clients = append(others, openWebSocket(t, c, Issuer.Leaf()), openRPC(t, client)), append(clients, client)
	}
	ending := map[string]io.Reader{
		"WebSocket":       openWebSocket(t, c, revoked),
		"HTTP/2 stream":   openRPC(t, http2Client(revoked)),
		"HTTP/3 stream":   openRPC(t, http3Client(t, c, revoked)),
		"HTTP/1 download": download(t, NewClient(c.Addr, TLS(pki.Name, revoked), false)),
		"HTTP/3 download": download(t, http3Client(t, c, revoked)),
		"a removed CA":    openWebSocket(t, c, distrusted),
	}
	cas.put(trust(Root).With("ca.crl", Issuer.CRL(1, revoked)))
	for name, stream := range ending {
		t.Run(name, func(t *testing.T) { wantCut(t, stream) })
	}
	for _, stream := range others {
		must(t, stream.ping())
		must(t, stream.Close())
	}
	Eventually(t, "the streams have ended", func() bool {
		for _, client := range clients {
			client.CloseIdleConnections()
		}
		return c.Usage().Descriptors < before.Descriptors+8
	})
	before.Goroutines += 20 // the HTTP/3 connections, and that to the backend
	c.AwaitUsage(before)
}
