package caddytest

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/quic-go/quic-go/http3"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestThousandRotationsUnderHandshakes(t *testing.T) {
	heavy(t)
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir, eventsOnly))
	load := Hammer(t, c.Handshakes(pki.Name), c.Handshakes(pki.Name))
	for i := range 1000 {
		// Most swaps come on the heels of the last, and so in mid-read.
		if cert := v.rotate(); i%3 == 0 {
			c.AwaitServed(cert)
		}
	}
	t.Logf("%d handshakes", load.Stop())
	if n, lines := c.Cached(pki.Name), c.Logged("rejected"); n != 1 || len(lines) > 0 {
		t.Fatalf("the cache has %d entries, and the log %q", n, lines)
	}
}

func TestConnectionsLiveThroughARotation(t *testing.T) {
	t.Parallel()
	v, old := issued(t, pki.Names(pki.Name, "127.0.0.1"))
	b := newBackend(t)
	b.Start()
	c := Start(t, site("", mount(v.dir), "reverse_proxy "+b.URL))
	shows := func(client *http.Client, url string, cert *pki.Cert) {
		t.Helper()
		resp, err := client.Get(url)
		must(t, err)
		must(t, resp.Body.Close())
		if resp.StatusCode != http.StatusOK || !resp.TLS.PeerCertificates[0].Equal(cert.Certificate) {
			t.Fatalf("%s gave %s on serial %x", resp.Proto, resp.Status, resp.TLS.PeerCertificates[0].SerialNumber)
		}
	}
	overHTTP3 := func(cert *pki.Cert) {
		t.Helper()
		transport := &http3.Transport{TLSClientConfig: TLS(pki.Name, nil)}
		defer transport.Close()
		shows(&http.Client{Transport: transport, Timeout: patience}, "https://"+c.Addr, cert)
	}
	kept := []*Client{NewClient(c.Addr, TLS(pki.Name, nil), false), NewClient(c.Addr, TLS(pki.Name, nil), true)}
	for _, client := range kept {
		shows(&client.Client, client.URL, old)
	}
	overHTTP3(old)
	finish := b.inFlight(t, c)

	next := v.rotate(pki.Names(pki.Name, "127.0.0.1"))
	c.AwaitServed(next)
	finish()
	for _, client := range kept {
		shows(&client.Client, client.URL, old) // so it is the same connection
	}
	overHTTP3(next)
	shows(&NewClient(c.Addr, TLS("127.0.0.1", nil), false).Client, "https://127.0.0.1", next)
}

func TestTwoKeyTypesForOneSite(t *testing.T) {
	t.Parallel()
	rsaKey := pki.Key(pki.Must(rsa.GenerateKey(rand.Reader, 2048)))
	rsaVolume, _ := issued(t, rsaKey)
	ecVolume, _ := issued(t)
	c := Start(t, site(pki.Name, mount(ecVolume.dir), mount(rsaVolume.dir)))
	wanted := map[uint16]*pki.Cert{
		tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256:   rsaVolume.rotate(rsaKey),
		tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256: ecVolume.rotate(),
	}
	c.Recheck()
	c.WantServed(wanted[tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256]) // the first in the config stays first
	for suite, cert := range wanted {
		config := TLS(pki.Name, nil)
		config.MaxVersion, config.CipherSuites = tls.VersionTLS12, []uint16{suite}
		if state, err := Handshake(c.Addr, config); err != nil || !state.PeerCertificates[0].Equal(cert.Certificate) {
			t.Fatalf("%s: %v", tls.CipherSuiteName(suite), err)
		}
	}
}

func TestClientWithoutSNI(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	other, _ := issued(t, pki.Names("other.test"))
	for globals, host := range map[string]string{"": "", "default_sni " + pki.Name: pki.Name} {
		c := New(t)
		c.Globals = globals
		c.Start(site("other.test", mount(other.dir)) + site(host, mount(v.dir)))
		cert := v.rotate()
		c.AwaitServed(cert)
		if state, err := Handshake(c.Addr, Unverified("")); err != nil || !state.PeerCertificates[0].Equal(cert.Certificate) {
			t.Fatalf("host %q: %v", host, err)
		}
	}
}

func TestPinnedSiteServesALeafWithOnlyAURI(t *testing.T) {
	t.Parallel()
	id := pki.Names("spiffe://test/server")
	v, _ := issued(t, id)
	c := Start(t, site("", mount(v.dir)))
	cert := v.rotate(id)
	c.Recheck()
	if state, err := Handshake(c.Addr, Unverified(pki.Name)); err != nil || !state.PeerCertificates[0].Equal(cert.Certificate) {
		t.Fatalf("serial %x is not served: %v", cert.SerialNumber, err)
	}
}

