package caddytest

import (
	"crypto/x509"
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// An acceptWay is one of the two ways to tell Caddy that a mount's files are meant.
type acceptWay string

const (
	acceptByCommand acceptWay = "the command"
	acceptByRoute   acceptWay = "the route"
)

func inEachAcceptWay(t *testing.T, test func(*testing.T, acceptWay)) {
	for _, way := range []acceptWay{acceptByCommand, acceptByRoute} {
		t.Run("by "+string(way), func(t *testing.T) {
			t.Parallel()
			test(t, way)
		})
	}
}

// call returns the answer. The command must succeed exactly where the route gives 200.
func (w acceptWay) call(t *testing.T, c *Caddy, path string, wantCode int) string {
	t.Helper()
	if w == acceptByRoute {
		code, answer := c.Call(http.MethodPost, "/certmount/accept?path="+url.QueryEscape(path), "")
		if code != wantCode {
			t.Fatalf("accept answers %d, want %d: %s", code, wantCode, answer)
		}
		return answer
	}
	args := []string{"certmount", "accept"}
	if path != "" {
		args = append(args, "--path", path)
	}
	out, ok := c.Run(args...)
	if want := wantCode == http.StatusOK; ok != want {
		t.Fatalf("success of accept is %v, want %v:\n%s", ok, want, out)
	}
	return out
}

// wantSuccess checks that the answer has the certificate's serial and the mount's status.
func (w acceptWay) wantSuccess(t *testing.T, c *Caddy, path string, cert *pki.Cert) {
	t.Helper()
	text := w.call(t, c, path, http.StatusOK)
	if w == acceptByCommand {
		wantText(t, text, "accepted serial "+serialOf(cert), path, "current")
		return
	}
	var answer struct {
		Accepted []string
		Ready    *bool
		Mounts   []Status
	}
	must(t, json.Unmarshal([]byte(text), &answer))
	if !slices.Equal(answer.Accepted, []string{serialOf(cert)}) {
		t.Errorf("the accepted serials are %q, want %s", answer.Accepted, serialOf(cert))
	}
	if answer.Ready == nil {
		t.Error("the answer lacks the field ready")
	}
	if !slices.ContainsFunc(answer.Mounts, func(s Status) bool { return s.Path == path && s.State == "current" }) {
		t.Errorf("the answer does not show %s as current: %s", path, text)
	}
}

func (w acceptWay) wantFailure(t *testing.T, c *Caddy, path string, code int, parts ...string) {
	t.Helper()
	text := w.call(t, c, path, code)
	if strings.Contains(text, "unknown command") || strings.Contains(text, "unknown flag") || strings.Contains(text, "page not found") {
		t.Fatalf("Caddy does not know accept: %s", text)
	}
	wantText(t, text, parts...)
}

// faultyLeaves has a leaf for each of the faults that need no option and no responder.
func faultyLeaves() map[string]*pki.Cert {
	return map[string]*pki.Cert{
		"expired":       Issuer.Leaf(pki.Expired),
		"not_yet_valid": Issuer.Leaf(pki.Valid(time.Hour, 2*time.Hour)),
		"wrong_usage":   Issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)),
		"temporary":     pki.NewCA("cert-manager.local").Leaf(),
	}
}

func TestAcceptEndsADoubtOnce(t *testing.T) {
	t.Parallel()
	inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
		inEachServingWay(t, Issuer.Leaf(), []string{pki.Name}, func(t *testing.T, m servedMount) {
			issuer := pki.NewCA("private root").Intermediate("private issuer")
			next := m.deliver(issuer.Leaf())
			way.wantSuccess(t, m.Caddy, m.dir, next)
			wantAccepted(t, m.Caddy, pki.Name, next)
			wantWorking(t, m.Caddy, m.dir, true)
			way.wantFailure(t, m.Caddy, m.dir, http.StatusConflict)

			// The accepted pair is now the one that guards the next delivery.
			m.deliver(sentAlone(issuer.Leaf()))
			wantAccepted(t, m.Caddy, pki.Name, next)
			wantRow(t, m.Caddy, m.dir, guardedRow("lost_intermediate"))
		})
	})
}

func TestAcceptServesAPairWithAFault(t *testing.T) {
	t.Parallel()
	for reason, faulty := range faultyLeaves() {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, _ := issued(t)
			c := publicCaddy(t).Start(app(v.dir))
			acceptByCommand.wantSuccess(t, c, v.dir, upload(c, v.dir, faulty))
			wantChosen(t, c, pki.Name, faulty)
			wantRow(t, c, v.dir, exposedRow(reason))
		})
	}
}

func TestAcceptReadsTheFilesItself(t *testing.T) {
	t.Parallel()
	inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
		v, _ := issued(t)
		c := publicCaddy(t).Start(app(v.dir, "poll_only", "poll_interval 1h"))
		next := fromOwnCA(pki.Name)
		v.put(next.Secret())
		way.wantSuccess(t, c, v.dir, next)
		wantAccepted(t, c, pki.Name, next)
	})
}

