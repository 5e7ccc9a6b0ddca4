package caddytest

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/coder/websocket"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// dialStream opens a WebSocket or a request without end. Closing it ends its connection.
func dialStream(ctx context.Context, client *Client, webSocket bool) (duplex, error) {
	client.Timeout = 0 // that would end the stream
	ctx, cancel := context.WithCancel(ctx)
	defer time.AfterFunc(patience, cancel).Stop()
	if webSocket {
		ws, _, err := websocket.Dial(ctx, client.URL+"/ws", &websocket.DialOptions{HTTPClient: &client.Client}) //nolint:bodyclose // the library does
		if err != nil {
			return duplex{}, err
		}
		conn := websocket.NetConn(ctx, ws, websocket.MessageText)
		return duplex{conn, closing{conn, ws.CloseNow}}, nil
	}
	body, send := io.Pipe()
	request := pki.Must(http.NewRequestWithContext(ctx, http.MethodPost, client.URL+"/rpc", body))
	request.Close = true
	resp, err := client.Do(request) //nolint:bodyclose // the duplex closes it
	if err != nil {
		return duplex{}, err
	}
	return duplex{resp.Body, closing{send, func() error { return errors.Join(send.Close(), resp.Body.Close()) }}}, nil
}

type closing struct {
	io.Writer
	close func() error
}

func (c closing) Close() error { return c.close() }

var errNoEcho = errors.New("no echo came")

func (d duplex) pingWithin(limit time.Duration) error {
	timer := time.AfterFunc(limit, func() { _ = d.Close() })
	err := d.ping()
	if !timer.Stop() {
		return errNoEcho
	}
	return err
}

// ends waits for the server to break the stream off.
func (d duplex) ends() bool {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if err := d.pingWithin(patience); err != nil {
			return !errors.Is(err, errNoEcho)
		}
	}
	return false
}
