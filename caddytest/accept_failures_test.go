package caddytest

import (
	"net/http"
	"net/url"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestAcceptFailsWithNothingToOverride(t *testing.T) {
	t.Parallel()
	inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
		v, _ := issued(t)
		c := publicCaddy(t).Start(app(v.dir, "persist"))
		renewed := upload(c, v.dir, Issuer.Leaf())
		awaitStored(c, renewed)
		way.wantFailure(t, c, v.dir, http.StatusConflict)

		// An accept that came too early must not let the next delivery through.
		upload(c, v.dir, fromOwnCA(pki.Name))
		c.WantServed(renewed)
		wantRow(t, c, v.dir, guardedRow("untrusted"))
	})
}

func TestAcceptOfUnusableFilesChangesNothing(t *testing.T) {
	t.Parallel()
	for reason, files := range map[string]pki.Files{
		"malformed":    junk,
		"missing":      {},
		"key_mismatch": Issuer.Leaf().Secret().With("tls.key", Issuer.Leaf().KeyPEM()),
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
				v, good := issued(t)
				config := app(v.dir, "persist")
				c := publicCaddy(t).Start(config)
				awaitStored(c, good)
				upload(c, v.dir, fromOwnCA(pki.Name))
				v.put(files)
				way.wantFailure(t, c, v.dir, http.StatusConflict, reason)
				c.WantServed(good)

				c.Kill()
				c.Start(config).WantServed(good)
			})
		})
	}
}

func TestAcceptNeedsThePathOfOneMount(t *testing.T) {
	t.Parallel()
	base := t.TempDir()
	good, dir := tenant(base, 0), base+"/"+tenantName(0)
	c := publicCaddy(t).Start(site("", mount(base+"/*")))
	upload(c, dir, fromOwnCA(tenantName(0)))
	for name, test := range map[string]struct {
		path string
		code int
	}{
		"no path":                 {"", http.StatusBadRequest},
		"a glob's pattern":        {base + "/*", http.StatusBadRequest},
		"a glob's base":           {base, http.StatusNotFound},
		"a path that is no mount": {dir + "-typo", http.StatusNotFound},
	} {
		for _, way := range []acceptWay{acceptByCommand, acceptByRoute} {
			t.Run(name+", by "+string(way), func(t *testing.T) {
				way.wantFailure(t, c, test.path, test.code)
				wantAccepted(t, c, tenantName(0), good)
			})
		}
	}
	t.Run("GET", func(t *testing.T) {
		if code, answer := c.Call(http.MethodGet, "/certmount/accept?path="+url.QueryEscape(dir), ""); code != http.StatusMethodNotAllowed {
			t.Errorf("the answer is %d, want 405: %s", code, answer)
		}
		wantAccepted(t, c, tenantName(0), good)
	})
}

func TestAcceptTakesEffectInMemoryWhileStorageIsDown(t *testing.T) {
	t.Parallel()
	inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
		v, first := issued(t)
		c := publicCaddy(t)
		c.Globals += "storage unreliable"
		awaitStored(c.Start(app(v.dir, "persist")), first)
		awaitRemembered(c, first)
		c.Call(http.MethodPost, "/test/storage?habit=fails", "")
		next := upload(c, v.dir, fromOwnCA(pki.Name))

		way.wantFailure(t, c, v.dir, http.StatusInternalServerError, "storage")
		wantAccepted(t, c, pki.Name, next)
		wantRow(t, c, v.dir, greenRow)

		// What storage still has must not come back into service.
		c.Call(http.MethodPost, "/test/storage?habit=works", "")
		c.Load(app(v.dir, "persist"))
		awaitStored(c, next)
		wantAccepted(t, c, pki.Name, next)
		wantRow(t, c, v.dir, greenRow)
	})
}