func TestAcceptTakesAStolenKeyOutOfService(t *testing.T) {
	t.Parallel()
	both := pki.Names("a.test", "b.test")
	for name, test := range map[string]struct {
		next *pki.Cert
		tls  string
		row  statusRow
	}{
		"a pair for fewer names":         {leafFor("a.test"), "", exposedRow("lost_name")},
		"a self-signed stopgap":          {selfSigned(both), "", greenRow},
		"a pair with a fault":            {Issuer.Leaf(both, pki.Expired), "", exposedRow("expired")},
		"a key that the site cannot use": {rsaLeafFor("a.test", "b.test"), ecdsaSuiteOnly, exposedRow("wrong_key_type")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
				v, stolen := issued(t, both)
				config := siteOf("a.test b.test", mount(v.dir, "persist"), test.tls)
				c := publicCaddy(t).Start(config)
				awaitStored(c, stolen)
				awaitRemembered(c, stolen)
				upload(c, v.dir, test.next)
				wantAccepted(t, c, "b.test", stolen)
				wantKeyOutOfService := func() {
					t.Helper()
					wantNotOffered(t, c, "a.test", stolen)
					wantNotOffered(t, c, "b.test", stolen)
					for _, file := range stored(c, "*") {
						if strings.Contains(read(file), string(stolen.KeyPEM())) {
							t.Fatalf("%s still holds the stolen key", file)
						}
					}
					wantRow(t, c, v.dir, test.row)
				}

				way.wantSuccess(t, c, v.dir, test.next)
				wantKeyOutOfService()

				c.Kill()
				c.Start(config)
				wantKeyOutOfService()
			})
		})
	}
}

func TestAcceptHasUpdatedStorageWhenItAnswers(t *testing.T) {
	t.Parallel()
	v, first := issued(t)
	config, c := app(v.dir, "persist"), publicCaddy(t)
	gateStorage(t, c, func(call string, _ int) bool {
		if strings.HasPrefix(call, "store") {
			time.Sleep(200 * time.Millisecond) // storage is slow
		}
		return true
	})
	awaitStored(c.Start(config), first)
	awaitRemembered(c, first)
	next := upload(c, v.dir, fromOwnCA(pki.Name))
	acceptByRoute.wantSuccess(t, c, v.dir, next)
	c.Kill()

	wantAccepted(t, c.Start(config), pki.Name, next)
	wantRow(t, c, v.dir, greenRow)
}

func TestAcceptDropsATenantWhoseDirectoryIsGone(t *testing.T) {
	t.Parallel()
	for name, hosts := range map[string]string{
		"before remove_after":    "",
		"though a host needs it": tenantName(0) + " " + tenantName(1),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			inEachAcceptWay(t, func(t *testing.T, way acceptWay) {
				base := t.TempDir()
				leaving, staying := tenant(base, 0), tenant(base, 1)
				c := publicCaddy(t).Start(siteOf(hosts, mount(base+"/*", "remove_after 1h")))
				dir := base + "/" + tenantName(0)
				must(t, os.RemoveAll(dir))
				wantState(t, decided(c, dir), "stale", "missing")
				c.WantServed(leaving)

				way.call(t, c, dir, http.StatusOK)
				wantNotOffered(t, c, tenantName(0), leaving)
				wantCacheEntries(t, c, tenantName(0), 0)
				if rows := c.Statuses(dir); len(rows) > 0 {
					t.Errorf("the tenant still has a status: %+v", rows)
				}
				c.WantServed(staying)
			})
		})
	}
}

func TestAcceptTouchesOnlyItsOwnMount(t *testing.T) {
	t.Parallel()
	base := t.TempDir()
	tenant(base, 0)
	other := tenant(base, 1)
	c := publicCaddy(t).Start(site("", mount(base+"/*")))
	dir, otherDir := base+"/"+tenantName(0), base+"/"+tenantName(1)
	next := upload(c, dir, fromOwnCA(tenantName(0)))
	upload(c, otherDir, fromOwnCA(tenantName(1)))

	acceptByRoute.wantSuccess(t, c, dir, next)
	wantAccepted(t, c, tenantName(0), next)
	c.WantServed(other)
	wantRow(t, c, otherDir, guardedRow("untrusted"))
}

func TestAcceptOfAPairLeavesTheTrustAtItsPath(t *testing.T) {
	t.Parallel()
	revoked := Root.Leaf()
	secret := func(cert *pki.Cert, crl []byte) pki.Files {
		return cert.Secret().With("ca.crt", pki.Bundle(Root)).With("ca.crl", crl)
	}
	v := newVolume(t, secret(leafFor(pki.Name, "b.test"), Root.CRL(2, revoked)))
	c := publicCaddy(t).Start(siteOf(pki.Name+" b.test", mount(v.dir), clientAuth(block("verifier mount", v.dir))))
	next := Issuer.Leaf()
	v.put(secret(next, Root.CRL(1)))
	c.Recheck()

	acceptByCommand.wantSuccess(t, c, v.dir, next)
	c.Recheck()
	c.wantAdmitted(t, Root.Leaf())
	c.wantTurnedAway(t, revoked)
}
