package caddytest

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// Root is the CA that clients trust, and Issuer its intermediate.
var (
	Root   = pki.NewCA("test root")
	Issuer = Root.Intermediate("test issuer")
	roots  = pki.Pool(Root)
)

// TLS returns the config of a client that verifies a name. It presents its
// certificate, which may be nil, whatever CAs the server asks for.
func TLS(name string, client *pki.Cert) *tls.Config {
	config := &tls.Config{ServerName: name, RootCAs: roots}
	if client != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return new(client.TLS()), nil }
	}
	return config
}

// Unverified returns the config of a client that only looks.
func Unverified(name string) *tls.Config {
	return &tls.Config{ServerName: name, InsecureSkipVerify: true}
}

// Handshake makes a fresh connection.
func Handshake(addr string, config *tls.Config) (tls.ConnectionState, error) {
	conn, err := tls.DialWithDialer(&net.Dialer{Timeout: patience}, "tcp", addr, config)
	if err != nil {
		return tls.ConnectionState{}, err
	}
	defer conn.Close()
	return conn.ConnectionState(), nil
}

// Serves reports whether a fresh, verified handshake shows the certificate.
func (c *Caddy) Serves(cert *pki.Cert) bool { return c.shows(cert) == nil }

func (c *Caddy) shows(cert *pki.Cert) error {
	state, err := Handshake(c.Addr, TLS(cert.DNSNames[0], nil))
	if err == nil && !state.PeerCertificates[0].Equal(cert.Certificate) {
		err = fmt.Errorf("got serial %x", state.PeerCertificates[0].SerialNumber)
	}
	return err
}

// WantServed checks at once.
func (c *Caddy) WantServed(certs ...*pki.Cert) {
	c.T.Helper()
	for _, cert := range certs {
		if err := c.shows(cert); err != nil {
			c.T.Fatalf("serial %x is not served for %s: %v", cert.SerialNumber, cert.DNSNames[0], err)
		}
	}
}

// AwaitServed waits for each certificate.
func (c *Caddy) AwaitServed(certs ...*pki.Cert) {
	c.T.Helper()
	for _, cert := range certs {
		Eventually(c.T, fmt.Sprintf("serial %x is served for %s", cert.SerialNumber, cert.DNSNames[0]), func() bool { return c.Serves(cert) })
	}
}

// Handshakes returns an attempt that also fails if the certificate is older
// than the one before.
func (c *Caddy) Handshakes(name string) func() error {
	var newest int64
	return func() error {
		state, err := Handshake(c.Addr, TLS(name, nil))
		if err != nil {
			return err
		}
		serial := state.PeerCertificates[0].SerialNumber.Int64()
		if serial < newest {
			return fmt.Errorf("serial %x came after %x", serial, newest)
		}
		newest = serial
		return nil
	}
}

// A Client sends all requests to one address, and keeps its connections.
type Client struct {
	http.Client
	URL string
}

// NewClient speaks HTTP/1.1, or HTTP/2.
func NewClient(addr string, config *tls.Config, http2 bool) *Client {
	dial := func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
	transport := &http.Transport{DialContext: dial, TLSClientConfig: config, ForceAttemptHTTP2: http2, IdleConnTimeout: 10 * time.Minute}
	return &Client{Client: http.Client{Transport: transport, Timeout: patience}, URL: "https://" + config.ServerName}
}

// A StatusError is an answer other than 200.
type StatusError int

func (e StatusError) Error() string { return fmt.Sprint("status ", int(e)) }

// Fetch returns the body of an answer.
func (c *Client) Fetch(path string) (string, error) {
	resp, err := c.Get(c.URL + path)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err == nil && resp.StatusCode != http.StatusOK {
		err = StatusError(resp.StatusCode)
	}
	return string(body), err
}

// Try is Fetch as an attempt.
func (c *Client) Try() error {
	_, err := c.Fetch("/")
	return err
}

// Request makes one request on a fresh connection. With TLS 1.3, only that
// shows whether the server took the client's certificate.
func Request(addr string, config *tls.Config) error {
	client := NewClient(addr, config, false)
	defer client.CloseIdleConnections()
	return client.Try()
}
