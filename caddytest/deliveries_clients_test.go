package caddytest

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// verifyingClient leaves out the post-quantum key exchange, for speed.
func verifyingClient(name string, roots *x509.CertPool) *tls.Config {
	return &tls.Config{ServerName: name, RootCAs: roots, CurvePreferences: []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384}}
}

// worksFor is the oracle: it serves the delivery from plain crypto/tls, with a
// site's TLS options, to a verifying client.
func (d *delivery) worksFor(h *drawnHost, roots *x509.CertPool) bool {
	if !d.covers(h) {
		return false
	}
	pair, options := tls.Certificate{Certificate: [][]byte{d.leaf.Raw}, PrivateKey: d.key.Key}, h.site.options
	for _, ca := range d.cas {
		pair.Certificate = append(pair.Certificate, ca.Raw)
	}
	listener := pki.Must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		Certificates: []tls.Certificate{pair},
		MinVersion:   options.min, MaxVersion: options.max, CipherSuites: options.suites, CurvePreferences: options.curves,
	}))
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			_ = conn.(*tls.Conn).Handshake() // the client judges
		}
	}()
	_, err := Handshake(listener.Addr().String(), verifyingClient(h.name, roots))
	return err == nil
}

func (d *delivery) covers(h *drawnHost) bool { return d != nil && d.leaf.VerifyHostname(h.name) == nil }

func (d *delivery) isFrom(root *pki.Cert) bool {
	top := d.leaf
	for top.Parent != nil {
		top = top.Parent
	}
	return top == root
}

// verifies reports whether the chain leads to a root that Caddy knows, whatever its names.
func (d *delivery) verifies() bool {
	_, err := d.leaf.Verify(x509.VerifyOptions{Roots: d.knownRoots(), Intermediates: pki.Pool(d.cas...)})
	return err == nil
}

// reach counts the leaf's intermediates that are delivered, up to the first gap.
// Above the leaf's issuer, one that is out of date is a gap.
func (d *delivery) reach() (n int) {
	for ca, now := d.leaf.Parent, time.Now(); ca != nil && ca.Parent != nil; ca, n = ca.Parent, n+1 {
		if !slices.ContainsFunc(d.cas, func(c *pki.Cert) bool {
			return bytes.Equal(c.RawSubjectPublicKeyInfo, ca.RawSubjectPublicKeyInfo) && (n == 0 || now.After(c.NotBefore) && now.Before(c.NotAfter))
		}) {
			break
		}
	}
	return n
}

// knownRoots are those that Caddy knows of: the mount's trust, or the system's.
func (d *delivery) knownRoots() *x509.CertPool {
	if d != nil && d.slot.site.trusted {
		return pki.Pool(d.slot.site.root)
	}
	return roots
}

// clientRoots are what the clients of a delivery's mount trust. For a private
// PKI with no trust that is the CA at which the delivered chain ends, or at which
// the last good one of the same issuer did. Caddy can know nothing of that CA,
// so it stands in with no limits of its own.
func (d *delivery) clientRoots() *x509.CertPool {
	if d == nil || d.slot.site.trusted || d.slot.verified {
		return d.knownRoots()
	}
	if d.leaf.Parent == nil {
		return pki.Pool(d.leaf)
	}
	reach, anchor := d.reach(), d.leaf.Parent
	if last := d.slot.lastGood; last != nil && last.leaf.Parent == anchor {
		reach = max(reach, last.reach())
	}
	for range reach {
		anchor = anchor.Parent
	}
	return pki.Pool(pki.NewCA(anchor.Subject.CommonName, pki.Key(anchor.Key)))
}

// connect makes a verifying handshake with Caddy. What the client trusts depends
// on whose certificate it gets, so it comes again if that is not the last one seen.
// The delivery is nil for a managed certificate, and for none.
func (s *scenario) connect(h *drawnHost, rootsFor func(*delivery) *x509.CertPool) (*delivery, error) {
	for {
		state, err := Handshake("127.0.0.1:"+s.port, verifyingClient(h.name, rootsFor(h.seen)))
		if refusal, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			state.PeerCertificates = refusal.UnverifiedCertificates
		} else if err != nil {
			return nil, err
		}
		got := s.deliveries[state.PeerCertificates[0].SerialNumber.Text(16)]
		if got == h.seen {
			return got, err
		}
		h.seen = got
	}
}
