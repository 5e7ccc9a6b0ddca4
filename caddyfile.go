package certmount

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// parse reads a tls_mount directive. Syntax:
//
//	tls_mount <path> [<key file>] {
//		<options of the transport's identity block>
//		hosts           <hosts...>
//		tags            <tags...>
//		remove_after    <duration>
//		exclusive_names
//		bootstrap
//		persist
//	}
func (m *Mount) parse(d *caddyfile.Dispenser) error {
	d.Next()
	directive := *d
	if err := m.parseFiles(d); err != nil {
		return err
	}
	err := parseBlock(d, m.parsers(), misplacedTLSOptions(), parsers{
		"hosts":           list(&m.Hosts),
		"tags":            list(&m.Tags),
		"remove_after":    duration(&m.RemoveAfter),
		"exclusive_names": flag(&m.ExclusiveNames),
		"bootstrap":       flag(&m.Bootstrap),
		"persist":         flag(&m.Persist),
	})
	if err != nil {
		return err
	}
	if err := resolve.Validate(m.options()); err != nil {
		return directive.WrapErr(err)
	}
	return nil
}

// misplacedTLSOptions rejects the options of the tls directive with a helpful error. They end up
// here when someone renames tls to tls_mount and keeps its block.
func misplacedTLSOptions() parsers {
	o := make(parsers)
	for _, name := range slices.Concat(automationOptions, []string{"alpn", "ciphers", "client_auth", "curves", "insecure_secrets_log", "protocols"}) {
		o[name] = func(d *caddyfile.Dispenser) error {
			return d.Errf("%s is an option of tls, not of tls_mount; put it in a separate block in the site: tls { %s ... }", name, name)
		}
	}
	return o
}

// parseFiles reads a path, or a certificate and a key as the tls directive does.
func (m *PairMount) parseFiles(d *caddyfile.Dispenser) error {
	args := d.RemainingArgs()
	if len(args) == 0 || len(args) > 2 || slices.Contains(args, "") {
		return d.ArgErr()
	}
	m.Path = args[0]
	if len(args) == 1 {
		return nil
	}
	m.Literal = true
	// A key given as an argument is relative to the working directory, as it is for tls. The Key
	// field is relative to the certificate's directory, so make the path absolute.
	m.Key = args[1]
	if !filepath.IsAbs(m.Key) && !strings.HasPrefix(m.Key, "{") {
		m.Key = "{system.wd}/" + m.Key
	}
	return nil
}

// parsers maps an option's name to its parser. A parser is called with the dispenser on that name.
type parsers map[string]func(*caddyfile.Dispenser) error

func (m *PairMount) parsers() parsers {
	o := m.Timing.parsers()
	o["certificate"], o["key"], o["password_file"] = text(&m.Certificate), text(&m.Key), text(&m.PasswordFile)
	o["chain"] = text(&m.Chain)
	o["names"] = list(&m.Names)
	o["trust"] = func(d *caddyfile.Dispenser) error {
		if m.Trust != nil {
			return d.Errf("trust is given twice")
		}
		m.Trust = new(UpstreamTrust)
		m.Trust.addPaths(d.RemainingArgs())
		err := parseBlock(d, m.Trust.parsers(), parsers{"system_roots": flag(&m.Trust.SystemRoots)})
		if err == nil && m.Trust.Path == "" && !m.Trust.SystemRoots {
			return d.Err("trust needs a path, or system_roots")
		}
		return err
	}
	o["allow"] = func(d *caddyfile.Dispenser) error {
		if err := list(&m.Allow)(d); err != nil {
			return err
		}
		for _, reason := range m.Allow {
			if err := fault.Reason(reason).CheckAllowable(); err != nil {
				return d.WrapErr(err)
			}
		}
		return nil
	}
	return o
}

func (t *Timing) parsers() parsers {
	return parsers{"poll_interval": duration(&t.PollInterval), "poll_only": flag(&t.PollOnly), "settle": duration(&t.Settle)}
}

func parseBlock(d *caddyfile.Dispenser, sets ...parsers) error {
	for nesting := d.Nesting(); d.NextBlock(nesting); {
		i := slices.IndexFunc(sets, func(set parsers) bool { return set[d.Val()] != nil })
		if i < 0 {
			return d.Errf("unknown option %q", d.Val())
		}
		if err := sets[i][d.Val()](d); err != nil {
			return err
		}
	}
	return nil
}

func text(target *string) func(*caddyfile.Dispenser) error {
	return func(d *caddyfile.Dispenser) error {
		if *target != "" {
			return d.Errf("%s is given twice", d.Val())
		}
		if !d.AllArgs(target) || *target == "" {
			return d.ArgErr()
		}
		return nil
	}
}

func list(target *[]string) func(*caddyfile.Dispenser) error {
	return func(d *caddyfile.Dispenser) error {
		values := d.RemainingArgs()
		if len(values) == 0 {
			return d.ArgErr()
		}
		*target = append(*target, values...)
		return nil
	}
}

func flag(target *bool) func(*caddyfile.Dispenser) error {
	return func(d *caddyfile.Dispenser) error {
		if d.NextArg() {
			return d.ArgErr()
		}
		*target = true
		return nil
	}
}

func duration(target *caddy.Duration) func(*caddyfile.Dispenser) error {
	return func(d *caddyfile.Dispenser) error {
		option, value := d.Val(), ""
		if *target != 0 {
			return d.Errf("%s is given twice", option)
		}
		if !d.AllArgs(&value) {
			return d.ArgErr()
		}
		parsed, err := caddy.ParseDuration(value)
		if err != nil || parsed <= 0 {
			return d.Errf("%s needs a positive duration, such as 10s, not %q", option, value)
		}
		*target = caddy.Duration(parsed)
		return nil
	}
}

// parseReady sets up the handler from Caddyfile tokens. Syntax:
//
//	tls_mount_ready [<matcher>] {
//		tags <tags...>
//	}
func parseReady(h httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	if h.Next(); h.NextArg() {
		return nil, h.ArgErr()
	}
	handler := new(admin.ReadyHandler)
	return handler, parseBlock(h.Dispenser, parsers{"tags": list(&handler.Tags)})
}
