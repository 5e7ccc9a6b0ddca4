package caddytest

import (
	"net"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestIdentityThatCannotBeFollowedFailsTheConfig(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c, upstream := Start(t, app(v.dir)), newBackend(t).serve(backendCert(Root)).URL
	for name, test := range map[string]struct{ path, want string }{
		"a glob":                 {filepath.Join(v.dir, "*"), "an identity cannot be a glob"},
		"an unknown placeholder": {"/{no.such.placeholder}", "unrecognized placeholder"},
	} {
		t.Run(name, func(t *testing.T) {
			wantError(t, c.TryLoad(site(pki.Name, mount(v.dir), proxy(upstream, block("identity", test.path)))), test.want)
		})
	}
}

// loopbackResolver starts a DNS server that gives 127.0.0.1 for every name, and returns its address.
func loopbackResolver(t *testing.T) string {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for buffer := make([]byte, 1500); ; {
			n, from, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			var message dnsmessage.Message
			if message.Unpack(buffer[:n]) != nil || len(message.Questions) != 1 {
				continue
			}
			message.Response, message.Authoritative = true, true
			if question := message.Questions[0]; question.Type == dnsmessage.TypeA {
				message.Answers = []dnsmessage.Resource{{
					Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
					Body:   &dnsmessage.AResource{A: [4]byte{127, 0, 0, 1}},
				}}
			}
			_, _ = conn.WriteTo(pki.Must(message.Pack()), from) // the client asks again
		}
	}()
	return conn.LocalAddr().String()
}

// Each identity gets a new pool of connections, which must use the resolver too.
func TestTransportKeepsItsResolversAcrossARotation(t *testing.T) {
	t.Parallel()
	const name = "backend.test"
	identity, cert := issued(t)
	cas, b := newVolume(t, trust(Root)), newBackend(t).serve(Root.Leaf(pki.Names(name)), Root)
	c := New(t)
	c.Env = append(c.Env, "NO_PROXY="+name)
	client := front(t, c, proxy(strings.Replace(b.URL, "127.0.0.1", name, 1),
		block("trust", cas.dir), block("identity", identity.dir), "resolvers "+loopbackResolver(t)))
	wantIdentity(t, client, cert)

	cert = identity.rotate()
	c.Recheck()
	wantIdentity(t, client, cert)
}
