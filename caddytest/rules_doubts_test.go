package caddytest

import (
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// doubtfulLeaves make, for each doubt, a leaf that raises it after a leaf from Issuer.
var doubtfulLeaves = map[string]func() *pki.Cert{
	"untrusted":         func() *pki.Cert { return fromOwnCA(pki.Name) },
	"lost_intermediate": func() *pki.Cert { return sentAlone(Issuer.Leaf()) },
}

func TestDoubtKeepsClientsOnTheEarlierPair(t *testing.T) {
	t.Parallel()
	for reason, doubtful := range doubtfulLeaves {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			good := Issuer.Leaf()
			inEachServingWay(t, good, []string{pki.Name}, func(t *testing.T, m servedMount) {
				// The second delivery is compared with the good chain too, and not with the first.
				for range 2 {
					m.deliver(doubtful())
					m.WantServed(good)
					s := wantRow(t, m.Caddy, m.dir, guardedRow(reason))
					wantWaysOut(t, s)
					wantText(t, s.Error, pki.Name, good.NotAfter.Format("2006-01-02"))
				}
				wantExit(t, m.Caddy, false, "status")
				wantProbe(t, m.Caddy, true)

				m.Load(m.config())
				m.WantServed(good)

				m.WantServed(m.deliver(Issuer.Leaf()))
				wantRow(t, m.Caddy, m.dir, greenRow)
				wantCacheEntries(t, m.Caddy, pki.Name, 1)
			})
		})
	}
}

func TestAllowEndsADoubt(t *testing.T) {
	t.Parallel()
	for reason, doubtful := range doubtfulLeaves {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			inEachServingWay(t, Issuer.Leaf(), []string{pki.Name}, func(t *testing.T, m servedMount) {
				next := m.deliver(doubtful())
				m.Load(m.config(reason))
				wantChosen(t, m.Caddy, pki.Name, next)
				wantRow(t, m.Caddy, m.dir, greenRow)
			})
		})
	}
}

func TestDoubtOutlastsARestartAndFailsNoProbe(t *testing.T) {
	t.Parallel()
	for reason, doubtful := range doubtfulLeaves {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			c := publicCaddy(t).Start(app(v.dir))
			awaitRemembered(c, good)
			next := upload(c, v.dir, doubtful())

			c.Kill()
			wantChosen(t, c.Start(app(v.dir)), pki.Name, next)
			wantWaysOut(t, wantRow(t, c, v.dir, exposedRow(reason)))
			wantWorking(t, c, v.dir, false)
			wantProbe(t, c, true)
		})
	}
}

func TestRootThatOnlyClientsHaveNeverFailsTheProbe(t *testing.T) {
	t.Parallel()
	issuer := pki.NewCA("a root that the server lacks").Intermediate("its issuer")
	dir := published(t, Issuer.Leaf().Secret())
	c := publicCaddy(t).Start(app(dir))
	awaitRemembered(c, serveBriefly(t, c, dir, pki.Name))
	wantOnlyStatusFails := func(served *pki.Cert) {
		t.Helper()
		awaitAccepted(t, c, pki.Name, served)
		wantRow(t, c, dir, exposedRow("untrusted"))
		wantExit(t, c, false, "status")
		wantProbe(t, c, true)
	}
	wantOnlyStatusFails(upload(c, dir, issuer.Leaf())) // once the brief certificate has expired

	renewed := upload(c, dir, issuer.Leaf())
	wantOnlyStatusFails(renewed)

	c.Stop()
	c.Start(app(dir))
	wantOnlyStatusFails(renewed)

	acceptByCommand.wantSuccess(t, c, dir, renewed)
	wantAccepted(t, c, pki.Name, upload(c, dir, issuer.Leaf()))
	wantWorking(t, c, dir, true)
}

func TestTrustTurnsADoubtIntoAFault(t *testing.T) {
	t.Parallel()
	for name, doubtful := range doubtfulLeaves {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			config := app(v.dir, "trust {\nsystem_roots\n}")
			c := publicCaddy(t).Start(config)
			upload(c, v.dir, doubtful())
			c.WantServed(good)
			wantWaysOut(t, wantRow(t, c, v.dir, guardedRow("untrusted")))

			c.Stop()
			wantRow(t, c.Start(config), v.dir, exposedRow("untrusted"))
			wantProbe(t, c, false)
		})
	}
}

