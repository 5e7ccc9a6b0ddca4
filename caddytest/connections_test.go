package caddytest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A wire is a client with one connection, which it never replaces.
type wire struct {
	*Client
	isClosed func() bool
}

func dialWire(t *testing.T, c *Caddy, cert *pki.Cert, version string) (wire, error) {
	w := wire{Client: NewClient(c.Addr, TLS(pki.Name, cert), version == "2")}
	w.Timeout = 0 // a stream may last as long as its test
	if version != "3" {
		conn, err := w.Transport.(*http.Transport).NewClientConn(t.Context(), "https", pki.Name+":443")
		if err == nil {
			t.Cleanup(func() { _ = conn.Close() })
			w.Transport, w.isClosed = conn, func() bool { return conn.Err() != nil }
		}
		return w, err
	}
	config := TLS(pki.Name, cert)
	config.NextProtos = []string{http3.NextProtoH3}
	conn, err := quic.DialAddr(t.Context(), c.Addr, config, &quic.Config{KeepAlivePeriod: time.Second, HandshakeIdleTimeout: patience})
	if err == nil {
		t.Cleanup(func() { _ = conn.CloseWithError(0, "") })
		w.Transport, w.isClosed = new(http3.Transport).NewClientConn(conn), func() bool { return conn.Context().Err() != nil }
	}
	return w, err
}

// A use is what a peer does with a connection.
type use struct{ version, kind string }

func (u use) String() string { return "HTTP" + u.version + " " + u.kind }

var (
	streamUses = []use{{"1.1", "WebSocket"}, {"1.1", "stream"}, {"2", "stream"}, {"3", "stream"}}
	idleUses   = []use{{"1.1", "idle"}, {"2", "idle"}, {"3", "idle"}}
	silentUses = []use{{"1.1", "with no request"}, {"2", "with no request"}, {"3", "with no request"}}
)

// A line is a connection in some use. Asking whether it has ended sends nothing.
type line struct {
	ping     func() error
	hasEnded func() bool
}

func (u use) begin(t *testing.T, w wire) (line, error) {
	var stream duplex
	switch u.kind {
	case "with no request":
		return line{w.Try, w.isClosed}, nil
	case "idle":
		return line{w.Try, w.isClosed}, w.Try()
	case "WebSocket":
		ws, _, err := websocket.Dial(t.Context(), w.URL+"/ws", &websocket.DialOptions{HTTPClient: &w.Client.Client}) //nolint:bodyclose // the library does
		if err != nil {
			return line{}, err
		}
		conn := websocket.NetConn(t.Context(), ws, websocket.MessageText)
		stream = duplex{conn, conn}
	default:
		body, send := io.Pipe()
		context.AfterFunc(t.Context(), func() { _ = send.Close() })
		go send.Write([]byte{1})                                    //nolint:errcheck // its echo is awaited
		resp, err := w.Post(w.URL+"/rpc", "application/grpc", body) //nolint:bodyclose // it ends with the connection
		if err != nil {
			return line{}, err
		}
		if _, err := io.ReadFull(resp.Body, make([]byte, 1)); err != nil {
			return line{}, fmt.Errorf("%s: %w", resp.Status, err)
		}
		stream = duplex{resp.Body, send}
	}
	echoes := make(chan struct{}, 1)
	ctx, end := context.WithCancelCause(t.Context())
	go func() {
		for {
			if _, err := io.ReadFull(stream, make([]byte, 1)); err != nil {
				end(err)
				return
			}
			echoes <- struct{}{}
		}
	}()
	return line{hasEnded: func() bool { return ctx.Err() != nil }, ping: func() error {
		go stream.Write([]byte{1}) //nolint:errcheck // its echo is awaited
		select {
		case <-echoes:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(patience):
			return errors.New("no echo")
		}
	}}, nil
}

// lines are those of one peer.
type lines map[use]line

func (l lines) only(uses []use) lines {
	l = maps.Clone(l)
	maps.DeleteFunc(l, func(u use, _ line) bool { return !slices.Contains(uses, u) })
	return l
}

func (l lines) wantAlive(t *testing.T, when string) {
	t.Helper()
	for u, line := range l {
		t.Run(when+"/"+u.String(), func(t *testing.T) { must(t, line.ping()) })
	}
}

