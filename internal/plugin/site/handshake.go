package site

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

type getCertificate func(*tls.ClientHelloInfo) (*tls.Certificate, error)

// wrap puts the mounts of a handshake's site ahead of Caddy's own lookup.
func (s *serverSites) wrap(p *caddytls.ConnectionPolicy, askCaddy getCertificate) getCertificate {
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		if slices.Equal(hello.SupportedProtos, []string{"acme-tls/1"}) {
			return askCaddy(hello)
		}
		return s.certificate(p, hello, askCaddy)
	}
}

func (s *serverSites) certificate(p *caddytls.ConnectionPolicy, hello *tls.ClientHelloInfo, askCaddy getCertificate) (*tls.Certificate, error) {
	sites, name := s.lookup(make([]*site, 0, 3), hello, p)
	supports := func(cert *tls.Certificate) bool {
		anyName := *hello
		anyName.ServerName = ""
		return anyName.SupportsCertificate(cert) == nil || supportsCurve(p, hello, cert)
	}
	var (
		served   *mount.Served
		givesWay bool
	)
	if len(sites) > 0 {
		served, givesWay = sites[0].choose(name, supports)
		// A policy with a selection belongs to a site that has `tls <cert> <key>` too.
		if served == nil && !sites[0].hasGlob && p.CertSelection == nil {
			served = sites[0].fixed(supports)
		}
	}
	if served != nil && !givesWay && !s.announce {
		return served.Certificate(), nil
	}

	cert, err := askCaddy(hello)
	found := err == nil && len(cert.Certificate) > 0
	if found && len(sites) > 0 && p.CertSelection == nil {
		cert = sites[0].index.passOverBroken(cert, name, supports)
	}
	isBetter := found && givesWay && sites[0].prefers(cert, name, served) && (supports(cert) || !supports(&served.Pair.TLS))
	switch {
	case errors.Is(err, caddy.ErrEventAborted), found && served == nil, isBetter:
		return cert, err
	case served == nil:
		served = s.lastResort(sites, name, p, supports)
	}
	if served != nil {
		return served.Certificate(), nil
	}
	if next := s.successor(); next != nil {
		return next.certificate(p, hello, askCaddy)
	}
	return cert, err
}

// successor returns the sites at the same address, once this config has been replaced.
// A handshake that began under it may find that its globs have closed.
func (s *serverSites) successor() *serverSites {
	if s.index.config == nil || s.index.config.Running.Err() == nil {
		return nil
	}
	for server, next := range scope.Value[index](s.index.config.Successor()).servers {
		if slices.ContainsFunc(server.Listen, func(address string) bool { return slices.Contains(s.listen, address) }) {
			return next
		}
	}
	return nil
}

// supportsCurve is for an ECDSA key whose curve the policy leaves out of the key
// exchange. SupportsCertificate refuses that in TLS 1.2, and a handshake does not.
func supportsCurve(p *caddytls.ConnectionPolicy, hello *tls.ClientHelloInfo, cert *tls.Certificate) bool {
	if len(p.Curves) == 0 || cert.Leaf == nil || cert.Leaf.PublicKeyAlgorithm != x509.ECDSA || !keysOf(p, 0).ecdsa {
		return false
	}
	client := tls.ClientHelloInfo{
		CipherSuites: hello.CipherSuites, SupportedCurves: hello.SupportedCurves, SupportedPoints: hello.SupportedPoints,
		SignatureSchemes: hello.SignatureSchemes, SupportedVersions: []uint16{tls.VersionTLS12},
	}
	return client.SupportsCertificate(cert) == nil
}

// lastResort is for a name that neither its site nor Caddy has a certificate for.
// The closest site with a mount is then the default.
func (s *serverSites) lastResort(sites []*site, name string, p *caddytls.ConnectionPolicy, supports supportsFunc) *mount.Served {
	if fallback := policy.Normal(p.FallbackSNI); fallback != "" && s.closest(fallback) != nil {
		if served, _ := s.closest(fallback).choose(fallback, supports); served != nil {
			return served
		}
	}
	for _, further := range sites {
		if served, _ := further.choose(name, supports); served != nil && !served.IsUnverifiedTenant() {
			return served
		}
		if served := further.fixed(supports); served != nil {
			return served
		}
	}
	return nil
}
