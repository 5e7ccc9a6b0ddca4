package caddytest

import (
	"crypto/ed25519"
	"crypto/x509/pkix"
	"encoding/asn1"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/ocsp"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// requiresStaple adds the TLS feature status_request of RFC 7633.
func requiresStaple(c *pki.Cert) {
	c.ExtraExtensions = []pkix.Extension{{Id: asn1.ObjectIdentifier{1, 3, 6, 1, 5, 5, 7, 1, 24}, Value: []byte{0x30, 3, 2, 1, 5}}}
}

func TestRenewalThatDoesNotWorkIsHeldBack(t *testing.T) {
	t.Parallel()
	const onlyRSA = "tls {\nprotocols tls1.2 tls1.2\nciphers TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256\n}"
	private := pki.NewCA("private root")
	lower := private.Intermediate("upper").Intermediate("lower")
	down, answer := briefResponder(t)
	answer.Store(responderDown)
	for name, test := range map[string]struct {
		good        *pki.Cert
		next        pki.Files
		tls, reason string
	}{
		"an expired intermediate":         {Issuer.Leaf(), Root.Intermediate("old", pki.Expired).Leaf().Secret(), "", "expired"},
		"an expired private intermediate": {lower.Leaf(), private.Intermediate("old", pki.Expired).Leaf().Secret(), "", "expired"},
		"an intermediate not yet valid":   {Issuer.Leaf(), Root.Intermediate("early", pki.Valid(time.Hour, 2*time.Hour)).Leaf().Secret(), "", "not_yet_valid"},
		"only the lower intermediate":     {lower.Leaf(), chained(lower.Leaf(), lower), "", "lost_intermediate"},
		"ECDSA for RSA suites":            {Issuer.Leaf(rsaKeyOf(2048)), Issuer.Leaf().Secret(), onlyRSA, "wrong_key_type"},
		"Must-Staple with no staple":      {Issuer.Leaf(), Issuer.Leaf(requiresStaple, down).Secret(), "", "no_staple"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := newVolume(t, test.good.Secret())
			c := publicCaddy(t).Start(site(pki.Name, mount(v.dir), test.tls))
			v.put(test.next)
			s := decided(c, v.dir)
			wantAccepted(t, c, pki.Name, test.good)
			wantState(t, s, map[bool]string{true: "pending", false: "stale"}[test.reason == "not_yet_valid"], test.reason)
			wantMetric(t, c, series("serving", v.dir, "server"), 1)

			c.Load(site(pki.Name, mount(v.dir, "allow "+test.reason), test.tls))
			if s = decided(c, v.dir); s.State != "current" || s.Served.Serial == serialOf(test.good) {
				t.Fatalf("with allow, the mount is %s (%s) and serves serial %s", s.State, s.Reason, s.Served.Serial)
			}
			wantWorking(t, c, v.dir, true)
		})
	}
}

func TestChainExpiresWithItsIntermediate(t *testing.T) {
	t.Parallel()
	for name, root := range map[string]*pki.Cert{"a public root": Root, "a private root": pki.NewCA("private root")} {
		t.Run(name+", ahead", func(t *testing.T) {
			t.Parallel()
			issuer := root.Intermediate("ten days", pki.Valid(-time.Hour, 10*24*time.Hour))
			dir := published(t, issuer.Leaf().Secret())
			c := publicCaddy(t).Start(app(dir))
			if got := decided(c, dir).Served.NotAfter; !got.Equal(issuer.NotAfter) {
				t.Errorf("not_after is %v, want %v", got, issuer.NotAfter)
			}
			wantMetric(t, c, series("not_after_timestamp_seconds", dir, "server"), float64(issuer.NotAfter.Unix()))
			wantExit(t, c, true, "check", dir, "--valid-for", "5d")
			wantExit(t, c, false, "check", dir, "--valid-for", "30d")
		})
		t.Run(name+", while served", func(t *testing.T) {
			t.Parallel()
			dir := published(t, root.Intermediate("brief", pki.Valid(-time.Hour, 3*time.Second)).Leaf().Secret())
			c := publicCaddy(t).Start(app(dir, eventsOnly))
			c.AwaitState(dir, "current", "expired")
			wantWorking(t, c, dir, false)
			wantAccepted(t, c, pki.Name, upload(c, dir, root.Intermediate("next").Leaf()))
			wantWorking(t, c, dir, true)
		})
	}
}

