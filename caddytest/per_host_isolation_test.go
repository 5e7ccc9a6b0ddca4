package caddytest

import (
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const (
	// onlyForB is what the routes of b.test answer.
	onlyForB = "private"
	routeOfB = "@b host b.test\nrespond @b " + onlyForB
	// noServerName has Go's client send none.
	noServerName = "127.0.0.1"
)

// inEachHosting runs a test on each kind of server that has the tenants a.test and b.test.
func inEachHosting(t *testing.T, test func(*testing.T, *hosting)) {
	for name, setup := range map[string]struct{ globals, hosts string }{
		"a hostless site":                 {},
		"named hosts beside an open site": {hosts: "a.test b.test"},
		"a wildcard beside an open site":  {hosts: "*.test"},
		"default_sni of the other host":   {globals: "default_sni b.test", hosts: "a.test b.test"},
		"default_sni of the client's":     {globals: "default_sni a.test"},
		"fallback_sni of the other host":  {globals: "fallback_sni b.test", hosts: "a.test b.test"},
		"fallback_sni of the client's":    {globals: "fallback_sni a.test"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHosting(t, "a.test", "b.test")
			h.Globals = setup.globals
			config := siteOf(setup.hosts, h.pair, h.verifier(), routeOfB)
			if setup.hosts != "" {
				config += site("", h.pair, "respond open")
			}
			h.Start(config)
			for _, version := range httpVersions {
				if body, err := askHost(t, h.Caddy, version, TLS("b.test", h.client("b.test")), "b.test"); body != onlyForB {
					t.Fatalf("the host's own client got %q and %v over HTTP%s", body, err, version)
				}
			}
			test(t, h)
		})
	}
}

func TestNoSpellingOfANameReachesAnotherHost(t *testing.T) {
	t.Parallel()
	inEachHosting(t, func(t *testing.T, h *hosting) {
		clients := map[string]*pki.Cert{"the certificate of a.test": h.client("a.test"), "no certificate": nil}
		for name, ask := range map[string]struct{ serverName, host string }{
			"plainly":                   {"b.test", "b.test"},
			"another Host":              {"a.test", "b.test"},
			"another Host in capitals":  {"a.test", "B.TEST"},
			"another Host with a port":  {"a.test", "b.test:" + h.Port},
			"its own host as the port":  {"a.test", "b.test:a.test"},
			"another Host in brackets":  {"a.test", "[b.test]:443"},
			"another Host with a dot":   {"a.test", "b.test."},
			"capitals":                  {"B.TEST", "b.test"},
			"a port in both":            {"b.test:443", "b.test:443"},
			"a port in the server name": {"b.test:443", "[b.test:443]:443"},
			"brackets":                  {"[b.test]", "[b.test]"},
			"an opening bracket":        {"[b.test", "[b.test"},
			"a closing bracket":         {"b.test]", "b.test]"},
			"a long s":                  {"b.te\u017ft", "b.test"},
			"no server name":            {noServerName, "b.test"},
			"an unknown server name":    {"unknown.example", "b.test"},
			"a star":                    {"*.test", "b.test"},
			"a NUL":                     {"a.test\x00b.test", "b.test"},
			"a path to its own host":    {"b.test/../a.test", "b.test"},
			"a path to the other host":  {"a.test/../b.test", "b.test"},
		} {
			for _, version := range httpVersions {
				for who, client := range clients {
					t.Run(name+" over HTTP"+version+" with "+who, func(t *testing.T) {
						if body, _ := askHost(t, h.Caddy, version, TLS(ask.serverName, client), ask.host); body == onlyForB {
							t.Error("the client reached b.test")
						}
					})
				}
			}
		}
	})
}

// Each name would lead to a bundle with the client's CA, if a path were built from it.
func TestNoPathIsBuiltFromAServerName(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "desk.test")
	for _, dir := range []string{h.dir(".."), h.dir("../outside"), h.dir("a.test/inner"), h.dir(".hidden"), h.base} {
		h.files("a.test").Write(dir)
	}
	h.start()
	for _, serverName := range []string{
		"../outside", "../hosts/a.test", "b.test/../a.test", "a.test/", "/a.test", "./a.test", "a.test/inner", "a.test/..data",
		"../", "/", ".hidden", "*", "?.test", "a.test\x00", " a.test", h.dir("a.test"), noServerName,
	} {
		t.Run(strings.TrimPrefix(serverName, h.base), func(t *testing.T) {
			if _, err := askHost(t, h.Caddy, "1", TLS(serverName, h.client("a.test")), "a.test"); !isAlert(err) {
				t.Errorf("got %v, want a refused handshake", err)
			}
		})
	}
	t.Run("a Kelvin sign", func(t *testing.T) {
		if _, err := askHost(t, h.Caddy, "1", TLS("des\u212a.test", h.client("desk.test")), "desk.test"); !isAlert(err) {
			t.Errorf("got %v, want a refused handshake", err)
		}
	})
}

