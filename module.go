// Package certmount makes Caddy follow mounted certificate directories. New files are served
// within milliseconds, with no config reload. Broken files are reported, and the last good
// certificate stays in use.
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
//
// To read the code, follow a rotation through docs/how-it-works.md. This package
// has the options; internal/plugin joins them to Caddy, and internal/mount follows
// the files.
package certmount

import (
	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"

	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/cli"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
)

func init() {
	caddy.RegisterModule(Loader{})
	caddy.RegisterModule(Verifier{})
	caddy.RegisterModule(Handler{})
	caddy.RegisterModule(Transport{})
	caddy.RegisterModule(site.Handler{})
	caddy.RegisterModule(site.Hook{})
	caddy.RegisterModule(admin.ReadyHandler{})
	caddy.RegisterModule(admin.API{})
	caddycmd.RegisterCommand(cli.Command)

	httpcaddyfile.RegisterDirective(mountDirective, parseSiteMounts)
	// tls_mount comes last, so that its handler changes no label of Caddy's HTTP metrics.
	httpcaddyfile.RegisterDirectiveOrder(mountDirective, httpcaddyfile.After, "acme_server")
	httpcaddyfile.RegisterHandlerDirective("tls_mount_ready", parseReady)
	httpcaddyfile.RegisterDirectiveOrder("tls_mount_ready", httpcaddyfile.Before, "redir")
	httpcaddyfile.RegisterDirective("tls_mount_verify", parseHandler)
	httpcaddyfile.RegisterDirectiveOrder("tls_mount_verify", httpcaddyfile.Before, "basic_auth")
}
