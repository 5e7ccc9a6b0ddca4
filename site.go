package certmount

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/discover"
)

const (
	mountDirective = "tls_mount"
	pinPrefix      = "certmount:"
)

func isPin(tag string) bool { return strings.HasPrefix(tag, pinPrefix) }

// parseSiteMounts handles all tls_mount directives of a site at the first of
// them, since together they make one connection policy.
func parseSiteMounts(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	h.Next()
	site, err := siteOf(&h)
	if err != nil {
		return nil, h.WrapErr(err)
	}
	segments := slices.DeleteFunc(slices.Clone(site.Segments), func(s caddyfile.Segment) bool { return s.Directive() != mountDirective })
	switch slices.IndexFunc(segments, func(s caddyfile.Segment) bool { return s[0].File == h.File() && s[0].Line == h.Line() }) {
	case -1:
		return nil, h.Errf("%s must stand directly in a site block", mountDirective)
	case 0:
	default:
		return nil, nil
	}

	mounts := make([]Mount, len(segments))
	for i, segment := range segments {
		if err := mounts[i].parse(caddyfile.NewDispenser(segment)); err != nil {
			return nil, err
		}
	}
	var pins []string // a pin would hide the certificates of a glob
	if !slices.ContainsFunc(mounts, func(m Mount) bool { return discover.IsGlob(m.Path) }) {
		pins = newPins(h, site)
	}

	var values []httpcaddyfile.ConfigValue
	for _, m := range mounts {
		// Sites with the same mount share one entry. The adapter reads it last.
		options, _ := json.Marshal(m) // plain data always encodes
		loader, shared := h.State[pinPrefix+string(options)].(Loader)
		if !shared {
			loader = Loader{m}
			h.State[pinPrefix+string(options)] = loader
			values = append(values, httpcaddyfile.ConfigValue{Class: "tls.cert_loader", Value: loader})
		}
		loader[0].Tags = append(loader[0].Tags, pins...)
	}
	if policy := sitePolicy(h, site, pins); policy != nil {
		values = append(values, httpcaddyfile.ConfigValue{Class: "tls.connection_policy", Value: policy})
	}
	return values, nil
}

// newPins returns the tags that tie a site to its mounts, one for each address.
//
// They are the site's own, since Caddy joins equal policies of neighbouring
// sites, which would part ours from the site's client_auth. And they do not
// depend on the mounts, so a handshake that a reload overtakes finds the new ones.
func newPins(h httpcaddyfile.Helper, site *caddyfile.ServerBlock) (pins []string) {
	for _, address := range site.GetKeysText() {
		pin := pinPrefix + address
		for h.State[pin] != nil { // the same address, with another bind
			pin += "+"
		}
		h.State[pin], pins = true, append(pins, pin)
	}
	return pins
}

// sitePolicy returns the connection policy that a site's mounts need, if any.
// The first policy that matches a handshake decides, so one that Caddy fails
// to merge with the site's own would switch its client_auth off.
func sitePolicy(h httpcaddyfile.Helper, site *caddyfile.ServerBlock, pins []string) *caddytls.ConnectionPolicy {
	ownTLS := slices.ContainsFunc(site.Segments, func(s caddyfile.Segment) bool { return s.Directive() == "tls" })
	var hostless, answersWithoutSNI bool
	for _, key := range site.GetKeysText() {
		address, _ := httpcaddyfile.ParseAddress(key) // Caddy has parsed it before
		host := address.Normalize().Host
		hostless = hostless || host == ""
		answersWithoutSNI = answersWithoutSNI || host != "" && (h.Option("default_sni") == host || h.Option("fallback_sni") == host)
	}

	switch {
	case len(pins) == 0 && (ownTLS || !hostless):
		// Caddy would hoist an empty policy above that of a wildcard.
		return nil
	case len(pins) == 0:
		return new(caddytls.ConnectionPolicy) // it makes the site HTTPS
	case ownTLS && answersWithoutSNI:
		// Caddy gives each policy of such a site a matcher of its own, and so
		// merges none. The global option finds the certificate by name.
		return nil
	}
	return &caddytls.ConnectionPolicy{CertSelection: &caddytls.CustomCertSelectionPolicy{AnyTag: pins}}
}
