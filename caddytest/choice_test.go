package caddytest

import (
	"cmp"
	"maps"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func wantChecked(t *testing.T, c *Caddy, path string, want *pki.Cert) {
	t.Helper()
	if got := ParseStatuses(wantExit(t, c, true, "check", "--json", path))[0].Served; got == nil || got.Serial != serialOf(want) {
		t.Errorf("check picks %+v, want serial %s", got, serialOf(want))
	}
}

func TestSameFilesGiveTheSamePair(t *testing.T) {
	t.Parallel()
	const year = 365 * 24 * time.Hour
	old, other := Issuer.Leaf(), Issuer.Leaf()
	renewed := Issuer.Leaf(pki.Key(old.Key), pki.Valid(-time.Minute, year))
	early := Issuer.Leaf(pki.Key(old.Key), pki.Valid(time.Hour, year))
	broken := Root.Intermediate("old", pki.Expired).Leaf(pki.Key(old.Key), pki.Valid(-time.Minute, year))
	shorter := Issuer.Leaf(pki.Key(old.Key), pki.Valid(-time.Minute, time.Hour))
	unpacked := pki.Files{"5e1f.crt": old.ChainPEM(), "site.key": old.KeyPEM()}
	for name, test := range map[string]struct {
		first, added pki.Files
		want         *pki.Cert
	}{
		"a renewal beside the old leaf": {unpacked, pki.Files{"9b04.crt": renewed.ChainPEM()}, renewed},
		"a renewal that sorts first":    {unpacked, pki.Files{"0a11.crt": renewed.ChainPEM()}, renewed},
		"a renewal not yet valid":       {unpacked, pki.Files{"9b04.crt": early.ChainPEM()}, old},
		"a renewal that does not work":  {unpacked, pki.Files{"9b04.crt": broken.ChainPEM()}, old},
		"a renewal that ends sooner":    {unpacked, pki.Files{"9b04.crt": shorter.ChainPEM()}, old},
		"two leaves in one file":        {old.Secret(), pki.Files{"tls.crt": pki.Bundle(early, old, Issuer)}, old},
		"a Secret beside certbot's":     {pki.Files{"fullchain.pem": old.ChainPEM(), "privkey.pem": old.KeyPEM()}, other.Secret(), other},
		"a Secret beside any names":     {unpacked, other.Secret(), other},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			test.first.Write(dir)
			c := publicCaddy(t).Start(app(dir, eventsOnly))
			test.added.Write(dir)
			c.AwaitServed(test.want)
			wantState(t, decided(c, dir), "current", "")
			c.WantServed(test.want)
			c.Kill()
			c.Start(app(dir)).WantServed(test.want)
			wantChecked(t, c, dir, test.want)
		})
	}
}

func TestRunningMountThatKeepsItsChoiceWarns(t *testing.T) {
	t.Parallel()
	good, leftOver := Issuer.Leaf(), Issuer.Leaf(pki.Valid(-48*time.Hour, time.Hour))
	for name, added := range map[string]pki.Files{
		"a second pair":                   {"z.crt": leftOver.ChainPEM(), "z.key": leftOver.KeyPEM()},
		"a broken pair beside an old one": {"z.pem": pki.Join(leftOver.ChainPEM(), leftOver.KeyPEM()), "app.test.crt": nil, "app.test.key": nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			files := flatPair(good)
			v := newVolume(t, files)
			c := Start(t, app(v.dir))
			maps.Copy(files, added)
			v.put(files)
			wantText(t, strings.Join(decided(c, v.dir).Warnings, "\n"), "a restart would")
			c.WantServed(good)
		})
	}
}

