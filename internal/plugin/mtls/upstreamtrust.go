package mtls

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// This file has how an Upstream verifies the servers that it connects to.

// verifyWith leaves the host name to crypto/tls, unless a pattern may stand in for it.
func (u *Upstream) verifyWith(c *tls.Config, j *judge) {
	c.RootCAs, c.InsecureSkipVerify = j.Roots(), u.hasPeers()
	c.VerifyConnection = func(state tls.ConnectionState) error { return u.verify(&state, state.ServerName) }
}

func (u *Upstream) hasPeers() bool {
	return len(u.check.rules.Peers) > 0 || u.check.handle.Source.Options().PeersFile != ""
}

// verify admits an upstream. host is "" for an IP address, which a TLS state leaves out. In that
// case roundTripChecked checks the address before any request is sent.
func (u *Upstream) verify(state *tls.ConnectionState, host string) error {
	v, err := u.check.admitConnection(state)
	if err != nil || host == "" {
		return err
	}
	return u.checkHost(v.judge, state.PeerCertificates, host)
}

func (u *Upstream) checkHost(j *judge, chain []*x509.Certificate, host string) error {
	if err := panics.Try(func() error { return j.CheckHost(chain[0], host) }); err != nil {
		return u.check.refused(err, chain, host)
	}
	return nil
}

// roundTripChecked sends a request, and tells the sweep which socket the request uses.
func (u *Upstream) roundTripChecked(req *http.Request) (*http.Response, error) {
	var refusal error
	gotConn := func(info httptrace.GotConnInfo) {
		if tlsConn, ok := info.Conn.(*tls.Conn); ok {
			refusal = u.gotConn(req, tlsConn)
		}
	}
	resp, err := u.pools.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{GotConn: gotConn})))
	if early, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		_ = u.check.refused(early, early.UnverifiedCertificates, req.URL.Hostname()) // crypto/tls refused before the verifier was asked
	}
	if err != nil && refusal != nil {
		return nil, refusal
	}
	return resp, err
}

// gotConn is called before a request is written to a connection. If it refuses the upstream, it
// closes the connection.
func (u *Upstream) gotConn(req *http.Request, tlsConn *tls.Conn) error {
	state := tlsConn.ConnectionState()
	c := connOf(&state)
	if c == nil || c.host() != "" {
		return nil
	}
	to := upstream{addressOf(req.Context(), req.URL.Host), cmp.Or(state.ServerName, u.hostOf(req))}
	if state.ServerName == "" && u.hasPeers() {
		j, err := u.check.current("")
		if err == nil {
			err = u.checkHost(j, state.PeerCertificates, to.host)
		}
		if err != nil {
			_ = tlsConn.NetConn().Close() // the upstream may have closed it
			return err
		}
	}
	c.attach(func() *socket { return socketOf(tlsConn, to, u.retire()) })
	return nil
}

// hostOf returns the name that Caddy has crypto/tls verify for a request.
func (u *Upstream) hostOf(req *http.Request) string {
	name := u.template.TLS.ServerName
	if replacer, ok := req.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		name = replacer.ReplaceAll(name, "")
	}
	return cmp.Or(name, req.URL.Hostname())
}

// addressOf returns the address of a request's upstream as the config has it, or else the dialed
// address.
func addressOf(ctx context.Context, dialed string) string {
	if info, ok := reverseproxy.GetDialInfo(ctx); ok && info.Upstream != nil {
		return info.Upstream.Dial
	}
	return dialed
}

func (u *Upstream) followQUIC(h3 *http3.Transport) {
	dial := h3.Dial
	if dial == nil {
		dial = quic.DialAddrEarly
	}
	h3.Dial = func(ctx context.Context, address string, tlsConfig *tls.Config, config *quic.Config) (*quic.Conn, error) {
		dialed, _, _ := net.SplitHostPort(address)
		to := upstream{addressOf(ctx, address), cmp.Or(tlsConfig.ServerName, dialed)}
		tlsConfig = tlsConfig.Clone()
		tlsConfig.VerifyConnection = func(state tls.ConnectionState) error { return u.verify(&state, cmp.Or(state.ServerName, to.host)) }
		q, err := dial(ctx, address, tlsConfig, config)
		if err == nil {
			panics.Go(func() { attachQUIC(q, to, u.retire()) })
		}
		return q, err
	}
}