func TestRenewalThatWorksIsServedAndGreen(t *testing.T) {
	t.Parallel()
	private := pki.NewCA("private root")
	lower := private.Intermediate("upper").Intermediate("lower")
	down, answer := briefResponder(t)
	answer.Store(responderDown)
	for name, test := range map[string]struct {
		first, next *pki.Cert
		files       func(next *pki.Cert) pki.Files
		globals     string
	}{
		"a private PKI":             {first: lower.Leaf(), next: lower.Leaf()},
		"a private root's leaf":     {first: private.Leaf(), next: private.Leaf()},
		"self-signed":               {first: selfSigned(), next: selfSigned()},
		"Must-Staple, stapling off": {first: Issuer.Leaf(), next: Issuer.Leaf(requiresStaple, down), globals: "ocsp_stapling off"},
		"an expired CA off the path": {first: Issuer.Leaf(), next: Issuer.Leaf(), files: func(next *pki.Cert) pki.Files {
			return chained(next, Issuer, private.Intermediate("test root", pki.Key(Root.Key), pki.Expired))
		}},
	} {
		for kind, pattern := range map[string]string{"a directory": "/a", "a glob": "/*"} {
			t.Run(name+" in "+kind, func(t *testing.T) {
				t.Parallel()
				base, c, files := t.TempDir(), publicCaddy(t), test.next.Secret()
				if test.files != nil {
					files = test.files(test.next)
				}
				test.first.Secret().Publish(base + "/a")
				c.Globals += test.globals
				wantAccepted(t, c.Start(app(base+pattern)), pki.Name, test.first)
				files.Publish(base + "/a")
				wantState(t, decided(c, base+"/a"), "current", "")
				wantAccepted(t, c, pki.Name, test.next)
				wantWorking(t, c, base+"/a", true)
				wantProbe(t, c, true)
			})
		}
	}
}

func TestUpperIntermediateInChainPEMIsAdded(t *testing.T) {
	t.Parallel()
	upper := pki.NewCA("private root").Intermediate("upper")
	lower := upper.Intermediate("lower")
	for name, test := range map[string]struct {
		deliver func(pki.Files, string)
		pattern string
	}{
		"a Secret":              {pki.Files.Publish, "/a"},
		"a glob of directories": {pki.Files.Write, "/*"},
		"a glob of Secrets":     {pki.Files.Publish, "/*"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			base, good, next := t.TempDir(), lower.Leaf(), lower.Leaf()
			test.deliver(good.Secret(), base+"/a")
			c := publicCaddy(t).Start(app(base + test.pattern))
			test.deliver(chained(next, lower).With("chain.pem", pki.Bundle(upper)), base+"/a")
			awaitAccepted(t, c, pki.Name, next)
		})
	}
}

func TestMustStapleRenewalGoesLiveWithItsStaple(t *testing.T) {
	t.Parallel()
	option, answer := briefResponder(t)
	answer.Store(responderDown)
	v, good := issued(t)
	c := publicCaddy(t).Start(app(v.dir))
	next := v.rotate(requiresStaple, option)
	wantState(t, decided(c, v.dir), "stale", "no_staple")
	c.WantServed(good)

	answer.Store(ocsp.Good)
	Eventually(t, "the renewal is served", func() bool {
		state, err := Handshake(c.Addr, TLS(pki.Name, nil))
		must(t, err)
		renewed := state.PeerCertificates[0].Equal(next.Certificate)
		if renewed && state.OCSPResponse == nil {
			t.Fatal("it is served with no staple")
		}
		return renewed
	})
}

func TestRevokedPairDoesNotWork(t *testing.T) {
	t.Parallel()
	option, answer := briefResponder(t)
	answer.Store(ocsp.Revoked)
	v, revoked := issued(t, option)
	spare, good := issued(t)
	c := publicCaddy(t).Start(app(v.dir))
	c.AwaitState(v.dir, "current", "revoked")
	wantWorking(t, c, v.dir, false)
	wantProbe(t, c, true)

	c.Load(site(pki.Name, mount(v.dir), mount(spare.dir)))
	c.WantServed(good)

	c.Load(site(pki.Name, mount(v.dir, "allow revoked"), mount(spare.dir)))
	c.WantServed(revoked)
	wantWorking(t, c, v.dir, true)
}

func TestWhatOnlySomeClientsRefuseIsAWarning(t *testing.T) {
	t.Parallel()
	const host = "node-0.store"
	_, edwards, err := ed25519.GenerateKey(nil)
	must(t, err)
	for word, next := range map[string]*pki.Cert{
		"Ed25519": Issuer.Leaf(pki.Names(host), pki.Key(edwards)),
		"*.store": leafOf("*.store"),
	} {
		t.Run(strings.TrimPrefix(word, "*."), func(t *testing.T) {
			t.Parallel()
			dir := published(t, leafOf(host).Secret())
			c := publicCaddy(t).Start(site(host, mount(dir)))
			wantAccepted(t, c, host, upload(c, dir, next))
			wantText(t, strings.Join(decided(c, dir).Warnings, "\n"), word)
			wantWorking(t, c, dir, true)
		})
	}
}

