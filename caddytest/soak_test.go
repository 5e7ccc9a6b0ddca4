package caddytest

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	soakTime = flag.Duration("soak", 5*time.Second, "how long TestSoak runs")
	soakSeed = flag.Uint64("seed", 1, "the seed of TestSoak")
)

// A soak is one Caddy with every kind of mount, and what it should be serving.
type soak struct {
	*Caddy
	t         *testing.T
	random    *rand.Rand
	pair, cas volume
	fleet     string
	backend   *backend
	passes    *passes
	// echo is the address of a backend for the clients' streams.
	echo string
	// guestBackend has a certificate of the guest CA, and is behind the site that has guestPair.
	guestBackend *backend
	guestPair    string

	served  *pki.Cert
	tenants map[int]*pki.Cert
	guest   *pki.Cert // a CA that comes and goes
	bad     []pki.Files
	// revoked are the peers of the guest CA that its latest list names.
	revoked []*pki.Cert
	lists   int64
	// straddlers counts the connections that did outlive their config.
	straddlers int
	// cut counts the streams that a revocation has ended.
	cut int
}

const (
	soakTenants = 20
	guestHost   = "guest.test"
)

func (s *soak) config() string {
	settle := fmt.Sprintf("settle %dms", 50+s.random.IntN(3)) // so that mounts are both kept and replaced
	return site(pki.Name, mount(s.pair.dir, settle, "persist", "names "+pki.Name),
		clientAuth(block("verifier mount", s.cas.dir, settle)),
		"reverse_proxy /rpc h2c://"+s.echo, "reverse_proxy /ws "+s.echo,
		proxy(s.backend.URL, block("trust", s.cas.dir), block("identity", s.pair.dir, settle))) +
		site(guestHost, mount(s.guestPair), proxy(s.guestBackend.URL, block("trust", s.cas.dir, settle))) +
		s.passes.site() + site("managed.test", "tls internal") + site("", mount(s.fleet+"/*", settle, "remove_after 20ms", "exclusive_names"))
}

func (s *soak) reload() { s.passes.between(s.Caddy, func() { s.Load(s.config()) }) }

func (s *soak) admits(ca *pki.Cert) bool {
	return Request(s.Addr, TLS(pki.Name, ca.Leaf())) == nil
}

func (s *soak) putTrust() {
	s.lists++
	s.cas.put(trust(Root, s.guest).With("ca.crl", s.guest.CRL(s.lists, s.revoked...)))
}

func (s *soak) revokeAStraddler() {
	cert := s.guest.Leaf()
	client := straddle(s.Caddy, cert, s.reload)
	defer client.CloseIdleConnections()
	if client.Try() == nil {
		s.straddlers++
	}
	s.revoke(cert)
	Eventually(s.t, "a replaced config stops serving a revoked client", func() bool { return client.Try() != nil })
}

func (s *soak) revoke(cert *pki.Cert) {
	s.revoked = append(s.revoked, cert)
	s.putTrust()
	s.Recheck()
}

func (s *soak) stream(host string, client *pki.Cert, webSocket bool) duplex {
	stream, err := dialStream(s.t.Context(), NewClient(s.Addr, TLS(host, client), !webSocket), webSocket)
	must(s.t, err)
	return stream
}

// revokeDuring wants a revocation to end one stream, and to spare another client's.
func (s *soak) revokeDuring(doomed duplex, cert *pki.Cert, reload bool) {
	spared := s.stream(pki.Name, s.guest.Leaf(), false)
	defer spared.Close()
	defer doomed.Close()
	if reload {
		s.reload()
	}
	must(s.t, doomed.pingWithin(patience))
	s.revoke(cert)
	if !doomed.ends() {
		s.t.Fatal("the stream of a revoked peer goes on")
	}
	s.cut++
	if err := spared.pingWithin(patience); err != nil {
		s.t.Fatalf("the stream of an accepted client ended: %v", err)
	}
}