func TestLeafAheadOfItsChainIsNotServedAlone(t *testing.T) {
	t.Parallel()
	private := pki.NewCA("private root")
	for name, issuers := range map[string][2]*pki.Cert{
		"a public CA":                 {Issuer, Root.Intermediate("next")},
		"a private CA":                {private.Intermediate("first"), private.Intermediate("next")},
		"a private CA that stays too": {private.Intermediate("only"), nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			good, next := issuers[0].Leaf(), cmp.Or(issuers[1], issuers[0]).Leaf(pki.Valid(-time.Minute, time.Hour))
			files := pki.Files{"site.cer": pki.Bundle(good), "site.key": good.KeyPEM(), "fullchain.cer": good.ChainPEM()}
			v := newVolume(t, files)
			config := app(v.dir, "persist")
			c := publicCaddy(t).Start(config)
			awaitStored(c, good)
			files = files.With("site.cer", pki.Bundle(next)).With("site.key", next.KeyPEM())
			v.put(files)
			want := next // the old chain has its issuer
			if issuers[1] != nil {
				want = good
			}
			before := decided(c, v.dir)
			wantAccepted(t, c, pki.Name, want)
			c.Stop()
			wantAccepted(t, c.Start(config), pki.Name, want)
			wantState(t, decided(c, v.dir), before.State, before.Reason)
			v.put(files.With("fullchain.cer", next.ChainPEM()))
			awaitAccepted(t, c, pki.Name, next)
		})
	}
}

func TestFileMountOfOpenWrtServesTheChain(t *testing.T) {
	t.Parallel()
	cert, dir := Issuer.Leaf(), t.TempDir()
	pki.Files{
		"app.test.crt": pki.Bundle(cert), "app.test.key": cert.KeyPEM(), "app.test.chain.crt": pki.Bundle(Issuer),
		"app.test.fullchain.crt": cert.ChainPEM(), "app.test.combined.crt": pki.Join(cert.ChainPEM(), cert.KeyPEM()),
	}.Write(dir)
	for _, name := range []string{"app.test.crt", "app.test.fullchain.crt", "*.crt"} {
		t.Run(name, func(t *testing.T) { Start(t, app(dir+"/"+name)).WantServed(cert) })
	}
}

func TestIssuerIsFoundUnderAnotherSpelling(t *testing.T) {
	t.Parallel()
	cert, respelled := Issuer.Leaf(), Root.Intermediate("Test  ISSUER", pki.Key(Issuer.Key))
	dir := published(t, chained(cert).With("ca.crt", pki.Bundle(respelled)))
	// Go's client compares names as bytes, so this one only looks.
	state, err := Handshake(Start(t, app(dir)).Addr, Unverified(pki.Name))
	if must(t, err); len(state.PeerCertificates) != 2 {
		t.Fatalf("%d certificates are served, want the leaf and its issuer", len(state.PeerCertificates))
	}
}

func TestWriteThroughTheLinksOfACopiedVolumeIsSeen(t *testing.T) {
	t.Parallel()
	for name, pattern := range map[string]string{"a directory": "/copy", "a glob": "/*"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, _ := issued(t)
			base := t.TempDir()
			must(t, exec.Command("cp", "-a", v.dir, base+"/copy").Run())
			c := Start(t, app(base+pattern, "poll_interval 20ms"))
			for range 2 {
				next := Issuer.Leaf()
				next.Secret().Write(base + "/copy")
				c.AwaitServed(next)
			}
		})
	}
}

func TestDirectoryThatIsMadeAgainWhileHeldOpenIsSeen(t *testing.T) {
	t.Parallel()
	for name, pattern := range map[string]string{"a directory": "/base/a", "a glob": "/base/*", "a file": "/base/a/tls.crt"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			top := t.TempDir()
			Issuer.Leaf().Secret().Write(top + "/base/a")
			c := Start(t, app(top+pattern, eventsOnly))
			for _, dir := range []string{top + "/base/a", top + "/base"} {
				held := pki.Must(os.Open(dir))
				t.Cleanup(func() { held.Close() })
				for _, name := range pki.Must(held.Readdirnames(0)) {
					must(t, os.RemoveAll(dir+"/"+name))
				}
				c.Recheck()
				c.AwaitState("", "stale", "missing")
				must(t, os.Remove(dir))
				next := Issuer.Leaf()
				next.Secret().Write(top + "/base/a")
				c.AwaitServed(next)
			}
		})
	}
}
