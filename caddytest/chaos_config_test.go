package caddytest

import (
	"fmt"
	"os"
	"path/filepath"
)

// chaosSettings are what differs between one config and the next.
type chaosSettings struct {
	// settle is an option of every mount. A mount is replaced when it changes.
	settle string
	// globHost is the host that the two-level glob must cover.
	globHost string
	// A new bootstrap mount has no stored pair, and so takes a lock in storage.
	bootstrapHost, bootstrapDir string
}

func (c *chaos) newSettings() chaosSettings {
	host := fmt.Sprintf("bootstrap%d.test", c.stepCount)
	s := chaosSettings{
		settle:        fmt.Sprintf("settle %dms", 20+c.random.IntN(2)),
		globHost:      c.fleets[1].host(c.random.IntN(lastingTenants)),
		bootstrapHost: host,
		bootstrapDir:  filepath.Join(c.bootstraps, host),
	}
	must(c.t, os.Mkdir(s.bootstrapDir, 0o755))
	return s
}

func (c *chaos) config(s chaosSettings) string {
	swapped, written, flat, deep := c.sites[0], c.sites[1], c.fleets[0], c.fleets[1]
	routes := func(of *chaosSite) string {
		return "reverse_proxy /rpc h2c://" + c.echo + "\n" +
			proxy(c.backend.URL, block("trust", of.trustDir, s.settle), block("identity", of.pairDir, s.settle))
	}
	return site(swapped.host,
		mount(swapped.pairDir, s.settle, "persist", block("trust", swapped.trustDir, s.settle)),
		clientAuth(block("verifier mount", swapped.trustDir, s.settle)),
		routes(swapped),
	) + site(written.host,
		mount(written.pairDir, s.settle, "persist"),
		clientAuth("mode request"),
		block("tls_mount_verify", written.trustDir, s.settle, "close_streams"),
		routes(written),
	) + site(s.bootstrapHost,
		mount(s.bootstrapDir, s.settle, "bootstrap"),
	) + site("",
		mount(flat.dir+"/*", s.settle, "remove_after 20ms", "exclusive_names"),
		mount(deep.dir+"/*/*.pem", s.settle, "remove_after 20ms", "hosts "+s.globHost),
		"tls_mount_ready /ready",
	)
}
