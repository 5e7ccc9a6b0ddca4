package caddytest

import (
	"fmt"
	"strings"
)

// This file writes the Caddyfile of the cases whose modules change.

// idleHost has a site on each listener, so that Caddy keeps both open.
const idleHost = "idle.test"

func (b *moduleBatch) config() (config string) {
	for listener := range b.ports {
		config += b.site(idleHost, listener)
	}
	for _, m := range b.cases {
		for _, s := range m.sites {
			// A site with no verifier still asks for the certificate that its handlers check.
			auth := "mode request"
			if s.verifier != nil {
				auth = s.verifier.block("verifier mount")
			}
			var routes []string
			for _, r := range s.routes {
				routes = append(routes, b.route(r))
			}
			config += b.site(m.name(s.host), s.listener, clientAuth(auth), routeBlock("*", routes...))
		}
	}
	return config
}

func (b *moduleBatch) site(host string, listener int, directives ...string) string {
	return fmt.Sprintf("%s:%s {\n%s\n%s\n}\n", host, b.ports[listener], mount(b.pair), strings.Join(directives, "\n"))
}

func (b *moduleBatch) route(r *moduleRoute) string {
	var directives []string
	if r.handler != nil {
		directives = append(directives, r.handler.block("tls_mount_verify", "close_streams"))
	}
	if r.transport != nil {
		directives = append(directives, proxy(r.upstream.url, r.transport.block("trust")))
	} else {
		directives = append(directives, "reverse_proxy h2c://"+b.echo)
	}
	route := routeBlock(r.path+"/*", directives...)
	if r.nested {
		return routeBlock(r.path+"*", route)
	}
	return route
}

// routeBlock keeps its directives in their order.
func routeBlock(matcher string, directives ...string) string {
	return "route " + matcher + " {\n" + strings.Join(directives, "\n") + "\n}"
}

func (r *moduleRule) block(name string, options ...string) string {
	if len(r.peers) > 0 {
		options = append(options, "peers "+strings.Join(r.peers, " "))
	}
	return block(name, r.dir.path, options...)
}
