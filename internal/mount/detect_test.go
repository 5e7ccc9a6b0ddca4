package mount

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestDetection(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		issued, other := r.CA.Leaf(), r.CA.Leaf()
		chain, key, junk := issued.ChainPEM(), issued.KeyPEM(), []byte("junk")
		clutter := pki.Files{"site.pem": chain, "site.key": key}
		for i := range 500 {
			clutter[fmt.Sprint("report", i, ".txt")] = junk
		}
		for name, c := range map[string]struct {
			files  pki.Files
			chosen []string
			reason fault.Reason
		}{
			"a known layout beats content": {files: issued.Secret().With("a.pem", pki.Join(other.ChainPEM(), other.KeyPEM())), chosen: []string{"tls.crt", "tls.key"}},
			"the fullest chain":            {files: pki.Files{"a.cer": pki.Bundle(issued), "b.cer": chain, "k": key}, chosen: []string{"b.cer", "k"}},
			"one file":                     {files: pki.Files{"bundle": pki.Join(key, chain), "README": junk}, chosen: []string{"bundle"}},
			"the CA's pair is passed over": {files: pki.Files{"ca.pem": pki.Bundle(r.CA), "ca.key": r.CA.KeyPEM(), "s.pem": chain, "s.key": key}, chosen: []string{"s.pem", "s.key"}},
			"backups are passed over": {files: pki.Files{
				"s.pem": chain, "s.key": key, "s.pem.bak": other.ChainPEM(), "s.key~": other.KeyPEM(), "s.key.old": other.KeyPEM(),
				".hidden": pki.Join(other.ChainPEM(), other.KeyPEM()), "sub/tls.key": other.KeyPEM(),
			}, chosen: []string{"s.pem", "s.key"}},
			"clutter":                    {files: clutter, chosen: []string{"site.pem", "site.key"}},
			"no falling through":         {files: pki.Files{"tls.crt": junk, "tls.key": key, "fullchain.pem": chain, "privkey.pem": key}, reason: fault.Malformed},
			"no backup for a broken one": {files: pki.Files{"s.pem": chain[:99], "s.key": key, "s.pem.bak": chain}, reason: fault.Malformed},
			"no CA for a broken one":     {files: pki.Files{"ca.pem": pki.Bundle(r.CA), "ca.key": r.CA.KeyPEM(), "s.pem": chain, "s.key": key[:99]}, reason: fault.Malformed},
			"no leaf for a cut chain":    {files: pki.Files{"s.cer": pki.Bundle(issued), "fullchain.cer": chain[:len(chain)-99], "s.key": key}, reason: fault.Malformed},
			"two pairs":                  {files: pki.Files{"a.crt": chain, "a.key": key, "b.crt": other.ChainPEM(), "b.key": other.KeyPEM()}, reason: fault.Ambiguous},
			"a key before issuance":      {files: pki.Files{"tls.crt": nil, "tls.key": key}, reason: fault.Empty},
			"nothing":                    {files: pki.Files{"README": junk}, reason: fault.Missing},
		} {
			dir := r.TempDir()
			c.files.Write(dir)
			m := r.read(nil, func(o *PairOptions) { o.Path = dir })
			m.Start(nil)
			m.Close()
			s := m.Statuses()[0]
			if s.Reason != c.reason || c.reason == "" && (!slices.Equal(s.Files, c.chosen) || !served(m).Equal(pairOf(issued))) {
				r.Errorf("%s: chose %q: %s", name, s.Files, s.Error)
			}
			if c.reason == fault.Ambiguous && !strings.Contains(s.Error, "a.crt with a.key, b.crt with b.key") {
				r.Errorf("the candidates are not listed: %s", s.Error)
			}
		}
	})
}

func TestDetectionFollowsAChangeOfFormat(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.CA.Leaf().Secret().Publish(r.Dir)
		m := r.start()
		for _, layout := range []func(*pki.Cert) pki.Files{
			func(c *pki.Cert) pki.Files { return pki.Files{"all": pki.Join(c.KeyPEM(), c.ChainPEM())} },
			func(c *pki.Cert) pki.Files { return pki.Files{"c.der": pki.Join(c.Chain()...), "k.der": c.KeyDER()} },
			func(c *pki.Cert) pki.Files { return pki.Files{"svid.pem": c.ChainPEM(), "svid_key.pem": c.KeyPEM()} },
			(*pki.Cert).Secret,
		} {
			next := r.CA.Leaf()
			r.deliver(m, layout(next))
			r.want(m, next, status.Current, "")
		}
	})
}
