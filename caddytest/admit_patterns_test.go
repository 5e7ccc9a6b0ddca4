package caddytest

import (
	"crypto/x509"
	"fmt"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestEachListTakesEachPattern(t *testing.T) {
	t.Parallel()
	byKey, byHexKey := member(Root, "key"), member(Root, "hex key")
	matches := map[string]*pki.Cert{
		"cn:billing":          member(Root, "billing"),
		"OU:payments":         member(Root, "unit", inUnits("staff", "payments")),
		"serial:00:4A:00:9F":  member(Root, "serial", numbered(0x4a009f)),
		"*.ops.test":          member(Root, "name", pki.Names("a.ops.test")),
		"spiffe://prod/web/*": member(Root, "uri", pki.Names("spiffe://prod/web/a")),

		spkiPattern(byKey):                        member(Root, "renewed with the same key", pki.Key(byKey.Key)),
		fmt.Sprintf("spki:%x", keyHash(byHexKey)): byHexKey,
	}
	nearMiss := member(Root, "Billing", inUnits("billing", "payments2"), numbered(0x4a009f00), pki.Names("billing", "ops.test"))
	var patterns []string
	for pattern := range matches {
		patterns = append(patterns, pattern)
	}
	inline := strings.Join(patterns, " ")

	atEachDoorInEachSyntax(t, trust(Root).With("list", []byte(strings.Join(patterns, "\n"))), func(t *testing.T, d *door) {
		d.Start(d.config())
		for name, test := range map[string]struct{ option, ofMatch, ofOther string }{
			"peers":      {"peers " + inline, admitted, "wrong_name"},
			"peers_file": {"peers_file list", admitted, "wrong_name"},
			"deny":       {"deny " + inline, "denied", admitted},
			"deny_file":  {"deny_file list", "denied", admitted},
		} {
			t.Run(name, func(t *testing.T) {
				must(t, d.TryLoad(d.config(test.option)))
				for pattern, peer := range matches {
					t.Run(peer.Subject.CommonName, func(t *testing.T) { d.want(t, "the match of "+pattern, peer, test.ofMatch) })
				}
				t.Run("a near miss", func(t *testing.T) { d.want(t, "the peer", nearMiss, test.ofOther) })
			})
		}
	})
}

func TestListsAddUpAndADenialWins(t *testing.T) {
	t.Parallel()
	files := trust(Root).With("peers", []byte("cn:bob\ncn:dan\n")).With("deny", []byte("cn:cat\n"))
	atEachDoor(t, files, func(t *testing.T, d *door) {
		d.Start(d.config("peers cn:ann cn:cat", "peers_file peers", "deny cn:dan cn:eve", "deny_file deny"))
		for name, reason := range map[string]string{
			"ann": admitted, "bob": admitted, "cat": "denied", "dan": "denied", "eve": "denied", "fay": "wrong_name",
		} {
			t.Run(name, func(t *testing.T) { d.want(t, name, member(Root, name), reason) })
		}
	})
}

func TestNoPatternReplacesTheCheckOfTheChain(t *testing.T) {
	t.Parallel()
	ca := pki.NewCA("peers")
	ann := member(ca, "ann")
	asAnn := func(ca *pki.Cert, options ...pki.Option) *pki.Cert {
		return member(ca, "ann", append(options, pki.Key(ann.Key))...)
	}
	revoked := asAnn(ca)
	atEachDoor(t, trust(ca).With("ca.crl", ca.CRL(1, revoked)), func(t *testing.T, d *door) {
		d.Start(d.config("peers cn:ann " + spkiPattern(ann)))
		d.want(t, "the sound certificate", ann, admitted)
		for reason, peer := range map[string]*pki.Cert{
			"untrusted":   asAnn(pki.NewCA("peers")),
			"expired":     asAnn(ca, pki.Expired),
			"revoked":     revoked,
			"wrong_usage": asAnn(ca, pki.Usage(x509.ExtKeyUsageCodeSigning)),
		} {
			t.Run(reason, func(t *testing.T) { d.want(t, "the peer", peer, reason) })
		}
	})
}

func TestDenialLooksOnlyAtTheLeaf(t *testing.T) {
	t.Parallel()
	issuer := Root.Intermediate("team")
	d := newDoor(t, "verifier", trust(Root))
	d.Start(d.config("deny cn:team serial:" + serialOf(issuer) + " " + spkiPattern(issuer)))
	d.want(t, "a client whose issuer matches", member(issuer, "ann"), admitted)
}

func TestRefusalShowsACommonNameAsAPattern(t *testing.T) {
	t.Parallel()
	d := newDoor(t, "verifier", trust(Root))
	d.Start(d.config(`deny "cn:Ann Lee"`, "peers billing.test"))
	d.want(t, "a common name that looks like the DNS name", member(Root, "billing.test"), "wrong_name")
	d.AwaitLog("refused a peer", `"reason":"wrong_name"`, "cn:billing.test")
	d.want(t, "a common name with a space", member(Root, "Ann Lee"), "denied")
	d.AwaitLog("refused a peer", `"reason":"denied"`, "cn:Ann Lee")
}

func TestPatternThatWouldMatchNoOneFailsTheConfig(t *testing.T) {
	t.Parallel()
	atEachDoorInEachSyntax(t, trust(Root), func(t *testing.T, d *door) {
		d.Start(d.config())
		for option, want := range map[string]string{
			"deny 4a009f94":    "serial:",
			"deny 4a:00:9f:94": "serial:",
			"deny billing":     "cn:",
			"deny cn:":         "can match no certificate",
			"peers serial:xyz": "hex",
			"peers spki:abcd":  "SHA-256",

			"deny sha256:" + strings.Repeat("ab", 32): "spki:",
		} {
			t.Run(option, func(t *testing.T) { wantError(t, d.TryLoad(d.config(option)), want) })
		}
	})
}

// Any CA of the bundle can issue any subject or serial, so those say nothing about a host.
func TestOnlyANameOrAKeyReplacesAnUpstreamsHostName(t *testing.T) {
	t.Parallel()
	key := Root.Leaf()
	issue := func(names ...string) *pki.Cert {
		return Root.Leaf(named("db"), inUnits("data"), numbered(0xdb01), pki.Key(key.Key), pki.Names(names...))
	}
	for _, host := range []string{"127.0.0.1", "localhost"} {
		t.Run(host, func(t *testing.T) {
			t.Parallel()
			d := newDoor(t, "transport", trust(Root))
			// The upstream listens on IPv4 only, so that localhost cannot lead to another socket.
			d.upstream.URL = strings.Replace(d.upstream.URL, "https://127.0.0.1", "tcp4/"+host, 1)
			d.Start(d.config())
			for name, test := range map[string]struct{ patterns, ofAnotherHost string }{
				"cn":                    {"cn:db", "wrong_name"},
				"ou":                    {"ou:data", "wrong_name"},
				"serial":                {"serial:db01", "wrong_name"},
				"cn beside a DNS name":  {"cn:db unrelated.test", "wrong_name"},
				"spki":                  {spkiPattern(key), admitted},
				"a DNS name":            {"db.test", admitted},
				"cn and the DNS name":   {"cn:db db.test", admitted},
				"serial and the key":    {"serial:db01 " + spkiPattern(key), admitted},
				"the host as a subject": {"cn:db cn:" + host, "wrong_name"},
			} {
				for _, option := range []string{"peers " + test.patterns, "peers_file peers"} {
					t.Run(name+" in "+strings.Fields(option)[0], func(t *testing.T) {
						d.deliver(trust(Root).With("peers", []byte(strings.ReplaceAll(test.patterns, " ", "\n"))))
						must(t, d.TryLoad(d.config(option)))
						d.want(t, "the upstream with its host's name", issue("db.test", host), admitted)
						d.want(t, "the upstream with another name", issue("db.test"), test.ofAnotherHost)
						d.want(t, "an upstream that matches no pattern", Root.Leaf(pki.Names(host)), "wrong_name")
					})
				}
			}
			t.Run("deny alone", func(t *testing.T) {
				must(t, d.TryLoad(d.config("deny cn:other")))
				d.want(t, "the upstream with its host's name", issue(host), admitted)
				d.want(t, "the upstream with another name", issue("db.test"), "wrong_name")
			})
		})
	}
}
