package caddytest

import (
	"fmt"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests which rule judges an open connection after a reload.
//
// To show that a connection was spared, a test revokes a second peer, the witness.
// Once the witness is cut off, Caddy has judged the open connections.

func onlyHandler(dir string, options ...string) string {
	return clientAuth("mode require") + "\n" + block("tls_mount_verify", dir, append(options, "close_streams")...)
}

// peerModules has a side for each module that checks peers, and a directive
// that puts the same module in another place.
var peerModules = map[string]struct {
	newSide   func(*testing.T, pki.Files) side
	elsewhere func(dir string, options ...string) string
}{
	"verifier": {bothSides["client"], onlyVerifier},
	"handler":  {func(t *testing.T, files pki.Files) side { return clientSide(t, files, onlyHandler) }, onlyHandler},
	"transport": {upstreamSide, func(dir string, options ...string) string {
		return proxy("127.0.0.1:1", block("trust", dir, options...))
	}},
}

func TestRemovedModuleKeepsTheRuleThatAdmittedItsPeers(t *testing.T) {
	t.Parallel()
	for module, test := range peerModules {
		for name, mountStays := range map[string]bool{"another module keeps the mount": true, "the mount goes too": false} {
			t.Run(module+"/"+name, func(t *testing.T) {
				t.Parallel()
				witness, peer := backendCert(Root), backendCert(Root)
				s := test.newSide(t, trust(Root))
				s.uses = streamUses
				pair, _ := mounted(t, "other.test")
				other := site("other.test", pair)
				if mountStays {
					other = site("other.test", pair, test.elsewhere(s.cas.dir, "peers someone-else.test"))
				}
				s.Start(s.config("peers 127.0.0.1") + other)
				ending, staying := s.openAll(t, 0, witness), s.openAll(t, 1, peer)

				s.Load(other)
				ending.wantAlive(t, "after the reload")
				s.cas.put(trust(Root).With("ca.crl", Root.CRL(1, witness)))
				ending.wantEnded(t, "revoked")
				staying.wantAlive(t, "another peer")
				if listed := len(s.Statuses(s.cas.dir)) > 0; listed != mountStays {
					t.Errorf("status lists the trust mount: %t, want %t", listed, mountStays)
				}

				s.cas.put(trust(pki.NewCA("next")))
				staying.wantEnded(t, "distrusted")
			})
		}
	}
}

func TestRequestInFlightOutlivesItsProxyRoute(t *testing.T) {
	t.Parallel()
	witness := Root.Leaf(pki.Names("kept.test"))
	pair, _ := mounted(t, pki.Name)
	cas, c := newVolume(t, trust(Root)), New(t)
	route := func(matcher string, b *backend, peer string) string {
		transport := "transport mount {\n" + block("trust", cas.dir, "peers "+peer) + "\nkeepalive 1h\n}"
		return "handle " + matcher + " {\n" + lastingProxy(b.URL, transport) + "\n}"
	}
	keptBackend, removedBackend := newBackend(t).serve(witness), newBackend(t).serve(Root.Leaf(pki.Names("removed.test")))
	kept := route("/kept", keptBackend, "kept.test")
	c.Start(site(pki.Name, pair, kept, route("", removedBackend, "removed.test")))
	finish := removedBackend.inFlight(t, c)

	c.Load(site(pki.Name, pair, kept))
	_, err := NewClient(c.Addr, TLS(pki.Name, nil), false).Fetch("/kept")
	must(t, err)
	cas.put(trust(Root).With("ca.crl", Root.CRL(1, witness)))
	Eventually(t, "the witness is cut off", func() bool { return keptBackend.open.Load() == 0 })
	finish()
}

func TestOnlyTheSameRouteJudgesAStreamAfterAReload(t *testing.T) {
	t.Parallel()
	// The config has CAS for the trust path.
	verify := func(matcher, peer string) string {
		return block("tls_mount_verify "+matcher, "CAS", "close_streams", "peers "+peer) + "\n"
	}
	below := func(matcher, directive string) string { return "route " + matcher + " {\n" + directive + "}\n" }
	admitting, refusing := verify("/rpc*", "a.test"), verify("/rpc*", "b.test")
	for name, row := range map[string]struct {
		before, after string
		ends          bool
	}{
		"the same matcher":                 {admitting, refusing, true},
		"the same matcher by a name":       {admitting, "@rpc path /rpc*\n" + verify("@rpc", "b.test"), true},
		"the route moves down":             {admitting, verify("/a/longer/path*", "a.test") + refusing, true},
		"the same matcher above":           {below("/r*", admitting), below("/r*", refusing), true},
		"another matcher":                  {admitting, verify("/rp*", "b.test"), false},
		"another matcher above":            {below("/r*", admitting), below("/rp*", refusing), false},
		"only a sibling is left":           {admitting + verify("/other*", "b.test"), verify("/other*", "b.test"), false},
		"a sibling changes its peers":      {admitting + verify("/other*", "a.test"), admitting + verify("/other*", "b.test"), false},
		"a sibling takes the route's turn": {admitting, verify("/a/longer/path*", "b.test") + admitting, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := clientSide(t, trust(Root), func(dir string, directives ...string) string {
				return clientAuth("mode require") + "\n" + strings.ReplaceAll(directives[0], "CAS", dir)
			})
			s.uses = []use{{"2", "stream"}}
			s.Start(s.config(row.before))
			witness := Root.Leaf(pki.Names("a.test"))
			ofWitness, ofPeer := s.openAll(t, 0, witness), s.openAll(t, 1, Root.Leaf(pki.Names("a.test")))
			s.Load(s.config(row.after))
			if row.ends {
				ofPeer.wantEnded(t, "refused in the same route")
				return
			}
			s.cas.put(trust(Root).With("ca.crl", Root.CRL(1, witness)))
			ofWitness.wantEnded(t, "the witness")
			ofPeer.wantAlive(t, "refused only elsewhere")
		})
	}
}

