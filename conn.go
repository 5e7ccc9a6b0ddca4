package certmount

import (
	"context"
	"net"
	"net/http"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

type connKey struct{}

// trackConnections lets closeConnection work in the server that is being provisioned.
func trackConnections(ctx caddy.Context) {
	if server, ok := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); ok {
		server.RegisterConnContext(func(ctx context.Context, conn net.Conn) context.Context {
			if ctx.Value(connKey{}) != nil {
				return ctx
			}
			return context.WithValue(ctx, connKey{}, conn)
		})
	}
}

// closeConnection closes the client's connection, for code that cannot write
// a response header.
func closeConnection(r *http.Request) {
	if conn, ok := r.Context().Value(connKey{}).(net.Conn); ok {
		_ = conn.Close() // the client may have closed it
	}
}
