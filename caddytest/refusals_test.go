package caddytest

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

type refusalLine struct {
	Module, Path, Reason, Subject, Names, Serial, Issuer string
	ServerName                                           string `json:"server_name"`
	Count                                                int
}

func loggedAs[T any](c *Caddy, words ...string) (lines []T) {
	for _, line := range c.Logged(words...) {
		var fields T
		pki.Check(json.Unmarshal([]byte(line), &fields))
		lines = append(lines, fields)
	}
	return lines
}

func named(commonName string) pki.Option {
	return func(c *pki.Cert) { c.Subject.CommonName = commonName }
}

func TestRefusedPeerIsLogged(t *testing.T) {
	t.Parallel()
	cas, peer := published(t, trust(Root)), pki.NewCA("strangers").Leaf(named("ann"), pki.Names("127.0.0.1"))
	for module, test := range map[string]struct{ directive, serverName string }{
		"verifier":  {clientAuth(block("verifier mount", cas)), pki.Name},
		"handler":   {clientAuth("mode request") + "\n" + block("tls_mount_verify", cas), pki.Name},
		"transport": {proxy(newBackend(t).serve(peer).URL, block("trust", cas)), "127.0.0.1"},
	} {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			pair, _ := mounted(t, pki.Name)
			c := Start(t, site(pki.Name, pair, test.directive))
			wantError(t, Request(c.Addr, TLS(pki.Name, peer)))
			want := []refusalLine{{module, cas, "untrusted", "CN=ann", "127.0.0.1, ann", serialOf(peer), "CN=strangers", test.serverName, 0}}
			if got := loggedAs[refusalLine](c, "refused a peer"); !slices.Equal(got, want) {
				t.Errorf("logged %+v, want %+v", got, want)
			}
		})
	}
}

func TestStrangersFloodNoLogAndAddNoSeries(t *testing.T) {
	t.Parallel()
	const strangers = 100
	cas := published(t, trust(Root))
	c := verifying(t, cas)
	before := len(c.Metrics())
	for i := range strangers {
		c.wantTurnedAway(t, selfSigned(named(fmt.Sprint("stranger ", i))))
	}
	Eventually(t, "each refusal is logged or in a count", func() bool {
		total := len(c.Logged("refused a peer"))
		for _, rest := range loggedAs[refusalLine](c, "refused more peers") {
			total += rest.Count
		}
		return total == strangers
	})
	// By the log's own clock, so at any speed. A span may touch one second more than it lasts.
	lines := loggedAs[struct{ TS float64 }](c, "refused a peer")
	if span := lines[len(lines)-1].TS - lines[0].TS; float64(len(lines)) > 10*(span+2) {
		t.Errorf("%d lines in %.1f s", len(lines), span)
	}
	if c.wantRefusals(t, cas, "untrusted", strangers); len(c.Metrics()) != before {
		t.Errorf("%d series became %d", before, len(c.Metrics()))
	}
}

func TestTextOfAPeerStaysShortText(t *testing.T) {
	t.Parallel()
	text := "odd\x1b[2J\nname" + strings.Repeat("x", 9000)
	ca, names := pki.NewCA(text), pki.Names(slices.Repeat([]string{strings.Repeat("n", 60) + ".test"}, 200)...)
	c := verifying(t, published(t, trust(ca)), "peers a.test")
	for name, peer := range map[string]*pki.Cert{
		"untrusted": selfSigned(named(text)), "wrong_name": ca.Leaf(named(text), names), "no subject": selfSigned(named(""), names),
	} {
		t.Run(name, func(t *testing.T) {
			c.wantTurnedAway(t, peer)
			pki.Files{"peer.pem": peer.ChainPEM()}.Write(c.Dir)
			logged := strings.Join(c.Logged("refused a peer", `"serial":"`+serialOf(peer)+`"`), "")
			for _, out := range []string{logged, wantExit(t, c, false, "explain", "--peer", "peer.pem")} {
				if wantText(t, out, serialOf(peer)); len(out) > 4000 || strings.Contains(out, "\x1b") || strings.Contains(out, `\u001b`) || strings.Contains(out, "\nname") {
					t.Errorf("got %d bytes: %q", len(out), out)
				}
			}
		})
	}
}

func TestTrustRotationNamesItsCAs(t *testing.T) {
	t.Parallel()
	cas := newVolume(t, trust(Root, pki.NewCA("old")))
	c := verifying(t, cas.dir)
	cas.put(trust(Root, pki.NewCA("new")))
	c.AwaitLog(`"msg":"rotated"`, `"added":["CN=new"]`, `"removed":["CN=old"]`)
}
