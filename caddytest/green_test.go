package caddytest

import (
	"cmp"
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"net/http"
	"net/http/httputil"
	"os"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// withSystemRoots returns a Caddy whose system trusts only these CAs.
func withSystemRoots(t *testing.T, cas ...*pki.Cert) *Caddy {
	c := New(t)
	trust(cas...).Write(c.Dir)
	c.Env = append(c.Env, "SSL_CERT_FILE="+c.Dir+"/ca.crt", "SSL_CERT_DIR="+t.TempDir())
	return c
}

// chained is a Secret with exactly these certificates, the leaf first.
func chained(certs ...*pki.Cert) pki.Files {
	return certs[0].Secret().With("tls.crt", pki.Bundle(certs...))
}

func selfSigned(options ...pki.Option) *pki.Cert { return (*pki.Cert)(nil).Leaf(options...) }

func serialOf(cert *pki.Cert) string { return cert.SerialNumber.Text(16) }

// decided returns the status of a pair's mount once Caddy has read its files.
func decided(c *Caddy, path string) Status {
	c.T.Helper()
	c.Recheck()
	return c.Await(path, "has a status", func(s Status) bool { return s.Role != "trust" })
}

func wantState(t *testing.T, s Status, state, reason string) {
	t.Helper()
	if s.State != state || s.Reason != reason {
		t.Fatalf("%s is %s (%s), want %s (%s): %s", s.Path, s.State, s.Reason, state, reason, s.Error)
	}
}

func wantExit(t *testing.T, c *Caddy, want bool, args ...string) string {
	t.Helper()
	out, ok := c.Run(append([]string{"certmount"}, args...)...)
	if ok != want {
		t.Errorf("success of %q is %v, want %v:\n%s", args, ok, want, out)
	}
	return out
}

func wantMetric(t *testing.T, c *Caddy, name string, want float64) {
	t.Helper()
	if got, ok := c.Metrics()[name]; !ok || got != want {
		t.Errorf("%s is %v (present: %v), want %v", name, got, ok, want)
	}
}

func TestUpdateThatWouldBreakClientsIsHeldBack(t *testing.T) {
	t.Parallel()
	next := Root.Intermediate("next issuer").Leaf()
	for name, test := range map[string]struct {
		files  pki.Files
		reason string
	}{
		"another host":                       {Issuer.Leaf(pki.Names("other.test")).Secret(), "lost_name"},
		"a staging CA":                       {pki.NewCA("staging").Intermediate("staging issuer").Leaf().Secret(), "untrusted"},
		"self-signed":                        {selfSigned().Secret(), "untrusted"},
		"a new issuer's leaf, alone":         {chained(next), "untrusted"},
		"a new issuer's leaf, the old chain": {chained(next, Issuer), "untrusted"},
	} {
		t.Run(name, func(t *testing.T) {
			v, good := issued(t)
			c := withSystemRoots(t, Root).Start(app(v.dir))
			v.put(test.files)
			s := decided(c, v.dir)
			wantState(t, s, "stale", test.reason)
			wantText(t, s.Error, "allow "+test.reason)
			c.WantServed(good)
			wantMetric(t, c, series("rejections_total", v.dir, "server", test.reason), 1)

			c.Load(app(v.dir, "tags reloaded"))
			c.WantServed(good)

			c.Load(app(v.dir, "allow "+test.reason))
			Eventually(t, "allow lets it through", func() bool { return !shown(c).Equal(good.Certificate) })
		})
	}
}

func TestHeldPairFailsStatusAndSparesTheStoredOne(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	config := app(v.dir, "persist", "names "+pki.Name)
	c := withSystemRoots(t, Root).Start(config)
	awaitStored(c, good)
	v.put(selfSigned().Secret())
	wantState(t, decided(c, v.dir), "stale", "untrusted")
	wantExit(t, c, false, "status")
	wantExit(t, c, true, "status", "--probe")

	c.Stop()
	c.Start(config).WantServed(good)
	wantState(t, decided(c, v.dir), "stale", "untrusted")
}

func TestOrdinaryRenewalIsNeverHeldBack(t *testing.T) {
	t.Parallel()
	public := pki.NewCA("a root that issued none of these")
	const host = "www.app.test"
	only := pki.Names(host)
	for name, test := range map[string]struct {
		systemRoots []*pki.Cert
		next        *pki.Cert
	}{
		"the same issuer":           {[]*pki.Cert{Root}, Issuer.Leaf(pki.Names(host, "unused.test"))},
		"a new intermediate":        {[]*pki.Cert{Root}, Root.Intermediate("next issuer").Leaf(only)},
		"another trusted root":      {[]*pki.Cert{Root, public}, public.Intermediate("other issuer").Leaf(only)},
		"a wildcard for a name":     {[]*pki.Cert{Root}, Issuer.Leaf(pki.Names("*.app.test"))},
		"an unused name is dropped": {[]*pki.Cert{Root}, Issuer.Leaf(only)},
		"a private PKI's next root": {[]*pki.Cert{public}, pki.NewCA("next root").Leaf(only)},
		"the system has no roots":   {nil, pki.NewCA("next root").Leaf(only)},
	} {
		t.Run(name, func(t *testing.T) {
			v, _ := issued(t, pki.Names(host, "unused.test"))
			c := withSystemRoots(t, test.systemRoots...).Start(site(host, mount(v.dir)))
			v.put(test.next.Secret())
			wantState(t, decided(c, v.dir), "current", "")
			root, client := test.next.Parent, TLS(host, nil)
			client.RootCAs = pki.Pool(cmp.Or(root.Parent, root))
			state, err := Handshake(c.Addr, client)
			if must(t, err); !state.PeerCertificates[0].Equal(test.next.Certificate) {
				t.Error("the old certificate is served")
			}
			c.AwaitLog(`"serial":"`+serialOf(test.next)+`"`, root.Subject.CommonName)
		})
	}
}

func TestHeldPairTakesOverAtExpiry(t *testing.T) {
	t.Parallel()
	v, short := issued(t, pki.Valid(-time.Hour, 3*time.Second))
	c := withSystemRoots(t, Root).Start(app(v.dir, eventsOnly))
	held := selfSigned()
	v.put(held.Secret())
	Eventually(t, "the held pair is served", func() bool { return shown(c).Equal(held.Certificate) })
	if time.Now().Before(short.NotAfter) {
		t.Error("it took over from a valid certificate")
	}
}

func TestHostsInJSON(t *testing.T) {
	t.Parallel()
	v, good := issued(t, pki.Names("a.test", "b.test"))
	c := New(t)
	config := func(hosts string) string {
		return c.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q,"hosts":[%s]}]}}`, v.dir, hosts))
	}
	c.Start(config(`"a.test","b.test","never.test"`))
	next := v.rotate(pki.Names("a.test"))
	s := decided(c, v.dir)
	wantState(t, s, "stale", "lost_name")
	wantText(t, s.Error, "b.test")

	// Other hosts make no other mount, which would start from the files.
	c.Load(config(`"b.test"`))
	wantAccepted(t, c, "b.test", good)
	wantAccepted(t, c, "a.test", next)

	c.Load(config(`"a.test"`))
	c.WantServed(next)
	wantRow(t, c, v.dir, greenRow)
	Eventually(t, "b.test, which is no longer a host, gets no certificate", func() bool { return refused(c, "b.test") })
}

func TestTrustOption(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	bundle, nextRoot := newVolume(t, trust(Root)), pki.NewCA("next root")
	c := withSystemRoots(t, nextRoot).Start(app(v.dir, eventsOnly, block("trust", bundle.dir)))
	next := nextRoot.Leaf()
	v.put(next.Secret())
	wantState(t, decided(c, v.dir), "stale", "untrusted")
	c.WantServed(good)

	bundle.put(trust(Root, nextRoot))
	c.AwaitState(v.dir, "current", "")
	if !shown(c).Equal(next.Certificate) {
		t.Error("the pair is trusted now, and not served")
	}
}

func TestTrustOptionFailsNoStart(t *testing.T) {
	t.Parallel()
	v, good := newVolume(t, selfSigned().Secret()), Issuer.Leaf()
	c := withSystemRoots(t, Root).Start(app(v.dir, "trust {\nsystem_roots\n}"))
	wantState(t, decided(c, v.dir), "current", "untrusted")
	v.put(good.Secret())
	wantState(t, decided(c, v.dir), "current", "")
	c.WantServed(good)
}

func TestTrustOptionOfAnIdentity(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	bundle, b := newVolume(t, trust(Root)), newBackend(t).serve(backendCert(Root), Root)
	c := New(t)
	client := front(t, c, proxy(b.URL, block("trust", bundle.dir), block("identity", v.dir, block("trust", bundle.dir))))
	v.put(pki.NewCA("staging").Leaf().Secret())
	wantState(t, decided(c, v.dir), "stale", "untrusted")
	wantIdentity(t, client, good)
}

func TestLikelyFailureIsServedWithAWarning(t *testing.T) {
	t.Parallel()
	next, long := Root.Intermediate("next issuer").Leaf(), []string{pki.Name}
	for i := range 2000 {
		long = append(long, fmt.Sprintf("%060d.test", i))
	}
	weak := pki.Key(pki.Must(rsa.GenerateKey(rand.Reader, 1024)))
	for name, test := range map[string]struct {
		chain []*pki.Cert
		word  string
	}{
		"no intermediate":        {[]*pki.Cert{next}, "intermediate"},
		"the wrong intermediate": {[]*pki.Cert{next, Issuer}, "did not issue"},
		"self-signed":            {[]*pki.Cert{selfSigned()}, "self-signed"},
		"a short RSA key":        {[]*pki.Cert{Issuer.Leaf(weak), Issuer}, "RSA"},
		"a long chain":           {[]*pki.Cert{Issuer.Leaf(pki.Names(long...)), Issuer}, "KiB"},
	} {
		t.Run(name, func(t *testing.T) {
			v, _ := issued(t)
			c := withSystemRoots(t).Start(app(v.dir))
			v.put(chained(test.chain...))
			s := decided(c, v.dir)
			wantState(t, s, "current", "")
			if !shown(c).Equal(test.chain[0].Certificate) {
				t.Error("it is not served")
			}
			wantText(t, strings.Join(s.Warnings, "\n"), test.word)
		})
	}
}

func TestUncoveredHostIsAWarningWithAllowLostName(t *testing.T) {
	t.Parallel()
	a, _ := issued(t, pki.Names("a.test"))
	b, _ := issued(t, pki.Names("b.test"))
	c := New(t)
	c.Globals = "auto_https off"
	const hosts = "a.test:{$PORT}, b.test"
	c.Start(site(hosts, mount(a.dir, "allow lost_name")))
	wantText(t, strings.Join(decided(c, a.dir).Warnings, "\n"), "b.test")
	wantWorking(t, c, a.dir, true)

	c.Load(site(hosts, mount(a.dir, "allow lost_name"), mount(b.dir)))
	for _, s := range c.Recheck() {
		if len(s.Warnings) > 0 {
			t.Errorf("each host has a mount, and %s warns: %q", s.Path, s.Warnings)
		}
	}
}

func TestMountThatAnotherShadowsIsAWarning(t *testing.T) {
	t.Parallel()
	first, _ := issued(t)
	second, _ := issued(t)
	c := Start(t, site(pki.Name, mount(first.dir), mount(second.dir)))
	if s := decided(c, first.dir); len(s.Warnings) > 0 {
		t.Errorf("the mount that is served warns: %q", s.Warnings)
	}
	wantText(t, strings.Join(decided(c, second.dir).Warnings, "\n"), pki.Name)
}

// readiness returns a site with tls_mount_ready, and a check of its answer.
func readiness(t *testing.T) (config string, want func(code int)) {
	url := "http://127.0.0.1:" + FreePort()
	return url + " {\ntls_mount_ready /ready\nrespond 418\n}\n", func(code int) {
		t.Helper()
		for path, code := range map[string]int{"/ready": code, "/other": http.StatusTeapot} {
			resp, err := adminClient.Get(url + path)
			must(t, err)
			answer := string(pki.Must(httputil.DumpResponse(resp, true)))
			if resp.Body.Close(); resp.StatusCode != code {
				t.Errorf("%s answers %d, want %d", path, resp.StatusCode, code)
			}
			if strings.Contains(answer, os.TempDir()) || strings.Contains(answer, ".test") {
				t.Errorf("the answer reveals a path or a name:\n%s", answer)
			}
		}
	}
}

func TestReadyHandlerNeedsNoAdminEndpoint(t *testing.T) {
	t.Parallel()
	v, tenants, c := newVolume(t, pki.Files{}), t.TempDir(), New(t)
	junk.Publish(tenants + "/broken")
	Issuer.Leaf(pki.Names("tenant.test")).Secret().Publish(tenants + "/sound")
	health, wantReady := readiness(t)
	c.Globals = "admin off"
	c.Start(app(v.dir, "bootstrap", "names "+pki.Name) + site("", mount(tenants+"/*")) + health)
	wantReady(http.StatusServiceUnavailable)

	cert := v.rotate()
	c.AwaitServed(cert)
	c.AwaitLog(`"serial":"` + serialOf(cert) + `"`)
	wantReady(http.StatusOK)

	v.put(junk)
	c.AwaitLog(v.dir, "malformed")
	wantReady(http.StatusOK)
}

func TestEmptyGlobHasARow(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	pattern := dir + "/*"
	c := Start(t, site("", mount(pattern)))
	s := decided(c, pattern)
	if wantState(t, s, "current", ""); s.Path != pattern || len(s.Warnings) == 0 {
		t.Errorf("want a warning under the pattern, got %+v", s)
	}
	wantMetric(t, c, series("serving", pattern, "server"), 1)
	wantExit(t, c, true, "status", "--probe")

	c.AwaitServed(tenant(dir, 0))
	if statuses := c.Recheck(); len(statuses) != 1 || statuses[0].Path == pattern {
		t.Errorf("want only the tenant's row, got %+v", statuses)
	}
}

func TestMetricsGiveLifetimeAndWhetherItIsReal(t *testing.T) {
	t.Parallel()
	day, cert := issued(t, pki.Valid(-time.Hour, 23*time.Hour))
	expired, _ := issued(t, pki.Names("expired.test"), pki.Expired)
	late := t.TempDir()
	c := New(t)
	c.Globals = "auto_https off"
	c.Start(app(day.dir) + site("expired.test", mount(expired.dir)) + site("late.test", mount(late, "bootstrap", "names late.test")))
	wantMetric(t, c, series("not_before_timestamp_seconds", day.dir, "server"), float64(cert.NotBefore.Unix()))
	wantMetric(t, c, series("not_after_timestamp_seconds", day.dir, "server"), float64(cert.NotAfter.Unix()))
	for dir, want := range map[string]float64{day.dir: 1, expired.dir: 0, late: 0} {
		wantMetric(t, c, series("serving", dir, "server"), want)
	}
}

func TestCheckValidForAndTrust(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Valid(-time.Hour, 20*24*time.Hour))
	right, wrong := newVolume(t, trust(Root)), newVolume(t, trust(pki.NewCA("other")))
	for name, test := range map[string]struct {
		flags []string
		ok    bool
		says  string
	}{
		"valid for long enough": {[]string{"--valid-for", "10d"}, true, v.dir},
		"expires sooner":        {[]string{"--valid-for", "30d"}, false, "expires"},
		"trusted":               {[]string{"--trust", right.dir}, true, v.dir},
		"untrusted":             {[]string{"--trust", wrong.dir}, false, "untrusted"},
		"no such bundle":        {[]string{"--trust", right.dir + "/typo"}, false, "missing"},
	} {
		t.Run(name, func(t *testing.T) {
			wantText(t, wantExit(t, New(t), test.ok, append([]string{"check", v.dir}, test.flags...)...), test.says)
		})
	}
}
