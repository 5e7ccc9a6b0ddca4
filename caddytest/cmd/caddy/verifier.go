package main

import (
	"crypto/x509"
	"errors"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

func init() { caddy.RegisterModule(notUnder{}) }

// notUnder is a verifier that reads only the verified chains, and refuses those with a certain CA.
type notUnder struct {
	CA string `json:"ca"`
}

func (notUnder) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "tls.client_auth.verifier.not_under", New: func() caddy.Module { return new(notUnder) }}
}

func (v *notUnder) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); !d.AllArgs(&v.CA) {
		return d.ArgErr()
	}
	return nil
}

func (v *notUnder) VerifyClientCertificate(_ [][]byte, chains [][]*x509.Certificate) error {
	for _, chain := range chains {
		if chain[len(chain)-1].Subject.CommonName == v.CA {
			return errors.New("the chain ends at " + v.CA)
		}
	}
	return nil
}