func TestHeldPairKeepsItsReasonWhenItTakesOver(t *testing.T) {
	t.Parallel()
	for reason, held := range map[string]*pki.Cert{"lost_name": leafOf("other.test"), "untrusted": selfSigned()} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			dir := published(t, Issuer.Leaf().Secret())
			c := publicCaddy(t).Start(app(dir, eventsOnly))
			serveBriefly(t, c, dir, pki.Name)
			held.Secret().Publish(dir)
			c.Await(dir, "serves the held pair", func(s Status) bool { return s.Served.Serial == serialOf(held) })
			wantState(t, decided(c, dir), "current", reason)
			wantWorking(t, c, dir, false)

			c.Load(app(dir))
			wantState(t, decided(c, dir), "current", reason)
			c.WantServed(upload(c, dir, Issuer.Leaf()))
			wantWorking(t, c, dir, true)
		})
	}
}

func TestSystemsCAsFollowTheirFiles(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		options []string
		reload  bool
	}{
		"at a poll":        {[]string{"poll_interval 50ms"}, false},
		"at a reload":      {[]string{eventsOnly}, true},
		"for system_roots": {[]string{"poll_interval 50ms", "trust {\nsystem_roots\n}"}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			next := pki.NewCA("next root").Leaf()
			c := publicCaddy(t).Start(app(v.dir, test.options...))
			v.put(next.Secret())
			wantState(t, decided(c, v.dir), "stale", "untrusted")
			c.WantServed(good)

			trust(Root, next.Parent).Write(c.Dir)
			if test.reload {
				wantExit(t, c, true, "reload")
			}
			awaitAccepted(t, c, pki.Name, next)
		})
	}
}

func TestPairOnAListOfItsTrustIsHeldBack(t *testing.T) {
	t.Parallel()
	good, listed := Root.Leaf(), Root.Leaf()
	dir, cas := published(t, good.Secret()), published(t, trust(Root).With("ca.crl", Root.CRL(1, listed)))
	c := publicCaddy(t).Start(app(dir, block("trust", cas)))
	listed.Secret().Publish(dir)
	wantState(t, decided(c, dir), "stale", "revoked")
	c.WantServed(good)
}

func TestPrivateChainReachesAsFarAsItsValidCAs(t *testing.T) {
	t.Parallel()
	root := pki.NewCA("private root")
	upper := root.Intermediate("upper")
	lower := upper.Intermediate("lower")
	oldUpper, oldLower := root.Intermediate("upper", pki.Key(upper.Key), pki.Expired), upper.Intermediate("lower", pki.Key(lower.Key), pki.Expired)
	dir := published(t, chained(lower.Leaf(), lower, oldUpper))
	c := publicCaddy(t).Start(app(dir))
	wantWorking(t, c, dir, true)
	for _, cas := range [][]*pki.Cert{{oldLower, lower, upper}, {lower, oldUpper, upper}, {lower, upper, oldUpper}} {
		chained(append([]*pki.Cert{lower.Leaf()}, cas...)...).Publish(dir)
		wantState(t, decided(c, dir), "current", "")
		chained(lower.Leaf(), lower, oldUpper).Publish(dir)
		wantState(t, decided(c, dir), "stale", "lost_intermediate")
	}
}

func TestLastGoodChainNeedNotCoverAHost(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names("elsewhere.test"))
	c := publicCaddy(t).Start(app(v.dir))
	private := pki.NewCA("private root").Leaf()
	v.put(private.Secret())
	if s := decided(c, v.dir); s.Reason != "untrusted" {
		t.Errorf("the reason is %q, want untrusted", s.Reason)
	}
	wantAccepted(t, c, pki.Name, private)
	wantProbe(t, c, true)

	acceptByRoute.wantSuccess(t, c, v.dir, private)
	wantRow(t, c, v.dir, greenRow)
}

func TestPersistedPairOutlastsFilesThatItsSitesCannotUse(t *testing.T) {
	t.Parallel()
	const own, neighbour = "a.shop.test", "b.shop.test"
	const onlyECDSA = "tls {\nprotocols tls1.2 tls1.2\nciphers TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256\n}"
	for reason, test := range map[string]struct {
		next *pki.Cert
		// kept is the host that needs the persisted pair, and renewed the one that gets next.
		kept, renewed string
	}{
		"wrong_key_type": {Issuer.Leaf(pki.Names("*.shop.test"), rsaKeyOf(2048)), own, neighbour},
		"lost_name":      {leafOf(own), neighbour, own},
	} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t, pki.Names("*.shop.test"))
			config := site(own, mount(v.dir, "persist"), onlyECDSA) + site(neighbour)
			c := publicCaddy(t)
			c.Globals += "auto_https disable_certs" // a managed certificate would come before the persisted pair
			c.Start(config)
			awaitStored(c, good)
			awaitStoredChain(c, good)
			c.Kill()
			v.put(test.next.Secret())
			wantState(t, decided(c.Start(config), v.dir), "stale", reason)
			wantAccepted(t, c, test.kept, good)
			wantAccepted(t, c, test.renewed, test.next)
		})
	}
}
