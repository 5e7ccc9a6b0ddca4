package mtls

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

type connKey struct{}

// trackConnections lets connectionOf work in the server that is being provisioned.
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

// connectionOf returns nil for HTTP/3.
func connectionOf(r *http.Request) net.Conn {
	conn, _ := r.Context().Value(connKey{}).(net.Conn)
	return conn
}

// closeConnection closes the client's connection, for code that cannot write
// a response header.
func closeConnection(r *http.Request) {
	if conn := connectionOf(r); conn != nil {
		_ = conn.Close() // the client may have closed it
	}
}

// A cutWriter ends one request from another goroutine. It is for HTTP/3, where
// a handler cannot reach the connection.
type cutWriter struct {
	http.ResponseWriter
	cancel context.CancelFunc // of the request
	ended  atomic.Bool
}

// Write stops a handler that ignores its context, such as the file server.
func (w *cutWriter) Write(p []byte) (int, error) {
	if w.ended.Load() {
		return 0, net.ErrClosed
	}
	return w.ResponseWriter.Write(p)
}

func (w *cutWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// interrupt also ends a read or write that is blocked. It goes around Caddy's
// wrappers, whose deadlines are for the handler's goroutine alone.
func (w *cutWriter) interrupt() {
	w.ended.Store(true)
	w.cancel()
	inner := w.ResponseWriter
	for {
		wrapper, ok := inner.(interface{ Unwrap() http.ResponseWriter })
		if !ok {
			break
		}
		inner = wrapper.Unwrap()
	}
	control := http.NewResponseController(inner)
	_, _ = control.SetReadDeadline(time.Now()), control.SetWriteDeadline(time.Now()) // without them, the next write fails
}