func (l lines) wantEnded(t *testing.T, when string) {
	t.Helper()
	for u, line := range l {
		t.Run(when+"/"+u.String(), func(t *testing.T) { Eventually(t, "it ends", line.hasEnded) })
	}
}

// A side is a Caddy that verifies either its clients or its upstreams.
type side struct {
	*Caddy
	cas    volume
	config func(options ...string) string
	uses   []use
	// open begins a use by peer 0 or 1.
	open func(peer int, cert *pki.Cert, u use) (line, error)
}

// patientServers keeps Caddy's own timeouts from ending a connection.
const patientServers = "servers {\nenable_full_duplex\ntimeouts {\nread_header 1h\nidle 1h\n}\n}"

// lastingProxy keeps its WebSockets open across a reload.
func lastingProxy(upstream string, options ...string) string {
	return "reverse_proxy " + upstream + " {\nstream_close_delay 1h\nflush_interval -1\n" + strings.Join(options, "\n") + "\n}"
}

func clientSide(t *testing.T, files pki.Files, directives func(dir string, options ...string) string) side {
	v, _ := issued(t)
	s, b := side{Caddy: New(t), cas: newVolume(t, files), uses: slices.Concat(streamUses, idleUses, silentUses)}, newBackend(t)
	b.Start()
	s.Globals = patientServers
	s.config = func(options ...string) string {
		return site(pki.Name, mount(v.dir), directives(s.cas.dir, options...), lastingProxy(b.URL))
	}
	s.open = func(_ int, cert *pki.Cert, u use) (line, error) {
		w, err := dialWire(t, s.Caddy, cert, u.version)
		if err != nil {
			return line{}, err
		}
		return u.begin(t, w)
	}
	return s
}

func onlyVerifier(dir string, options ...string) string {
	return clientAuth(block("verifier mount", dir, options...))
}

// upstreamSide has a backend and a route for each use by each peer.
func upstreamSide(t *testing.T, files pki.Files) side {
	v, _ := issued(t)
	s, backends := side{Caddy: New(t), cas: newVolume(t, files), uses: slices.Concat(streamUses, idleUses)}, []*backend{}
	for _, u := range slices.Concat(s.uses, s.uses) {
		b := newBackend(t).serve(Root.Leaf())
		if u.version == "3" {
			b.moveToHTTP3(t)
		}
		backends = append(backends, b)
	}
	s.Globals = patientServers
	s.config = func(options ...string) string {
		routes := []string{mount(v.dir)}
		for i, b := range backends {
			transport := fmt.Sprintf("transport mount {\n%s\nkeepalive 1h\nversions %s\n}", block("trust", s.cas.dir, options...), s.uses[i%len(s.uses)].version)
			routes = append(routes, fmt.Sprintf("handle_path /%d/* {\n%s\n}", i, lastingProxy(b.URL, transport)))
		}
		return site(pki.Name, routes...)
	}
	s.open = func(peer int, cert *pki.Cert, u use) (line, error) {
		i := peer*len(s.uses) + slices.Index(s.uses, u)
		b := backends[i].serve(cert)
		w, err := dialWire(t, s.Caddy, nil, map[bool]string{true: "1.1", false: "2"}[u.kind == "WebSocket"])
		if err != nil {
			return line{}, err
		}
		w.URL, w.isClosed = fmt.Sprint(w.URL, "/", i), func() bool { return b.open.Load() == 0 }
		return u.begin(t, w)
	}
	return s
}

var bothSides = map[string]func(*testing.T, pki.Files) side{
	"client":   func(t *testing.T, files pki.Files) side { return clientSide(t, files, onlyVerifier) },
	"upstream": upstreamSide,
}

func (s side) tryOpenAll(peer int, cert *pki.Cert) (_ lines, err error) {
	all := make(lines)
	for _, u := range s.uses {
		if all[u], err = s.open(peer, cert, u); err != nil {
			return nil, fmt.Errorf("%s: %w", u, err)
		}
	}
	return all, nil
}

func (s side) openAll(t *testing.T, peer int, cert *pki.Cert) lines {
	t.Helper()
	all, err := s.tryOpenAll(peer, cert)
	must(t, err)
	return all
}

