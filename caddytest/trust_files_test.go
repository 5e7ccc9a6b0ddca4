package caddytest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests which files a running trust mount takes its CAs from.

func (c *Caddy) awaitAdmitted(t *testing.T, client *pki.Cert) {
	t.Helper()
	Eventually(t, "serial "+serialOf(client)+" is admitted", func() bool { return Request(c.Addr, TLS(pki.Name, client)) == nil })
}

func (c *Caddy) awaitTurnedAway(t *testing.T, client *pki.Cert) {
	t.Helper()
	Eventually(t, "serial "+serialOf(client)+" is refused", func() bool { return isAlert(Request(c.Addr, TLS(pki.Name, client))) })
}

func TestFileThatLeavesAGlobEndsItsTrustBesideADamagedFile(t *testing.T) {
	t.Parallel()
	partner, other := pki.NewCA("partner"), pki.NewCA("other")
	alone := pki.Files{"partner.pem": pki.Bundle(partner)}
	both, cut := alone.With("other.pem", pki.Bundle(other)), pki.Bundle(other)[:200]
	for name, row := range map[string]struct {
		before, after pki.Files
		admitted      []*pki.Cert
		reason        string
	}{
		"only a new damaged file is left": {alone, pki.Files{"new.pem": cut}, nil, "malformed"},
		"only a new empty file is left":   {alone, pki.Files{"new.pem": nil}, nil, "empty"},
		"a sound file is left too":        {both, pki.Files{"new.pem": cut, "other.pem": pki.Bundle(other)}, []*pki.Cert{other.Leaf()}, "malformed"},
		"the other file becomes damaged":  {both, pki.Files{"other.pem": cut}, []*pki.Cert{other.Leaf()}, "malformed"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cas := newVolume(t, row.before)
			c := verifying(t, cas.dir, "bundle *.pem")
			c.wantAdmitted(t, partner.Leaf())
			cas.put(row.after)
			s := c.trustStatus(t)
			c.wantTurnedAway(t, partner.Leaf())
			c.wantAdmitted(t, row.admitted...)
			if s.Reason != row.reason {
				t.Errorf("the reason is %q, want %q: %s", s.Reason, row.reason, s.Error)
			}
		})
	}
}

// verifyingSeveral starts a site whose verifier has two paths.
func verifyingSeveral(t *testing.T, dirs [2]string, option string) *Caddy {
	t.Helper()
	pair, _ := mounted(t, pki.Name)
	return Start(t, site(pki.Name, pair, clientAuth(fmt.Sprintf("verifier mount %q %q {\n%s\n}", dirs[0], dirs[1], option))))
}

func TestEachOfSeveralPathsKeepsItsLastGoodContent(t *testing.T) {
	t.Parallel()
	unmount := func(dir string) { pki.Check(os.Rename(dir, dir+".gone")) }
	for accident, befall := range map[string]func(dir, file string){
		"vanishes":         func(dir, _ string) { unmount(dir) },
		"loses its volume": func(dir, _ string) { unmount(dir); pki.Files{}.Write(dir) },
		"is damaged":       func(dir, file string) { pki.Files{file: pki.Bundle(Root)[:200]}.Write(dir) },
	} {
		for bundle, row := range map[string]struct{ option, file string }{"the default bundle": {"", "ca.crt"}, "a glob": {"bundle *.pem", "a.pem"}} {
			for broken, which := range []string{"the first path", "the second path"} {
				t.Run(bundle+"/"+which+" "+accident, func(t *testing.T) {
					t.Parallel()
					files := func(ca *pki.Cert) pki.Files { return pki.Files{row.file: pki.Bundle(ca)} }
					base, sound := t.TempDir(), 1-broken
					dirs := [2]string{filepath.Join(base, "a"), filepath.Join(base, "b")}
					cas := [2]*pki.Cert{pki.NewCA("a"), pki.NewCA("b")}
					files(cas[0]).Write(dirs[0])
					files(cas[1]).Write(dirs[1])
					c := verifyingSeveral(t, dirs, row.option)

					befall(dirs[broken], row.file)
					s := c.trustStatus(t)
					c.wantAdmitted(t, cas[0].Leaf(), cas[1].Leaf())
					if s.State != "stale" {
						t.Errorf("the mount is %s, want stale", s.State)
					}
					wantText(t, s.Error, dirs[broken])

					next := pki.NewCA("next")
					files(next).Write(dirs[sound])
					c.Recheck()
					c.wantAdmitted(t, next.Leaf(), cas[broken].Leaf())
					c.wantTurnedAway(t, cas[sound].Leaf())

					files(cas[broken]).Write(dirs[broken])
					c.wantTrust(t, "current", "", 0)
				})
			}
		}
	}
}

func TestRunningMountKeepsItsBundleName(t *testing.T) {
	t.Parallel()
	running, newcomer := pki.NewCA("running"), pki.NewCA("newcomer")
	files := pki.Files{"ca-bundle.crt": pki.Bundle(running)}
	for name, row := range map[string]struct {
		option, appears string
		ambiguous       bool
	}{
		"an earlier name appears": {"", "ca.crt", true},
		"a later name appears":    {"", "service-ca.crt", false},
		"the bundle is named":     {"bundle ca-bundle.crt", "ca.crt", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cas := newVolume(t, files)
			c := verifying(t, cas.dir, row.option, eventsOnly)
			cas.put(files.With(row.appears, pki.Bundle(newcomer)))
			if row.ambiguous {
				wantText(t, c.AwaitState(cas.dir, "stale", "ambiguous").Error, "a restart would trust", "ca.crt", "accept --role trust")
			} else {
				c.wantTrust(t, "current", "", 0)
			}
			c.wantAdmitted(t, running.Leaf())
			c.wantTurnedAway(t, newcomer.Leaf())

			cas.put(files.With(row.appears, pki.Bundle(newcomer)).With("ca-bundle.crt", pki.Bundle(running, Root)))
			c.awaitAdmitted(t, Root.Leaf())
			cas.put(files)
			c.wantTrust(t, "current", "", 0)
		})
	}
}

func TestTransportFollowsTrustedCACerts(t *testing.T) {
	t.Parallel()
	old, next, second := pki.NewCA("old"), pki.NewCA("next"), pki.NewCA("second")
	b, cas, c := newBackend(t).serve(backendCert(old)), newVolume(t, trust(old)), New(t)
	files := cas.dir + "/ca.crt " + published(t, trust(second)) + "/ca.crt"
	client := front(t, c, proxy(b.URL, "tls_trusted_ca_certs "+files, "keepalive off"))
	must(t, client.Try())

	cas.put(trust(next))
	c.Recheck()
	wantError(t, client.Try(), "status 502")
	for _, ca := range []*pki.Cert{next, second} {
		b.serve(backendCert(ca))
		if err := client.Try(); err != nil {
			t.Errorf("an upstream of %s is refused: %v", ca.Subject, err)
		}
	}

	cas.put(pki.Files{"ca.crt": []byte("junk")})
	c.wantTrust(t, "stale", "malformed", 0)
	b.serve(backendCert(next))
	must(t, client.Try())
}
