package caddytest

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestStatusAndProbeForTheHostsOfAMount(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		cert        *pki.Cert
		option, tls string
		row         statusRow
		// missing is a host that the message must name.
		missing string
		ready   bool
	}{
		"both are covered":            {cert: leafFor("a.test", "b.test"), row: greenRow, ready: true},
		"one is covered":              {cert: leafFor("a.test"), row: exposedRow("lost_name"), missing: "b.test", ready: true},
		"hosts names the covered one": {cert: leafFor("a.test"), option: "hosts a.test", row: greenRow, ready: true},
		"none is covered":             {cert: leafFor("other.test"), row: exposedRow("lost_name"), missing: "a.test"},
		"the site cannot use the key": {cert: rsaLeafFor("a.test", "b.test"), tls: ecdsaSuiteOnly, row: exposedRow("wrong_key_type")},
		"only a SPIFFE ID":            {cert: leafFor("spiffe://example.test/app"), row: greenRow, ready: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := published(t, test.cert.Secret())
			c := publicCaddy(t).Start(siteOf("a.test b.test", mount(dir, test.option), test.tls))
			wantText(t, wantRow(t, c, dir, test.row).Error, test.missing)
			wantWorking(t, c, dir, test.row.serving)
			wantProbe(t, c, test.ready)
		})
	}
}

func TestUncoveredHostInJSONFailsStatus(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := publicCaddy(t)
	c.Start(cacheOnlyConfig(c, mountJSON{Path: v.dir, Hosts: []string{pki.Name, "b.test"}})).WantServed(cert)
	wantText(t, wantRow(t, c, v.dir, exposedRow("lost_name")).Error, "b.test")
	wantProbe(t, c, true)
}

func TestSecondMountCoversTheRestOfTheHosts(t *testing.T) {
	t.Parallel()
	first, a := issued(t, pki.Names("a.test"))
	second, b := issued(t, pki.Names("b.test"))
	c := publicCaddy(t).Start(siteOf("a.test b.test", mount(first.dir), mount(second.dir)))
	c.WantServed(a, b)
	wantRow(t, c, first.dir, greenRow)
	wantRow(t, c, second.dir, greenRow)
}

func TestWhichHostsAGlobMustCover(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		host, tls string
		missing   bool
	}{
		"an exact host":     {"b.test", "", true},
		"a wildcard host":   {"*.shop.test", "", false},
		"an on-demand host": {"b.test", "tls internal {\non_demand\n}", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base, cert, c := t.TempDir(), leafFor("a.test"), publicCaddy(t)
			cert.Secret().Publish(base + "/a")
			c.Globals += "auto_https disable_certs"
			c.Start(siteOf("a.test "+test.host, mount(base+"/*"), test.tls)).WantServed(cert)
			wantRow(t, c, base+"/a", greenRow)
			if test.missing {
				s := c.Await("", "has a row for the glob", func(s Status) bool { return s.Path == base+"/*" })
				wantText(t, s.Reason+" "+s.Error, "lost_name", test.host)
			}
			wantExit(t, c, !test.missing, "status")
			wantProbe(t, c, true)
		})
	}
}

func TestUnmanagedHostOfAnotherSiteFailsStatus(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names("a.test", "b.test"))
	config := site("a.test", mount(v.dir)) + site("b.test")
	c := publicCaddy(t).Start(config)
	acceptByRoute.wantSuccess(t, c, v.dir, upload(c, v.dir, leafFor("a.test")))
	if !refused(c, "b.test") {
		t.Fatal("b.test still gets a certificate")
	}
	wantOutput(t, c, false, []string{"status"}, "lost_name", "b.test")
	wantProbe(t, c, true)

	c.Load(config)
	awaitManaged(t, c, "b.test")
	wantExit(t, c, true, "status")
}

func TestExplainShowsWhatIsWrongWithAMount(t *testing.T) {
	t.Parallel()
	v, good := issued(t)
	neighbour, _ := issued(t, pki.Names("other.test"))
	config := app(v.dir) + site("other.test", mount(neighbour.dir))
	c := publicCaddy(t).Start(config)
	type mountFault struct{ Path, State, Reason, Error string }
	faultsFor := func(name string) []mountFault {
		var answer struct {
			Servers []struct{ Mounts []mountFault }
		}
		must(t, json.Unmarshal([]byte(c.get("/certmount/explain?name="+name)), &answer))
		return answer.Servers[0].Mounts
	}
	wantFaultShown := func(state string) {
		t.Helper()
		s := decided(c, v.dir)
		want := mountFault{v.dir, state, "key_mismatch", s.Error}
		if got := faultsFor(pki.Name); len(got) != 1 || got[0] != want {
			t.Errorf("explain lists the mounts %+v, want %+v", got, want)
		}
		if got := faultsFor("other.test"); len(got) > 0 {
			t.Errorf("for a site whose mount is sound, explain lists %+v", got)
		}
		out, _ := c.Run("certmount", "explain", pki.Name)
		wantText(t, out, v.dir, "key_mismatch")
	}
	awaitRemembered(c, good)

	v.put(Issuer.Leaf().Secret().With("tls.key", good.KeyPEM()))
	wantFaultShown("stale")
	c.WantServed(good)

	c.Stop()
	c.Start(config)
	wantFaultShown("failed")
}

func TestRemovedTenantIsLoggedAsInformation(t *testing.T) {
	t.Parallel()
	base := t.TempDir()
	tenant(base, 0)
	tenant(base, 1)
	c := publicCaddy(t).Start(site("", mount(base+"/*", "remove_after 200ms")))
	dir := base + "/" + tenantName(0)
	before := len(c.Logged(dir))

	// A rename takes the directory in one step, so Caddy sees no half-deleted files.
	must(t, os.Rename(dir, t.TempDir()+"/gone"))
	Eventually(t, "the tenant gets no certificate", func() bool { return refused(c, tenantName(0)) })
	Eventually(t, "the removal is logged", func() bool { return len(c.Logged(dir)) > before })
	c.Stop()
	for _, text := range c.Logged(dir)[before:] {
		if !strings.Contains(text, `"level":"info"`) {
			t.Errorf("the removal is not logged as information: %s", text)
		}
	}
}

func TestHeldPairsMessageNamesTheWaysOut(t *testing.T) {
	t.Parallel()
	for reason, held := range faultyLeaves() {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			c := publicCaddy(t).Start(app(v.dir))
			upload(c, v.dir, held)
			c.WantServed(good)
			s := decided(c, v.dir)
			if s.Reason != reason {
				t.Fatalf("the reason is %q, want %q", s.Reason, reason)
			}
			wantWaysOut(t, s)
			c.AwaitLog(v.dir, "certmount accept", "allow "+reason)
		})
	}
}
