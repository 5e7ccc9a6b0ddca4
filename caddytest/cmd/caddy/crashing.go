package main

import (
	"context"
	"crypto/x509"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

func init() {
	caddy.RegisterModule(crashingHandler{})
	caddy.RegisterModule(crashingVerifier{})
}

// provoked is the value of each panic that a test asks for.
const provoked = "provoked by a test"

// crashingHandler panics at every event.
type crashingHandler struct{}

func (crashingHandler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "events.handlers.crashing", New: func() caddy.Module { return new(crashingHandler) }}
}

func (*crashingHandler) UnmarshalCaddyfile(*caddyfile.Dispenser) error { return nil }

func (*crashingHandler) Handle(context.Context, caddy.Event) error { panic(provoked) }

// crashingVerifier panics for the clients that notUnder refuses.
type crashingVerifier struct{ notUnder }

func (crashingVerifier) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "tls.client_auth.verifier.crashing_under", New: func() caddy.Module { return new(crashingVerifier) }}
}

//nolint:unparam // the interface needs the result
func (v *crashingVerifier) VerifyClientCertificate(sent [][]byte, chains [][]*x509.Certificate) error {
	if v.notUnder.VerifyClientCertificate(sent, chains) != nil {
		panic(provoked)
	}
	return nil
}
