// Package certmount makes Caddy follow mounted certificate directories. New
// files are served within milliseconds and with no config reload; broken ones
// are reported, and the last good content stays.
//
//	example.com {
//		tls_mount /etc/tls
//	}
//
// [Loader] serves certificates. [Verifier] and [Handler] check clients against
// a mounted CA bundle, at each handshake and at each request. [Transport] does
// the same for upstreams, and presents a mounted client certificate to them.
//
// Each module opens its mounts in Provision and closes them in Cleanup. Configs
// share their mounts, so the last good content outlives a reload.
package certmount

import "github.com/caddyserver/caddy/v2"

func init() {
	caddy.RegisterModule(Loader{})
	caddy.RegisterModule(Verifier{})
	caddy.RegisterModule(Handler{})
	caddy.RegisterModule(Transport{})
	caddy.RegisterModule(siteHandler{})
	caddy.RegisterModule(siteHook{})
	caddy.RegisterModule(readyHandler{})
	caddy.RegisterModule(adminAPI{})
}
