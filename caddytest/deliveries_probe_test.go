package caddytest

import (
	"net/http"
	"slices"
	"strings"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// probeSite has a readiness probe for the mounts of each site, at the site's tag.
func (b *batch) probeSite() string {
	var probes []string
	for _, s := range b.cases {
		for _, site := range s.sites {
			if !site.managed() {
				probes = append(probes, "tls_mount_ready /"+site.tag+" {\ntags "+site.tag+"\n}")
			}
		}
	}
	return "http://:" + b.probePort + " {\n" + strings.Join(probes, "\n") + "\nrespond 404\n}\n"
}

func (b *batch) judgeProbes() {
	client := &http.Client{Timeout: patience, Transport: new(http.Transport)}
	defer client.CloseIdleConnections()
	for _, s := range b.cases {
		for _, site := range s.sites {
			if site.managed() || !s.mustBeReady(site) {
				continue
			}
			s.batch.counts["probes that must pass"]++
			response, err := client.Get("http://127.0.0.1:" + b.probePort + "/" + site.tag)
			pki.Check(err)
			pki.Check(response.Body.Close())
			if response.StatusCode != http.StatusOK {
				s.fail("every client of %s connects and no mount has a fault, and the probe answers %d", site.tag, response.StatusCode)
			}
		}
	}
}

// mustBeReady reports whether a site's files have no fault and all its clients connect.
// Those clients trust the chain that they get, so a doubt does not stop them.
func (s *scenario) mustBeReady(site *drawnSite) bool {
	if slices.ContainsFunc(site.slots, func(m *slot) bool { return m.onDisk != nil && m.onDisk.hasFault() }) {
		return false
	}
	return !slices.ContainsFunc(s.hosts, func(h *drawnHost) bool {
		hasClients := h.site == site && (h.tenant == nil || h.tenant.onDisk != nil)
		return hasClients && h.last.verify(h.last.got.ownRoots()) != nil
	})
}
