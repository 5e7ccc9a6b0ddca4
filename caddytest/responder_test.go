package caddytest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func respondsAt(url string) pki.Option { return func(c *pki.Cert) { c.OCSPServer = []string{url} } }

func TestCertificateCannotMakeCaddyPost(t *testing.T) {
	t.Parallel()
	for name, url := range map[string]func(t *testing.T, stop string) string{
		"the route":              func(_ *testing.T, stop string) string { return stop },
		"the route with a query": func(_ *testing.T, stop string) string { return stop + "?" },
		"a redirect to it": func(t *testing.T, stop string) string {
			server := httptest.NewServer(http.RedirectHandler(stop, http.StatusTemporaryRedirect))
			t.Cleanup(server.Close)
			return server.URL
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			at, _ := responder(t)
			c, dir := New(t), t.TempDir()
			v, _ := issued(t)
			c.Start(app(v.dir) + site("https://", mount(dir+"/*")))
			stop := respondsAt(url(t, "http://"+c.Admin+"/stop"))
			tenant := Issuer.Leaf(pki.Names("tenant.test"), stop)
			tenant.Secret().Publish(dir + "/tenant")
			c.AwaitServed(tenant, v.rotate(stop))
			for range 3 { // each staple is a request that began after the two above
				cert := v.rotate(at("/good"))
				Eventually(t, "the staple comes", func() bool { return stapled(c, cert) || c.Ended() })
			}
			if c.Ended() {
				t.Fatal("Caddy has stopped")
			}
			c.WantServed(tenant)
		})
	}
}

// CertMagic's own requests have no timeout, and run where it also renews.
func TestSilentResponderStopsNoRenewalAndNoShutdown(t *testing.T) {
	t.Parallel()
	at, asked := responder(t)
	v, _ := issued(t, at("/hang"))
	c := New(t)
	c.Globals = "ocsp_interval 20ms\nrenew_interval 100ms"
	c.Start(app(v.dir) + site("managed.test", "tls {\nissuer internal {\nlifetime 3s\n}\n}"))
	serials := make(map[string]bool)
	Eventually(t, "the managed certificate is renewed twice", func() bool {
		if state, err := Handshake(c.Addr, Unverified("managed.test")); err == nil {
			serials[state.PeerCertificates[0].SerialNumber.String()] = true
		}
		return len(serials) > 2
	})
	if asked.Load() == 0 {
		t.Error("the responder was never asked")
	}
	c.Stop()
}

func TestStaplingInFIPSOnlyMode(t *testing.T) {
	t.Parallel()
	at, _ := responder(t)
	v, cert := issued(t, at("/good"))
	c := New(t)
	c.Env = append(c.Env, "GODEBUG=fips140=only")
	c.Start(app(v.dir))
	Eventually(t, "the staple comes", func() bool { return stapled(c, cert) || c.Ended() })
	c.WantServed(cert)
}

func TestAutomationPolicyDecidesWhichResponderIsAsked(t *testing.T) {
	t.Parallel()
	for name, policy := range map[string]string{
		"stapling off": `"disable_ocsp_stapling":true`,
		"an override":  `"ocsp_overrides":{"%s":"%s"}`,
	} {
		t.Run(name, func(t *testing.T) {
			own, askedOwn := responder(t)
			other, _ := responder(t)
			v, cert := issued(t, own("/good"))
			if strings.Contains(policy, "%s") {
				policy = fmt.Sprintf(policy, cert.OCSPServer[0], Issuer.Leaf(other("/good")).OCSPServer[0])
			}
			control, _ := issued(t, pki.Names("control.test"), other("/good"))
			c := New(t)
			c.Start(c.Config(`{"automation":{"policies":[{"subjects":["app.test"],` + policy + `}]},"certificates":{` + loadMounts(v.dir, control.dir) + `}}`))
			Eventually(t, "the staples come", func() bool {
				state, _ := Handshake(c.Addr, TLS("control.test", nil))
				return state.OCSPResponse != nil && stapled(c, cert) == (name == "an override")
			})
			if askedOwn.Load() > 0 {
				t.Error("the certificate's own responder was asked")
			}
		})
	}
}