// shortLived returns a certificate that was used in time, and has expired since. On
// a slow machine that takes a longer one.
func shortLived(t *testing.T, ca *pki.Cert, use func(*pki.Cert) error) *pki.Cert {
	t.Helper()
	for life := 2 * time.Second; ; life *= 2 {
		cert := ca.Leaf(pki.Names("127.0.0.1"), pki.Valid(-time.Hour, life))
		err := use(cert)
		inTime := time.Now().Before(cert.NotAfter)
		if err != nil && inTime || life > patience {
			t.Fatalf("the certificate could not be used: %v", err)
		}
		if inTime {
			Eventually(t, "it expires", func() bool { return time.Now().After(cert.NotAfter) })
			return cert
		}
	}
}

// Each row ends with a refusal, which shows that all before it has been applied.
func TestRefusalEndsOnlyThatPeersConnections(t *testing.T) {
	t.Parallel()
	root, otherRoot := pki.NewCA("root"), pki.NewCA("other root")
	ca := root.Intermediate("issuer")
	doomed, good := ca.Leaf(pki.Names("127.0.0.1", "doomed.test")), otherRoot.Leaf(pki.Names("127.0.0.1", "good.test"))
	files := trust(root, otherRoot)
	revoked := files.With("ca.crl", ca.CRL(1, doomed))
	for name, row := range map[string]struct {
		options []string // of the first config, of harmless reloads, and without files of one that refuses
		files   pki.Files
	}{
		"revoked":                  {[]string{""}, revoked},
		"its issuer is revoked":    {[]string{""}, files.With("ca.crl", root.CRL(1, ca))},
		"its root is removed":      {[]string{""}, trust(otherRoot)},
		"revoked after respelling": {[]string{"", "", "bundle ca.crt", "bundle *.crt\nsettle 10ms"}, revoked},
		"taken out of peers":       {[]string{"peers good.test doomed.test", "peers *.test", "peers good.test"}, nil},
		"left out of new peers":    {[]string{"", "peers good.test"}, nil},
	} {
		for role, newSide := range bothSides {
			t.Run(role+"/"+name, func(t *testing.T) {
				t.Parallel()
				s := newSide(t, files)
				if len(row.options) > 1 { // at a reload Caddy itself closes the others
					s.uses = streamUses
				}
				s.Start(s.config(row.options[0]))
				ending, staying := s.openAll(t, 0, doomed), s.openAll(t, 1, good)
				s.cas.put(trust(root, otherRoot, pki.NewCA("added")))
				s.Recheck()
				for _, options := range row.options[1:] {
					ending.wantAlive(t, "still accepted")
					s.Load(s.config(options))
				}
				if row.files != nil {
					ending.only(slices.Concat(streamUses, idleUses)).wantAlive(t, "still accepted")
					s.cas.put(row.files)
				}
				ending.wantEnded(t, "refused")
				staying.wantAlive(t, "another peer")
			})
		}
	}
}

func TestReloadToAnotherPathEndsWhomItDistrusts(t *testing.T) {
	t.Parallel()
	root, otherRoot := pki.NewCA("root"), pki.NewCA("other root")
	doomed, good := root.Leaf(pki.Names("127.0.0.1")), otherRoot.Leaf(pki.Names("127.0.0.1"))
	for role, newSide := range bothSides {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			s := newSide(t, trust(root, otherRoot))
			s.uses = streamUses
			s.Start(s.config())
			ending, staying := s.openAll(t, 0, doomed), s.openAll(t, 1, good)
			s.Load(strings.ReplaceAll(s.config(), s.cas.dir, newVolume(t, trust(otherRoot)).dir))
			ending.wantEnded(t, "distrusted")
			staying.wantAlive(t, "another peer")
		})
	}
}