// A verifier's place is the server name, and a transport's is the upstream address.
func TestAnotherSiteOrRouteCanTakeThePlace(t *testing.T) {
	t.Parallel()
	for role, move := range map[string]*strings.Replacer{
		"client":   strings.NewReplacer(pki.Name+":{$PORT}", pki.Name+":{$PORT}, www."+pki.Name+":{$PORT}"),
		"upstream": strings.NewReplacer("handle_path /", "handle_path /moved/"),
	} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			s := bothSides[role](t, trust(Root))
			s.uses = streamUses
			s.Globals += "\nlocal_certs"
			s.Start(s.config("peers doomed.test good.test"))
			ending, staying := s.openAll(t, 0, Root.Leaf(pki.Names("doomed.test"))), s.openAll(t, 1, Root.Leaf(pki.Names("good.test")))
			s.Load(move.Replace(s.config("peers good.test")))
			ending.wantEnded(t, "taken out of peers")
			staying.wantAlive(t, "another peer")
		})
	}
}

func TestStreamFollowsItsCAToAnotherPath(t *testing.T) {
	t.Parallel()
	for module, test := range peerModules {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			witness := backendCert(Root)
			s, moved := test.newSide(t, trust(Root)), newVolume(t, trust(Root))
			s.uses = streamUses
			s.Start(s.config())
			ending, staying := s.openAll(t, 0, witness), s.openAll(t, 1, backendCert(Root))
			s.Load(strings.ReplaceAll(s.config(), s.cas.dir, moved.dir))

			s.cas.put(trust(pki.NewCA("the old path is put to another use")))
			moved.put(trust(Root).With("ca.crl", Root.CRL(1, witness)))
			ending.wantEnded(t, "revoked at the new path")
			staying.wantAlive(t, "another peer")
		})
	}
}

func TestHandshakeDuringAMoveOfTheCAIsAdmitted(t *testing.T) {
	t.Parallel()
	pair, _ := mounted(t, pki.Name)
	config := func() string { return site(pki.Name, pair, onlyVerifier(published(t, trust(Root)))) }
	c := Start(t, config())
	// Caddy may drop the connection for being idle, which is no refusal.
	Eventually(t, "a connection outlives its config", func() bool {
		err := straddle(c, Root.Leaf(), func() { c.Load(config()) }).Try()
		if err != nil && strings.Contains(err.Error(), "bad certificate") {
			t.Fatalf("the client is refused: %v", err)
		}
		return err == nil
	})
	if lines := c.Logged("refused a peer"); len(lines) > 0 {
		t.Errorf("a peer was refused: %s", lines[0])
	}
}

func TestRequestInForwardAuthOutlivesAMoveOfTheCA(t *testing.T) {
	t.Parallel()
	upstream := newBackend(t).serve(backendCert(Root))
	for module, directives := range map[string]func(dir string) (tlsOptions, afterAuth string){
		"verifier":  func(dir string) (string, string) { return onlyVerifier(dir), "" },
		"handler":   func(dir string) (string, string) { return clientAuth("mode require"), block("tls_mount_verify", dir) },
		"transport": func(dir string) (string, string) { return "", proxy(upstream.URL, block("trust", dir)) },
	} {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			pair, _ := mounted(t, pki.Name)
			auth := newBackend(t)
			auth.Start()
			config := func() string {
				tlsOptions, afterAuth := directives(published(t, trust(Root)))
				return site(pki.Name, pair, tlsOptions, fmt.Sprintf("route {\nforward_auth %s {\nuri /slow\n}\n%s\n}", auth.URL, afterAuth))
			}
			c, result := Start(t, config()), make(chan error, 1)
			go func() { result <- Request(c.Addr, TLS(pki.Name, Root.Leaf())) }()
			select {
			case <-auth.arrived:
			case err := <-result:
				t.Fatalf("the request did not wait in forward_auth: %v", err)
			}
			c.Load(config())
			// The auth service takes longer than Caddy keeps a mount that no connection uses.
			time.AfterFunc(3*time.Second, func() { close(auth.release) })
			must(t, <-result)
		})
	}
}

func TestDroppedMountIsClosedAfterItsLastConnection(t *testing.T) {
	t.Parallel()
	plain, secure := newBackend(t), newBackend(t).serve(backendCert(Root))
	plain.Start()
	for module, directives := range map[string]func(dir string) string{
		"verifier": func(dir string) string { return onlyVerifier(dir) + "\n" + lastingProxy(plain.URL) },
		"handler":  func(dir string) string { return onlyHandler(dir) + "\n" + lastingProxy(plain.URL) },
		"transport": func(dir string) string {
			return lastingProxy(secure.URL, "transport mount {", block("trust", dir), "}")
		},
	} {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			pair, _ := mounted(t, pki.Name)
			c := Start(t, site(pki.Name, pair))
			before := c.Usage()
			c.Load(site(pki.Name, pair, directives(published(t, trust(Root)))))
			stream, err := dialStream(t.Context(), NewClient(c.Addr, TLS(pki.Name, Root.Leaf()), false), true)
			must(t, err)
			c.Load(site(pki.Name, pair))
			must(t, stream.pingWithin(patience))
			if c.Usage().Watches <= before.Watches {
				t.Error("the mount is not watched while its connection is open")
			}
			must(t, stream.Close())
			c.AwaitUsage(before)
		})
	}
}
