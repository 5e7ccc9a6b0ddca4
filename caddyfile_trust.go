package certmount

import (
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
)

// UnmarshalCaddyfile sets up the verifier from Caddyfile tokens. Syntax:
//
//	verifier mount <path> {
//		bundle        <file or glob>
//		crl           <file or glob>
//		peers         <patterns...>
//		allow         wrong_usage
//		require_crl
//		poll_interval <duration>
//		poll_only
//		settle        <duration>
//	}
func (v *Verifier) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	return parseMount(d, &v.Path, v.parsers(), v.peerParsers())
}

// parseHandler sets up the handler from Caddyfile tokens. Syntax:
//
//	tls_mount_verify [<matcher>] <path> {
//		<options of the verifier>
//		close_streams
//	}
func parseHandler(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	var matcher caddy.ModuleMap
	if h.CountRemainingArgs() > 1 { // a lone argument is the path
		var err error
		if matcher, err = h.ExtractMatcherSet(); err != nil {
			return nil, err
		}
		h.Next() // that went back to the start
	}
	handler := new(Handler)
	if err := parseMount(h.Dispenser, &handler.Path, handler.parsers(), handler.peerParsers(), parsers{"close_streams": flag(&handler.CloseStreams)}); err != nil {
		return nil, err
	}
	return h.NewRoute(matcher, handler), nil
}

// UnmarshalCaddyfile sets up the transport from Caddyfile tokens. Syntax:
//
//	transport mount {
//		trust <path> {
//			<options of the verifier>
//			system_roots
//		}
//		identity <path> {
//			certificate   <file>
//			key           <file>
//			password_file <file>
//			names         <names...>
//			allow         <reasons...>
//			poll_interval <duration>
//			poll_only
//			settle        <duration>
//		}
//		<options of transport http>
//	}
func (t *Transport) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	name := d.Token()
	if d.NextArg() {
		return d.ArgErr()
	}
	var others []caddyfile.Token
	for d.NextBlock(0) {
		var err error
		switch option := d.Val(); {
		case option == "trust" && t.Trust == nil:
			t.Trust = new(UpstreamTrust)
			err = parseMount(d, &t.Trust.Path, t.Trust.parsers(), t.Trust.peerParsers(), parsers{"system_roots": flag(&t.Trust.SystemRoots)})
		case option == "identity" && t.Identity == nil:
			t.Identity = new(PairMount)
			err = parseMount(d, &t.Identity.Path, t.Identity.parsers())
		case option == "trust", option == "identity":
			err = d.Errf("%s is given twice", option)
		default:
			others = append(others, d.NextSegment()...)
		}
		if err != nil {
			return err
		}
	}

	if len(others) > 0 {
		opening, closing := name, d.Token()
		opening.Text = "{"
		block := slices.Concat([]caddyfile.Token{name, opening}, others, []caddyfile.Token{closing})
		if err := t.HTTPTransport.UnmarshalCaddyfile(caddyfile.NewDispenser(block)); err != nil {
			return err
		}
	}
	t.enableTLS()
	if err := t.validate(); err != nil {
		return d.WrapErr(err)
	}
	return nil
}

func (m *TrustMount) parsers() parsers {
	o := m.Timing.parsers()
	o["bundle"], o["crl"] = text(&m.Bundle), text(&m.CRL)
	return o
}

func (r *PeerRules) peerParsers() parsers {
	return parsers{"peers": list(&r.Peers), "allow": list(&r.Allow), "require_crl": flag(&r.RequireCRL)}
}

// Interface guards
var (
	_ caddyfile.Unmarshaler = (*Verifier)(nil)
	_ caddyfile.Unmarshaler = (*Transport)(nil)
)
