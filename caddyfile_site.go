package certmount

import (
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
)

const mountDirective = "tls_mount"

// adapterState is what the sites of one Caddyfile share.
type adapterState struct {
	// first maps a set of options, as JSON, to the first loader entry with those options. Caddy
	// encodes the entries after it has parsed all sites, so later sites can still change them.
	first    map[string]Loader
	entries  int              // how many entries have been made
	lastSite *caddyfile.Token // the first tls_mount of the site that was parsed last
}

func stateOf(h httpcaddyfile.Helper) *adapterState {
	if h.State[mountDirective] == nil {
		h.State[mountDirective] = &adapterState{first: make(map[string]Loader)}
	}
	return h.State[mountDirective].(*adapterState)
}

// parseSiteMounts is called for each tls_mount directive. The directives of a site share one
// handler, so the first call parses them all and the later calls return nothing.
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
		// markers are the same for sites with the same mounts, so that the adapter
		// joins their connection policies as it does for tls.
		markers []string
	)
	addresses := addressesOf(h, block)
	for _, segment := range segments {
		var m Mount
		if err := m.parse(caddyfile.NewDispenser(segment)); err != nil {
			return nil, err
		}
		options := m.optionsJSON()
		first := state.first[options]
		switch {
		case first != nil && slices.Contains(markers, first[0].siteTag()):
			continue // the site repeats a mount
		case first != nil && !m.hostsMayPickPair():
			if len(m.Hosts) == 0 {
				first[0].Hosts = append(first[0].Hosts, addresses.hosts...)
			}
			handler.Tags = append(handler.Tags, first[0].siteTag())
		default:
			loader := state.addEntry(m, options, addresses.hosts)
			values = append(values, httpcaddyfile.ConfigValue{Class: "tls.cert_loader", Value: loader})
			handler.Tags = append(handler.Tags, loader[0].siteTag())
		}
		markers = append(markers, state.first[options][0].siteTag())
	}
	if policy := sitePolicy(block, addresses, &handler, markers); policy != nil {
		values = append(values, httpcaddyfile.ConfigValue{Class: "tls.connection_policy", Value: policy})
	}
	return append(values, h.NewRoute(nil, handler)...), nil
}

// addEntry returns a new loader entry for a site's mount. If an earlier entry has the same
// options, both get the same Merge value. Whether they can really be one mount depends on the
// files, so [Loader.merged] decides that when the config is loaded.
func (s *adapterState) addEntry(m Mount, options string, siteHosts []string) Loader {
	m.Tags = append(m.Tags, site.TagPrefix+strconv.Itoa(s.entries))
	s.entries++
	if len(m.Hosts) == 0 {
		m.Hosts = siteHosts
	}
	loader := Loader{m}
	if first := s.first[options]; first == nil {
		s.first[options] = loader
	} else {
		first[0].Merge, loader[0].Merge = first[0].siteTag(), first[0].siteTag()
	}
	return loader
}

// hostsMayPickPair reports whether the site's hosts would choose the certificate if the directory
// held several, as lego's directory does.
func (m Mount) hostsMayPickPair() bool {
	namesThePair := len(m.Names) > 0 || len(m.Hosts) > 0 || m.Certificate != "" || m.Key != ""
	return !namesThePair && !mount.IsSurelyGlob(m.Path)
}

// siteTag returns the tag that addEntry gave to the mount.
func (m Mount) siteTag() string { return m.Tags[len(m.Tags)-1] }

func segmentsOf(block *caddyfile.ServerBlock, directive string) []caddyfile.Segment {
	return slices.DeleteFunc(slices.Clone(block.Segments), func(s caddyfile.Segment) bool { return s.Directive() != directive })
}

type siteAddresses struct {
	hosts     []string // of the HTTPS addresses
	hostless  bool     // some HTTPS address has no host
	plaintext bool     // some address is plain HTTP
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

// sitePolicy returns the connection policy that `tls <cert> <key>` would give the site, so that
// another site's client_auth or TLS options do not apply to it.
//
// The adapter drops a policy with no settings, so this policy carries the tags as a marker, which
// the handler removes later. If the site's own tls directive has policy settings, sitePolicy
// returns nil: only the first matching policy applies, and the adapter may not merge the two.
func sitePolicy(block *caddyfile.ServerBlock, a siteAddresses, handler *site.Handler, markers []string) *caddytls.ConnectionPolicy {
	switch own := segmentsOf(block, "tls"); {
	case slices.ContainsFunc(own, hasPolicySettings):
		return nil
	case !a.plaintext:
		return &caddytls.ConnectionPolicy{CertSelection: &caddytls.CustomCertSelectionPolicy{AnyTag: markers}}
	case a.hostless && len(own) == 0:
		// Caddy refuses a marker on an HTTP address. An empty policy still turns on HTTPS for the
		// site's other addresses.
		return new(caddytls.ConnectionPolicy)
	}
	handler.OwnPolicy = a.hosts
	return nil
}

// automationOptions are the options of the tls directive that say how certificates are obtained.
var automationOptions = []string{
	"ca", "ca_root", "dns", "dns_challenge_override_domain", "dns_ttl", "eab", "force_automate", "get_certificate", "issuer", "key_type", "load",
	"on_demand", "propagation_delay", "propagation_timeout", "renewal_window_ratio", "resolvers", "reuse_private_keys",
}

// hasPolicySettings reports whether a tls directive sets more than how certificates are obtained.
// An unknown option counts as a setting, so that the marker policy never overrides it.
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