func TestProjectedVolume(t *testing.T) {
	t.Parallel()
	b := Issuer.Leaf(pki.Names("b.test"))
	both := func(a *pki.Cert) pki.Files {
		return pki.Files{"a/tls.crt": a.ChainPEM(), "a/tls.key": a.KeyPEM(), "b/tls.crt": b.ChainPEM(), "b/tls.key": b.KeyPEM()}
	}
	v := newVolume(t, both(Issuer.Leaf()))
	c := Start(t, app(v.dir+"/a", eventsOnly)+site("b.test", mount(v.dir+"/b", eventsOnly)))
	for range 5 {
		a := Issuer.Leaf()
		v.put(both(a))
		c.AwaitServed(a, b)
	}
	if lines := c.Logged(v.dir + `/b"`); len(lines) != 1 {
		t.Fatalf("the neighbour's same bytes were news: %q", lines)
	}
}

func TestSecretOrDirectoryGoesAndComesBack(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := Start(t, app(v.dir, eventsOnly))
	Hammer(t, c.Handshakes(pki.Name))
	for _, remove := range []func(){
		func() { v.put(pki.Files{}) },
		func() { pki.Check(os.RemoveAll(v.dir)) },
		func() { pki.Check(os.Rename(v.dir, v.dir+".away")) },
	} {
		remove()
		c.AwaitState(v.dir, "stale", "missing")
		c.WantServed(cert)
		cert = Issuer.Leaf()
		v = volumeAt(v.dir, cert.Secret())
		c.AwaitServed(cert)
		cert = v.rotate()
		c.AwaitServed(cert)
	}
}

func TestHalvesArriveApart(t *testing.T) {
	t.Parallel()
	dir, served := t.TempDir(), Issuer.Leaf()
	served.Secret().Write(dir)
	c := Start(t, app(dir, eventsOnly))
	Hammer(t, c.Handshakes(pki.Name))
	for _, order := range [][]string{{"tls.crt", "tls.key"}, {"tls.key", "tls.crt"}} {
		next := Issuer.Leaf()
		pki.Files{order[0]: next.Secret()[order[0]]}.Write(dir)
		c.AwaitState(dir, "stale", "key_mismatch")
		c.WantServed(served)
		pki.Files{order[1]: next.Secret()[order[1]]}.Write(dir)
		c.AwaitServed(next)
		served = next
	}
}

func TestIssuersClockIsAhead(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir, eventsOnly))
	load := Hammer(t, c.Handshakes(pki.Name)) // it verifies, so an early swap fails it
	c.AwaitServed(v.rotate(pki.Valid(3*time.Second, time.Hour)))
	load.Pause(1)
}

func TestPollOnly(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c := Start(t, app(v.dir, "poll_only", "poll_interval 50ms"))
	c.AwaitServed(v.rotate())
	if n := c.Usage().Watches; n != 0 {
		t.Fatalf("it has %d watches", n)
	}
}

func TestPlaceholders(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := New(t)
	fleet, tenantCert := t.TempDir(), Issuer.Leaf()
	tenantCert.Secret().Publish(fleet + "/a")
	c.Env = append(c.Env, "CERTS="+v.dir, "MANY="+fleet+"/*")
	c.Start(app("{env.CERTS}/")).WantServed(cert)
	wantError(t, c.TryLoad(app("{env.UNSET}/tls")), "env.UNSET")
	c.Load(app("{env.MANY}"))
	c.AwaitServed(tenantCert)
}

func TestJSONOptions(t *testing.T) {
	t.Parallel()
	first, _ := issued(t)
	tagged, _ := issued(t)
	c := New(t)
	config := c.Config(`{"certificates":{"load_mounts":[{"path":"` + first.dir + `"},{"path":"` + tagged.dir + `","tags":["blue"]}]}}`)
	c.Start(strings.Replace(config, `[{}]`, `[{"certificate_selection":{"any_tag":["blue"]}}]`, 1)).AwaitServed(tagged.rotate())

	for options, want := range map[string]string{
		`{}`: "needs a path", `{"path":"/m","frobnicate":1}`: "unknown field", `{"path":"/m","settle":-1}`: "must be positive",
		`{"path":"/m","allow":["empty"]}`: "cannot be allowed", `{"path":"/m","persist":true}`: "need names",
	} {
		wantError(t, c.TryLoad(c.Config(`{"certificates":{"load_mounts":[`+options+`]}}`)), want)
	}
}