func TestDoubtedPairServesTheNamesThatOnlyItHas(t *testing.T) {
	t.Parallel()
	good := leafFor("a.test")
	inEachServingWay(t, good, nil, func(t *testing.T, m servedMount) {
		next := m.deliver(fromOwnCA("a.test", "new.test"))
		wantAccepted(t, m.Caddy, "a.test", good)
		wantAccepted(t, m.Caddy, "new.test", next)
		wantState(t, decided(m.Caddy, m.dir), "stale", "untrusted")
	})
}

// A crossSignedPKI has a new root that an old root has signed too, for the sake of older clients.
type crossSignedPKI struct{ oldRoot, newRoot, crossSign, issuer *pki.Cert }

func newCrossSignedPKI() crossSignedPKI {
	oldRoot, newRoot := pki.NewCA("the old root"), pki.NewCA("the new root")
	return crossSignedPKI{oldRoot, newRoot, certify(oldRoot, newRoot), newRoot.Intermediate("the issuer")}
}

func TestPrivateCARetiresItsCrossSign(t *testing.T) {
	t.Parallel()
	ca := newCrossSignedPKI()
	first := ca.issuer.Leaf()
	dir := published(t, chained(first, ca.issuer, ca.crossSign))
	c := publicCaddy(t).Start(app(dir))
	next := upload(c, dir, ca.issuer.Leaf())
	wantAccepted(t, c, pki.Name, first)
	wantWaysOut(t, wantRow(t, c, dir, guardedRow("lost_intermediate")))

	acceptByCommand.wantSuccess(t, c, dir, next)
	wantAccepted(t, c, pki.Name, next)
	wantAccepted(t, c, pki.Name, upload(c, dir, ca.issuer.Leaf()))
	wantRow(t, c, dir, greenRow)
}

// warningEndings are the ways to end a warning that comes from comparing two pairs.
// Each gets the served certificate, which it may renew.
var warningEndings = map[string]func(t *testing.T, c *Caddy, dir string, served *pki.Cert){
	"the next rotation": func(_ *testing.T, c *Caddy, dir string, served *pki.Cert) {
		upload(c, dir, served.Parent.Leaf(pki.Names(served.DNSNames...)))
	},
	"accept": acceptByCommand.wantSuccess,
}

func TestPublicCARetiresItsCrossSign(t *testing.T) {
	t.Parallel()
	for name, end := range warningEndings {
		t.Run("the warning ends with "+name, func(t *testing.T) {
			t.Parallel()
			ca := newCrossSignedPKI()
			dir := published(t, chained(ca.issuer.Leaf(), ca.issuer, ca.crossSign))
			c := withSystemRoots(t, ca.oldRoot, ca.newRoot).Start(app(dir))
			next := upload(c, dir, ca.issuer.Leaf())
			wantAccepted(t, c, pki.Name, next)
			wantText(t, strings.Join(wantRow(t, c, dir, greenRow).Warnings, "\n"), "the old root")

			end(t, c, dir, next)
			wantNoWarnings(t, wantRow(t, c, dir, greenRow))
		})
	}
}

// awaitIdentitySeen waits until the backend behind the client's site is shown the certificate.
func awaitIdentitySeen(t *testing.T, client *Client, cert *pki.Cert) {
	t.Helper()
	Eventually(t, "the backend sees serial "+serialOf(cert), func() bool {
		seen, err := client.Fetch("/")
		return err == nil && seen == cert.SerialNumber.String()
	})
}

func TestIdentityKeepsAnEarlierPairOnlyForADoubt(t *testing.T) {
	t.Parallel()
	private := pki.NewCA("private root")
	for name, test := range map[string]struct {
		next  *pki.Cert
		doubt string
	}{
		"a private CA after a public one": {next: private.Leaf()},
		"another name":                    {next: leafFor("other.test")},
		"another key type":                {next: rsaLeafFor(pki.Name)},
		"no intermediate":                 {sentAlone(Issuer.Leaf()), "lost_intermediate"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, first := issued(t)
			c, b := publicCaddy(t), newBackend(t).serve(backendCert(Root), Root, Issuer, private)
			client := front(t, c, proxy(b.URL, block("identity", v.dir)))
			upload(c, v.dir, test.next)
			if test.doubt != "" {
				wantIdentity(t, client, first)
				wantWaysOut(t, wantRow(t, c, v.dir, guardedRow(test.doubt)))
				acceptByCommand.wantSuccess(t, c, v.dir, test.next)
			}
			awaitIdentitySeen(t, client, test.next)
			wantRow(t, c, v.dir, greenRow)
		})
	}
}
