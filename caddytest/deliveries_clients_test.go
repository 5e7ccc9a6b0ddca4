package caddytest

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A sighting is the outcome of one handshake. The chain is verified afterwards, as
// crypto/tls does it, so that one handshake stands for clients with different roots.
type sighting struct {
	name  string
	chain []*x509.Certificate
	err   error
	// got is nil for a managed certificate, and for none.
	got *delivery
}

// lookingClient leaves out the post-quantum key exchange, for speed.
func lookingClient(name string) *tls.Config {
	config := Unverified(name)
	config.CurvePreferences = []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384}
	return config
}

func (s *scenario) visit(port string, h *drawnHost) sighting {
	state, err := Handshake("127.0.0.1:"+port, lookingClient(h.name))
	if err != nil {
		return sighting{name: h.name, err: err}
	}
	v := sighting{name: h.name, chain: state.PeerCertificates}
	v.got = s.deliveries[v.serial()]
	return v
}

// visitUntilConnected waits for a certificate that Caddy obtains in the background.
func (s *scenario) visitUntilConnected(port string, h *drawnHost, connects func(sighting) bool) sighting {
	v := s.visit(port, h)
	for deadline := time.Now().Add(patience); !connects(v) && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
		v = s.visit(port, h)
	}
	return v
}

// serial is "none" if the handshake failed.
func (v sighting) serial() string {
	if v.err != nil {
		return "none"
	}
	return v.chain[0].SerialNumber.Text(16)
}

func (v sighting) String() string {
	switch {
	case v.name == "":
		return "no handshake yet"
	case v.err != nil:
		return "no certificate"
	case v.got == nil:
		return "a managed certificate"
	}
	return v.got.String()
}

// verify returns the error of a client that trusts the roots.
func (v sighting) verify(trusted *x509.CertPool) error {
	if v.err != nil {
		return v.err
	}
	options := x509.VerifyOptions{DNSName: v.name, Roots: trusted, Intermediates: x509.NewCertPool()}
	for _, ca := range v.chain[1:] {
		options.Intermediates.AddCert(ca)
	}
	_, err := v.chain[0].Verify(options)
	return err
}

func (d *delivery) String() string {
	if d == nil {
		return "no delivery"
	}
	return fmt.Sprint("serial ", serialOf(d.leaf))
}

func (d *delivery) covers(name string) bool { return d != nil && d.leaf.VerifyHostname(name) == nil }

// verifies reports whether a client with these roots takes the chain now, whatever its names.
func (d *delivery) verifies(trusted *x509.CertPool) bool {
	if verified, known := d.verified[trusted]; known {
		return verified
	}
	_, err := d.leaf.Verify(x509.VerifyOptions{Roots: trusted, Intermediates: pki.Pool(d.cas...)})
	d.verified[trusted] = err == nil
	return err == nil
}

// worksFor reports whether a client of the host would connect if it got this delivery.
func (d *delivery) worksFor(h *drawnHost, trusted *x509.CertPool) bool {
	return d.covers(h.name) && !d.unusable && d.keyFits(h.site) && d.verifies(trusted)
}

func (d *delivery) keyMisfits(site *drawnSite) bool { return !d.keyFits(site) }

// keyFits reports whether plain crypto/tls, with a site's TLS options, completes
// a handshake with the delivery's key.
func (d *delivery) keyFits(site *drawnSite) bool {
	if fits, known := d.fits[site]; known {
		return fits
	}
	options := site.options
	listener := pki.Must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		Certificates: []tls.Certificate{d.leaf.TLS()},
		MinVersion:   options.min, MaxVersion: options.max, CipherSuites: options.suites, CurvePreferences: options.curves,
	}))
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			_ = conn.(*tls.Conn).Handshake() // the client judges
		}
	}()
	_, err := Handshake(listener.Addr().String(), lookingClient(""))
	d.fits[site] = err == nil
	return err == nil
}