func TestNoRequestLineReachesAnotherHost(t *testing.T) {
	t.Parallel()
	inEachHosting(t, func(t *testing.T, h *hosting) {
		for name, head := range map[string]string{
			"an absolute URI":           "GET https://b.test/ HTTP/1.1\r\nHost: a.test",
			"an absolute URI for HTTP":  "GET http://b.test/ HTTP/1.1\r\nHost: a.test",
			"an absolute URI in 1.0":    "GET https://b.test/ HTTP/1.0",
			"its own host as the user":  "GET https://a.test@b.test/ HTTP/1.1\r\nHost: a.test",
			"its own host in the URI":   "GET https://a.test/ HTTP/1.1\r\nHost: b.test",
			"two Host headers":          "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test",
			"CONNECT":                   "CONNECT b.test:443 HTTP/1.1\r\nHost: a.test",
			"a second, pipelined, host": "GET / HTTP/1.1\r\nHost: a.test\r\n\r\nGET / HTTP/1.1\r\nHost: b.test",
		} {
			t.Run(name, func(t *testing.T) {
				conn, err := tls.Dial("tcp", h.Addr, TLS("a.test", h.client("a.test")))
				must(t, err)
				defer conn.Close()
				must(t, conn.SetDeadline(time.Now().Add(patience)))
				_, err = io.WriteString(conn, head+"\r\nConnection: close\r\n\r\n")
				must(t, err)
				answer, err := io.ReadAll(conn)
				if !strings.HasPrefix(string(answer), "HTTP/1.") {
					t.Fatalf("there is no answer: %v", err)
				}
				if strings.Contains(string(answer), onlyForB) {
					t.Errorf("the client reached b.test: %s", answer)
				}
			})
		}
	})
}

func TestReusedConnectionReachesNoOtherHost(t *testing.T) {
	t.Parallel()
	h := newHosting(t, pki.Name, "b.test")
	h.pair, _ = mounted(t, pki.Name, "b.test")
	h.start()
	for _, version := range []string{"1.1", "2", "3"} {
		t.Run("HTTP"+version, func(t *testing.T) {
			w, err := dialWire(t, h.Caddy, h.client(pki.Name), version)
			must(t, err)
			must(t, w.Try())
			if _, err := fetchHost(t, w.Client, "b.test"); !errors.Is(err, StatusError(http.StatusMisdirectedRequest)) {
				t.Errorf("a request for another host got %v, want 421", err)
			}
		})
	}
}

// anySession offers the last session to every server name.
type anySession struct{ tls.ClientSessionCache }

func (s anySession) Get(string) (*tls.ClientSessionState, bool)  { return s.ClientSessionCache.Get("") }
func (s anySession) Put(_ string, state *tls.ClientSessionState) { s.ClientSessionCache.Put("", state) }

func TestResumedSessionReachesNoOtherHost(t *testing.T) {
	t.Parallel()
	inEachHosting(t, func(t *testing.T, h *hosting) {
		for name, protocol := range map[string]struct {
			http string
			tls  uint16
		}{"TLS 1.2": {"1", tls.VersionTLS12}, "TLS 1.3": {"2", tls.VersionTLS13}, "QUIC": {"3", tls.VersionTLS13}} {
			for _, first := range []string{"a.test", "open.example"} {
				t.Run(name+" from "+first, func(t *testing.T) {
					config := TLS(first, h.client("a.test"))
					config.MaxVersion, config.ClientSessionCache = protocol.tls, anySession{tls.NewLRUClientSessionCache(1)}
					if _, err := askHost(t, h.Caddy, protocol.http, config, first); first == "a.test" { // not each server has an open site
						must(t, err)
					}
					config.ServerName = "b.test"
					if body, err := askHost(t, h.Caddy, protocol.http, config, "b.test"); !isAlert(err) {
						t.Errorf("got %q and %v, want a refused handshake", body, err)
					}
				})
			}
		}
	})
}

func TestOneHostsCRLRefusesNoOtherHostsClient(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "b.test", "c.test")
	h.cas["c.test"] = h.cas["a.test"]
	h.files("c.test").Publish(h.dir("c.test"))
	ofA, ofB := h.client("a.test"), h.client("b.test")
	list := h.cas["a.test"].CRL(1, ofA, ofB) // the CAs have one name, so it names both clients
	h.files("a.test").With("ca.crl", list).Publish(h.dir("a.test"))
	wantOnlyItsOwnHost := func(t *testing.T) {
		h.wantOut(t, "the revoked client", "a.test", ofA)
		h.wantIn(t, "a client with a listed serial", "b.test", ofB)
		h.wantIn(t, "the revoked client at a host with the same CA", "c.test", ofA)
	}
	h.start()
	t.Run("at the start", wantOnlyItsOwnHost)
	h.Load(h.config("settle 10ms"))
	t.Run("after a reload", wantOnlyItsOwnHost)
	awaitValue(h.Caddy, "crls", list)
	h.Kill()
	h.start()
	t.Run("after a restart", wantOnlyItsOwnHost)
}

func TestNoReloadLetsAClientReachAnotherHost(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "b.test").start()
	client := h.client("a.test")
	load := Hammer(t, func() error {
		if Request(h.Addr, TLS("b.test", client)) == nil {
			return errors.New("the client of a.test reached b.test")
		}
		return nil
	})
	for _, option := range []string{"", "settle 10ms", "deny cn:bob", "keep_removed_cas 1h"} {
		load.Pause(4)
		h.Load(h.config(option))
		h.wantIn(t, "the host's client", "a.test", client)
	}
	h.FailLoad(h.config())
	load.Pause(4)
	load.Stop()
	h.wantIn(t, "after a failed load, the host's client", "a.test", client)
}

func TestReloadToPerHostEndsAnotherHostsClients(t *testing.T) {
	t.Parallel()
	h := newHosting(t, pki.Name, "b.test")
	s := clientSide(t, trust(h.cas[pki.Name], h.cas["b.test"]), func(dir string, options ...string) string {
		if len(options) == 0 {
			return onlyVerifier(dir)
		}
		return h.verifier(options...)
	})
	s.uses = streamUses
	s.Start(s.config())
	ending, staying := s.openAll(t, 0, h.client("b.test")), s.openAll(t, 1, h.client(pki.Name))
	s.Load(s.config(eventsOnly))
	ending.wantEnded(t, "another host's client")
	staying.wantAlive(t, "the host's own client")
}
