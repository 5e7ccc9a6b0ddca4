package certmount

import (
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
)

// UnmarshalCaddyfile sets up the verifier from Caddyfile tokens. Syntax:
//
//	verifier mount <paths...> {
//		bundle           <file or glob>
//		crl              <file or glob>
//		peers            <patterns...>
//		peers_file       <file>
//		deny             <patterns...>
//		deny_file        <file>
//		allow            wrong_usage
//		require_crl
//		keep_removed_cas <duration>
//		per_host
//		poll_interval    <duration>
//		poll_only
//		settle           <duration>
//	}
func (v *Verifier) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	return v.parse(d, v.peerParsers(), parsers{"per_host": flag(&v.PerHost)})
}

// parseHandler sets up the handler from Caddyfile tokens. Syntax:
//
//	tls_mount_verify [<matcher>] <paths...> {
//		<options of the verifier, except per_host>
//		close_streams
//	}
func parseHandler(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	handler := new(Handler)
	var matcher caddy.ModuleMap
	if h.CountRemainingArgs() > 1 { // a lone argument is the path
		h.NextArg()
		first := h.Val()
		h.Prev()
		if first != "*" && first != "/*" {
			handler.FirstArgument = first
		}
		// Caddy would take any absolute path for a matcher, and leave other requests unchecked.
		if strings.HasPrefix(first, "@") || strings.HasSuffix(first, "*") {
			var err error
			if matcher, err = h.ExtractMatcherSet(); err != nil {
				return nil, err
			}
			h.Next() // ExtractMatcherSet has rewound the dispenser
		}
	}
	if err := handler.parse(h.Dispenser, handler.peerParsers(), parsers{"close_streams": flag(&handler.CloseStreams)}); err != nil {
		return nil, err
	}
	return h.NewRoute(matcher, handler), nil
}

// UnmarshalCaddyfile sets up the transport from Caddyfile tokens. Syntax:
//
//	transport mount {
//		trust <paths...> {
//			<options of the verifier, except per_host>
//			system_roots
//		}
//		identity <path> [<key file>] {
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
			err = t.Trust.parse(d, t.Trust.peerParsers(), parsers{"system_roots": flag(&t.Trust.SystemRoots)})
		case option == "identity" && t.Identity == nil:
			t.Identity = new(PairMount)
			if err = t.Identity.parseFiles(d); err == nil {
				err = parseBlock(d, t.Identity.parsers())
			}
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

// parse reads the paths and a block of options.
func (m *TrustMount) parse(d *caddyfile.Dispenser, more ...parsers) error {
	m.addPaths(d.RemainingArgs())
	missing := d.ArgErr()
	if err := parseBlock(d, append(more, m.parsers())...); err != nil || m.Path != "" && !slices.Contains(m.MorePaths, "") {
		return err
	}
	return missing
}

func (m *TrustMount) addPaths(paths []string) {
	if m.Path == "" && len(paths) > 0 {
		m.Path, paths = paths[0], paths[1:]
	}
	m.MorePaths = append(m.MorePaths, paths...)
}

func (m *TrustMount) parsers() parsers {
	o := m.Timing.parsers()
	o["pem_file"] = func(d *caddyfile.Dispenser) error { // as in trust_pool file
		var paths []string
		err := list(&paths)(d)
		m.addPaths(paths)
		return err
	}
	o["bundle"], o["crl"] = text(&m.Bundle), text(&m.CRL)
	return o
}

func (r *PeerRules) peerParsers() parsers {
	return parsers{
		"peers": list(&r.Peers), "peers_file": text(&r.PeersFile), "deny": list(&r.Deny), "deny_file": text(&r.DenyFile),
		"allow": list(&r.Allow), "require_crl": flag(&r.RequireCRL), "keep_removed_cas": duration(&r.KeepRemovedCAs),
	}
}

// Interface guards
var (
	_ caddyfile.Unmarshaler = (*Verifier)(nil)
	_ caddyfile.Unmarshaler = (*Transport)(nil)
)