func TestDateClosesOnlyIdleConnections(t *testing.T) {
	t.Parallel()
	for role, newSide := range bothSides {
		for date, option := range map[string]string{"its own": "", "a required list's": "require_crl"} {
			t.Run(role+"/"+date, func(t *testing.T) {
				t.Parallel()
				ca := pki.NewCA("peers")
				lists := func(list []byte) pki.Files { return trust(Root, ca).With("ca.crl", pki.Join(Root.List(1), list)) }
				s := newSide(t, lists(ca.List(1)))
				s.Start(s.config(option))
				staying, cert := s.openAll(t, 1, backendCert(Root)), backendCert(ca)
				var late lines
				if option == "" {
					cert = shortLived(t, ca, func(cert *pki.Cert) (err error) {
						late, err = s.tryOpenAll(0, cert)
						return err
					})
				} else {
					late = s.openAll(t, 0, cert)
					s.cas.put(lists(ca.List(2, pki.Dated(-time.Minute, 2*time.Second))))
					s.AwaitState(s.cas.dir, "stale", "expired")
				}
				late.only(slices.Concat(idleUses, silentUses)).wantEnded(t, "late")
				late.only(streamUses).wantAlive(t, "late")
				s.cas.put(lists(ca.List(3, pki.Dated(0, time.Hour), pki.Revoking(cert))))
				late.only(streamUses).wantEnded(t, "also revoked")
				staying.only(streamUses).wantAlive(t, "another peer")
			})
		}
	}
}

// A stream keeps the connection to the upstream busy.
func TestExpiredUpstreamGetsNoNewRequest(t *testing.T) {
	t.Parallel()
	for _, version := range []string{"2", "3"} {
		t.Run("HTTP"+version, func(t *testing.T) {
			t.Parallel()
			s, u := upstreamSide(t, trust(Root)), use{version, "stream"}
			s.Start(s.config())
			var stream line
			cert := shortLived(t, Root, func(cert *pki.Cert) (err error) {
				stream, err = s.open(0, cert, u)
				return err
			})
			Eventually(t, "a new request is refused", func() bool {
				_, err := s.open(0, cert, u)
				return err != nil
			})
			_, err := s.open(0, backendCert(Root), u)
			must(t, err)
			must(t, stream.ping())
		})
	}
}

func TestCloseStreamsFollowsReloadsAndDates(t *testing.T) {
	t.Parallel()
	s := clientSide(t, trust(Root), func(dir string, options ...string) string { // only the handler has the first, peers
		return onlyVerifier(dir, options[1:]...) + "\n" + block("tls_mount_verify", dir, append(options, "close_streams")...)
	})
	s.uses = streamUses
	s.Start(s.config("peers *.test 127.0.0.1"))
	ending, staying := s.openAll(t, 0, Root.Leaf(pki.Names("doomed.test"))), s.openAll(t, 1, backendCert(Root))
	s.Load(s.config("peers *.test 127.0.0.1", "bundle ca.crt"))
	var late lines
	shortLived(t, Root, func(cert *pki.Cert) (err error) {
		late, err = s.tryOpenAll(0, cert)
		return err
	})
	late.wantEnded(t, "expired")
	ending.wantAlive(t, "respelled")
	s.Load(s.config("peers 127.0.0.1"))
	ending.wantEnded(t, "taken out of peers")
	staying.wantAlive(t, "another peer")
}

func TestRenewedClientGetsBackIn(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		auth func(dir string, options ...string) string
		// refusal answers a new request on an HTTP/3 connection that a stream keeps open.
		refusal string
	}{
		"both modules":     {onlyVerifier, "status 421"},
		"only the handler": {func(string, ...string) string { return clientAuth("mode require") }, "status 403"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := clientSide(t, trust(Root), func(dir string, _ ...string) string { return row.auth(dir) + "\n" + block("tls_mount_verify", dir) })
			s.uses = idleUses
			s.Start(s.config())
			var (
				pooled lines
				busy   wire
				stream line
			)
			shortLived(t, Root, func(cert *pki.Cert) (err error) {
				if busy, err = dialWire(t, s.Caddy, cert, "3"); err != nil {
					return err
				}
				if stream, err = (use{"3", "stream"}).begin(t, busy); err != nil {
					return err
				}
				pooled, err = s.tryOpenAll(0, cert)
				return err
			})
			wantError(t, busy.Try(), row.refusal)
			for u, line := range pooled {
				t.Run(u.String(), func(t *testing.T) {
					wantError(t, line.ping())
					Eventually(t, "the connection with the old certificate is closed", line.hasEnded)
				})
			}
			t.Run("a stream beside a refused request", func(t *testing.T) { must(t, stream.ping()) })
			s.openAll(t, 0, Root.Leaf())
		})
	}
}