func (s *soak) step() {
	i := 1 + s.random.IntN(soakTenants)
	switch s.random.IntN(15) {
	case 0, 1:
		s.served = s.pair.rotate()
		s.Recheck()
	case 2:
		s.pair.put(s.bad[s.random.IntN(len(s.bad))])
		s.Recheck()
	case 3, 4:
		s.tenants[i] = tenant(s.fleet, i)
		s.AwaitServed(s.tenants[i])
	case 5:
		delete(s.tenants, i)
		must(s.t, os.RemoveAll(s.fleet+"/"+tenantName(i)))
		Eventually(s.t, "the tenant is dropped", func() bool { return refused(s.Caddy, tenantName(i)) })
	case 6:
		gone := s.guest
		s.guest, s.revoked = pki.NewCA("guest"), nil
		s.putTrust()
		if s.Recheck(); s.admits(gone) {
			s.t.Fatal("a removed CA is still trusted")
		}
	case 7:
		s.cas.put(pki.Files{"ca.crt": []byte("junk")})
	case 8:
		s.reload()
	case 9:
		s.passes.between(s.Caddy, func() { s.FailLoad(s.config()) })
	case 10, 11:
		configs := refusedConfigs(s.Caddy, s.pair.dir)
		name := slices.Sorted(maps.Keys(configs))[s.random.IntN(len(configs))]
		// On another port, since some are refused only after they have begun to serve.
		s.passes.between(s.Caddy, func() {
			if s.TryLoad(strings.Replace(configs[name], s.Addr, "127.0.0.1:"+FreePort(), 1)) == nil {
				s.t.Fatalf("%s: the config loaded", name)
			}
		})
	case 12:
		s.revokeAStraddler()
	case 13:
		cert, webSocket := s.guest.Leaf(), s.random.IntN(2) == 0
		// Caddy itself closes a WebSocket at a reload.
		s.revokeDuring(s.stream(pki.Name, cert, webSocket), cert, !webSocket && s.random.IntN(2) == 0)
	case 14:
		cert := backendCert(s.guest)
		s.guestBackend.serve(cert)
		s.revokeDuring(s.stream(guestHost, nil, true), cert, false)
	}

	if !s.admits(s.guest) {
		s.t.Fatal("a trusted CA is refused")
	}
	s.WantServed(s.served)
	for _, cert := range s.tenants {
		s.WantServed(cert)
	}
}

// rest brings the files to one shape, so that two moments can be compared.
func (s *soak) rest() {
	for i := range soakTenants + 1 {
		s.tenants[i] = tenant(s.fleet, i)
	}
	s.served = s.pair.rotate()
	s.putTrust()
	s.Recheck()
}

func TestSoak(t *testing.T) {
	heavy(t)
	t.Parallel()
	s := &soak{t: t, random: rand.New(rand.NewPCG(*soakSeed, 0)), fleet: t.TempDir(), tenants: make(map[int]*pki.Cert), guest: pki.NewCA("guest")}
	s.pair, s.served = issued(t)
	s.cas, s.backend = newVolume(t, trust(Root, s.guest)), newBackend(t).serve(backendCert(Root), Root)
	s.echo, s.guestBackend = echoBackend(t), newBackend(t).serve(backendCert(s.guest))
	s.guestPair = published(t, leafOf(guestHost).Secret())
	files := faultyFiles()
	for _, reason := range []string{"empty", "malformed", "key_mismatch", "expired", "lost_intermediate", "temporary"} {
		s.bad = append(s.bad, files[reason])
	}
	s.tenants[0] = tenant(s.fleet, 0)
	s.Caddy, s.passes = New(t), newPasses(t)
	s.Globals = "ocsp_interval 100ms\nrenew_interval 130ms"
	s.Start(s.config())
	s.rest()
	before, client := s.Usage(), Issuer.Leaf()

	var (
		steps    int
		requests int64
		heaps    []int
	)
	const parts = 5
	for range parts {
		load := Hammer(t, despiteReloads(s.Handshakes(pki.Name)), despiteReloads(s.Handshakes(tenantName(0))),
			despiteReloads(func() error { return Request(s.Addr, TLS(pki.Name, client)) }))
		for end := time.Now().Add(*soakTime / parts); time.Now().Before(end) && !t.Failed(); steps++ {
			s.step()
		}
		requests += load.Stop()
		s.rest()
		heaps = append(heaps, s.Heap()>>10)
	}
	s.AwaitUsage(before)
	t.Logf("seed %d: %d steps, %d requests, %d streams of revoked peers and %d connections on a replaced config; the heap, in KiB: %v",
		*soakSeed, steps, requests, s.cut, s.straddlers, heaps)
	if n := s.Cached(pki.Name); n != 1 || heaps[parts-1] > heaps[0]+8<<10 {
		t.Fatalf("the heap grew, or the cache has %d entries", n)
	}
}
