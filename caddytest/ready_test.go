package caddytest

import (
	"crypto/x509"
	"fmt"
	"net/http"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// wantProbe checks the admin API's verdict on readiness, and the command that follows it.
func wantProbe(t *testing.T, c *Caddy, want bool) {
	t.Helper()
	wantExit(t, c, want, "status", "--probe")
	if ready := askStatus(t, c).Ready; ready == nil || *ready != want {
		t.Errorf("the field ready is absent, or not %v", want)
	}
}

// A pod is a Caddy with a readiness route.
type pod struct {
	*Caddy
	health string
	route  func(code int)
}

func startPod(t *testing.T, sites string) pod {
	health, route := readiness(t)
	return pod{publicCaddy(t).Start(sites + health), health, route}
}

func (p pod) wantReady(t *testing.T, want bool) {
	t.Helper()
	p.route(readyCode(want))
	wantProbe(t, p.Caddy, want)
}

func readyCode(ready bool) int {
	if ready {
		return http.StatusOK
	}
	return http.StatusServiceUnavailable
}

func TestNewPodIsUnreadyUntilEachMountHasWorked(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		files   pki.Files
		options []string
	}{
		"another host":            {leafOf("other.test").Secret(), nil},
		"for clients only":        {Issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)).Secret(), nil},
		"an expired intermediate": {Root.Intermediate("old", pki.Expired).Leaf().Secret(), nil},
		"outside its trust":       {selfSigned().Secret(), []string{"trust {\nsystem_roots\n}"}},
		"bootstrap":               {pki.Files{}, []string{"bootstrap", "names " + pki.Name}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := published(t, test.files)
			sound, _ := mounted(t, "sound.test")
			p := startPod(t, app(dir, test.options...)+site("sound.test", sound))
			p.wantReady(t, false)
			wantWorking(t, p.Caddy, dir, false)

			p.WantServed(upload(p.Caddy, dir, Issuer.Leaf()))
			p.wantReady(t, true)
			wantWorking(t, p.Caddy, dir, true)
		})
	}
}

func TestGlobCountsOnceATenantHasWorked(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	for i := range 5 {
		junk.Publish(dir + "/" + tenantName(i))
	}
	sound, _ := mounted(t, "sound.test")
	p := startPod(t, site("https://", mount(dir+"/*"))+site("sound.test", sound))
	p.wantReady(t, false)
	p.WantServed(upload(p.Caddy, dir+"/"+tenantName(3), leafOf(tenantName(3))))
	p.wantReady(t, true)
	wantExit(t, p.Caddy, false, "status")
}

func TestExpiryInARunningPod(t *testing.T) {
	t.Parallel()
	sound, _ := mounted(t, "other.test")
	for name, test := range map[string]struct {
		others string
		ready  bool
	}{
		"another site's mount works": {site("other.test", sound), true},
		"another site is managed":    {site("other.test"), true},
		"nothing else works":         {"", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := published(t, Issuer.Leaf().Secret())
			p := startPod(t, app(dir)+test.others)
			serveBriefly(t, p.Caddy, dir, pki.Name)
			p.AwaitState(dir, "current", "expired")
			if test.ready {
				awaitConnects(t, p.Caddy, "other.test")
			}
			p.wantReady(t, test.ready)
			wantWorking(t, p.Caddy, dir, false)

			p.Load(app(dir, "settle 1s") + test.others + p.health)
			p.wantReady(t, test.ready)
			upload(p.Caddy, dir, Issuer.Leaf())
			p.wantReady(t, true)
		})
	}
}

func TestReloadThatAddsAFaultyMountKeepsAPodReady(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	wrong, _ := mounted(t, "other.test")
	p := startPod(t, app(v.dir))
	p.Load(app(v.dir) + site("added.test", wrong) + p.health)
	p.WantServed(cert)
	p.wantReady(t, true)
	wantExit(t, p.Caddy, false, "status")
}

func TestReadinessOfAnUnknownTagFailsTheConfig(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	wantError(t, New(t).TryStart(site(pki.Name, mount(v.dir, "tags shop"), "tls_mount_ready {\ntags shpo\n}")), "shpo")
}

func TestReadinessByTags(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]func(c *Caddy, good, bad, health string) string{
		"Caddyfile": func(_ *Caddy, good, bad, health string) string {
			return app(good, "tags good") + site("bad.test", mount(bad, "tags bad")) + "http://" + health + ` {
				tls_mount_ready /good {
					tags good
				}
				tls_mount_ready /bad {
					tags bad
				}
				tls_mount_ready /both {
					tags good bad
				}
				tls_mount_ready /all
			}`
		},
		"JSON": func(c *Caddy, good, bad, health string) string {
			var routes []string
			for path, tags := range map[string]string{"good": `"good"`, "bad": `"bad"`, "both": `"good","bad"`, "all": ""} {
				routes = append(routes, fmt.Sprintf(`{"match":[{"path":["/%s"]}],"handle":[{"handler":"tls_mount_ready","tags":[%s]}]}`, path, tags))
			}
			config := c.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q,"tags":["good"]},{"path":%q,"tags":["bad"]}]}}`, good, bad))
			return strings.Replace(config, `"servers":{`, fmt.Sprintf(`"servers":{"health":{"listen":[%q],"routes":[%s]},`, health, strings.Join(routes, ",")), 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			good, bad := published(t, Issuer.Leaf().Secret()), published(t, Issuer.Leaf(pki.Names("bad.test"), pki.Expired).Secret())
			c, health := publicCaddy(t), "127.0.0.1:"+FreePort()
			c.Start(config(c, good, bad, health))
			want := func(routes map[string]bool) {
				t.Helper()
				for path, ready := range routes {
					resp, err := adminClient.Get("http://" + health + path)
					must(t, err)
					must(t, resp.Body.Close())
					if resp.StatusCode != readyCode(ready) {
						t.Errorf("%s answers %d, want %d", path, resp.StatusCode, readyCode(ready))
					}
				}
			}
			want(map[string]bool{"/good": true, "/bad": false, "/both": false, "/all": false})
			upload(c, bad, leafOf("bad.test"))
			want(map[string]bool{"/good": true, "/bad": true, "/both": true, "/all": true})

			serveBriefly(t, c, bad, "bad.test")
			c.AwaitState(bad, "current", "expired")
			want(map[string]bool{"/good": true, "/bad": false, "/both": true, "/all": true})
		})
	}
}
