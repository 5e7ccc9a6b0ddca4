package certmount

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
)

const mountDirective = "tls_mount"

// adapterState is what the sites of one Caddyfile share.
type adapterState struct {
	// loaders lets sites with the same mount share one entry, which the adapter reads last.
	loaders     map[string]Loader
	directories sharedDirectories
	lastSite    *caddyfile.Token // its first tls_mount
}

func stateOf(h httpcaddyfile.Helper) *adapterState {
	if h.State[mountDirective] == nil {
		h.State[mountDirective] = &adapterState{loaders: make(map[string]Loader), directories: make(sharedDirectories)}
	}
	return h.State[mountDirective].(*adapterState)
}

// parseSiteMounts handles all tls_mount directives of a site at the first of
// them, since together they make one handler.
func parseSiteMounts(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	block, err := private.SiteBlock(&h)
	if err != nil {
		return nil, h.WrapErr(err)
	}
	segments := segmentsOf(block, mountDirective)
	if !slices.ContainsFunc(segments, func(s caddyfile.Segment) bool { return s[0].File == h.File() && s[0].Line == h.Line() }) {
		return nil, h.Errf("%s must stand directly in a site block", mountDirective)
	}
	state := stateOf(h)
	if state.lastSite == &segments[0][0] {
		return nil, nil
	}
	state.lastSite = &segments[0][0]

	var (
		values  []httpcaddyfile.ConfigValue
		handler site.Handler
	)
	addresses, loaders := addressesOf(h, block), state.loaders
	for _, segment := range segments {
		var m Mount
		if err := m.parse(caddyfile.NewDispenser(segment)); err != nil {
			return nil, err
		}
		options, _ := json.Marshal(m) // plain data always encodes
		if loaders[string(options)] != nil && state.directories.picksByHost(m) {
			options = fmt.Append(options, addresses.hosts)
		}
		loader := loaders[string(options)]
		if loader == nil {
			m.Tags = append(m.Tags, site.TagPrefix+strconv.Itoa(len(loaders)))
			loader = Loader{m}
			loaders[string(options)] = loader
			values = append(values, httpcaddyfile.ConfigValue{Class: "tls.cert_loader", Value: loader})
		}
		tag := loader[0].Tags[len(loader[0].Tags)-1]
		if slices.Contains(handler.Tags, tag) {
			continue
		}
		handler.Tags = append(handler.Tags, tag)
		if len(m.Hosts) == 0 {
			loader[0].Hosts = append(loader[0].Hosts, addresses.hosts...)
		}
	}
	if policy := sitePolicy(block, addresses, &handler); policy != nil {
		values = append(values, httpcaddyfile.ConfigValue{Class: "tls.connection_policy", Value: policy})
	}
	return append(values, h.NewRoute(nil, handler)...), nil
}

func segmentsOf(block *caddyfile.ServerBlock, directive string) []caddyfile.Segment {
	return slices.DeleteFunc(slices.Clone(block.Segments), func(s caddyfile.Segment) bool { return s.Directive() != directive })
}

type siteAddresses struct {
	hosts               []string // of the HTTPS addresses
	hostless, plaintext bool     // whether any address is so
}

func addressesOf(h httpcaddyfile.Helper, block *caddyfile.ServerBlock) (a siteAddresses) {
	httpPort, ok := h.Option("http_port").(int)
	if !ok {
		httpPort = caddyhttp.DefaultHTTPPort
	}
	for _, key := range block.GetKeysText() {
		address, _ := httpcaddyfile.ParseAddress(key) // Caddy reports the error
		switch address = address.Normalize(); {
		case address.Scheme == "http" || address.Port == strconv.Itoa(httpPort):
			a.plaintext = true
		case address.Host == "":
			a.hostless = true
		default:
			a.hosts = append(a.hosts, address.Host)
		}
	}
	return a
}

// sitePolicy returns the connection policy that `tls <cert> <key>` would give the
// site, so that it does not fall under a neighbour's client_auth or TLS options.
//
// The adapter drops a policy with no settings, so this one has the tags as a
// marker, which the handler removes. A site whose own policy has settings gets
// none: the first policy that matches decides, and the adapter may not merge two.
func sitePolicy(block *caddyfile.ServerBlock, a siteAddresses, handler *site.Handler) *caddytls.ConnectionPolicy {
	switch own := segmentsOf(block, "tls"); {
	case slices.ContainsFunc(own, hasPolicySettings):
		return nil
	case !a.plaintext:
		return &caddytls.ConnectionPolicy{CertSelection: &caddytls.CustomCertSelectionPolicy{AnyTag: handler.Tags}}
	case a.hostless && len(own) == 0:
		// Caddy refuses a marker on an HTTP address. This still makes the others HTTPS.
		return new(caddytls.ConnectionPolicy)
	}
	handler.OwnPolicy = a.hosts
	return nil
}

// automationOptions are those of the tls directive that say how certificates are obtained.
var automationOptions = []string{
	"ca", "ca_root", "dns", "dns_challenge_override_domain", "dns_ttl", "eab", "force_automate", "get_certificate", "issuer", "key_type", "load",
	"on_demand", "propagation_delay", "propagation_timeout", "renewal_window_ratio", "resolvers", "reuse_private_keys",
}

// hasPolicySettings reports whether a tls directive sets more than how certificates
// are obtained. An option that is not known counts, so that no marker hides it.
func hasPolicySettings(tls caddyfile.Segment) bool {
	d := caddyfile.NewDispenser(tls)
	if d.Next(); len(d.RemainingArgs()) == 2 { // a certificate and its key
		return true
	}
	for d.NextBlock(0) {
		if !slices.Contains(automationOptions, d.Val()) {
			return true
		}
		d.NextSegment()
	}
	return false
}

// sharedDirectories remembers, of the paths that several sites of a Caddyfile
// mount, whether they hold several pairs.
type sharedDirectories map[string]bool

// picksByHost reports whether each site's hosts pick its own pair from the
// mount's directory, as from lego's. Such sites cannot share one mount.
func (d sharedDirectories) picksByHost(m Mount) bool {
	if len(m.Names)+len(m.Hosts) > 0 || m.Certificate+m.Key != "" || resolve.Path(&m.Path) != nil {
		return false
	}
	if _, known := d[m.Path]; !known {
		answer := make(chan bool, 1)
		go func() { answer <- layout.HasSeveralPairs(m.Path) }()
		select {
		case d[m.Path] = <-answer:
		case <-time.After(time.Second): // a volume that hangs must not hang a reload
			d[m.Path] = true // sharing only saves work
		}
	}
	return d[m.Path]
}
