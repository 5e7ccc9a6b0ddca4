//go:build e2e

// Package e2e runs examples/kubernetes on a real cluster.
package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const (
	host       = "app.example.com"
	components = "../../examples/kubernetes/components/"
)

func (c *cluster) issue(secret, name string) *pki.Cert {
	cert := caddytest.Issuer.Leaf(pki.Names(name))
	c.setSecret(secret, cert.Secret())
	return cert
}

func (c *cluster) wantField(name, want string) {
	c.Helper()
	if got := c.field(name); got != want {
		c.Fatalf("%s is %q, want %q", name, got, want)
	}
}

func (c *cluster) wantRefused(who string, client *pki.Cert, alert string) {
	c.Helper()
	for _, p := range c.pods {
		if _, err := p.request(caddytest.TLS(host, client)); err == nil || !strings.Contains(err.Error(), alert) {
			c.Fatalf("%s: a client %s got %v, want %q", p.name, who, err, alert)
		}
		c.forward(p) // a refusal may reset the connection, which ends the tunnel
	}
}

func TestExample(t *testing.T) {
	c := newCluster(t)
	c.deploy()
	c.awaitState("bootstrap", "missing")
	standIn, err := c.pods[0].request(caddytest.Unverified(host))
	if err != nil {
		t.Fatal(err)
	}
	c.wantField("ready", "false false")
	t.Logf("with no Secret, a client sees %q, and no replica is ready", standIn.Issuer)

	cert := c.issue("app-tls", host)
	c.nudge()
	c.awaitServed(cert)
	c.await("both are ready", func() bool { return c.field("ready") == "true true" })

	load := c.load(host, nil)
	for range 5 {
		cert = c.issue("app-tls", host)
		c.nudge()
		t.Logf("with the pods annotated, serial %x is served after %v", cert.SerialNumber, c.awaitServed(cert))
	}
	for range 3 {
		cert = c.issue("app-tls", host)
		t.Logf("left to kubelet, serial %x is served after %v", cert.SerialNumber, c.awaitServed(cert))
	}

	c.issue("app-tls", "other.example.com")
	c.nudge()
	c.awaitState("stale", "missing_name")
	c.awaitServed(cert)
	for _, p := range c.pods {
		metrics := c.kubectl(nil, "get", "--raw", "/api/v1/namespaces/"+c.namespace+"/pods/"+strings.TrimPrefix(p.name, "pod/")+":8080/proxy/metrics")
		for _, name := range []string{"serving", "stale"} {
			if want := "caddy_certmount_" + name + `{file="",path="/etc/tls",role="server"} 1`; !strings.Contains(metrics, want) {
				t.Errorf("the metrics of %s lack %s", p.name, want)
			}
		}
	}
	c.wantField("ready", "true true")
	t.Logf("with a Secret for another host, serial %x is still served", cert.SerialNumber)

	c.setSecret("app-tls", pki.Files{"tls.crt": []byte("junk"), "tls.key": []byte("junk")})
	c.nudge()
	c.awaitState("stale", "malformed")
	c.awaitServed(cert)
	c.kubectl(nil, "exec", c.pods[0].name, "--", "caddy", "certmount", "status", "--probe")
	c.wantField("restartCount", "0 0")
	t.Logf("with a junk Secret, serial %x is still served; %d requests so far", cert.SerialNumber, load.Stop())

	_, _ = c.try(nil, "exec", c.pods[0].name, "--", "caddy", "stop") // it ends with the container
	c.await("the container restarts", func() bool { return c.field("restartCount") == "1 0" })
	c.forward(c.pods[0])
	c.awaitServed(cert)
	c.awaitState("stale", "malformed")
	c.await("both are ready", func() bool { return c.field("ready") == "true true" })
	t.Logf("restarted on the junk Secret, it serves serial %x", cert.SerialNumber)
}

func TestTenantsClientCAsAndSubPath(t *testing.T) {
	c := newCluster(t)
	old, next := pki.NewCA("old"), pki.NewCA("new")
	trust := func(cas ...*pki.Cert) { c.setConfigMap("client-ca", "ca.crt", pki.Bundle(cas...)) }
	trust(old)
	c.issue("app-tls", host)
	c.issue("frozen", "frozen.example.com")
	a := c.issue("tenant-a-tls", "a.example.com")
	c.deploy(components+"mtls", components+"tenants", "extras")
	c.await("both are ready", func() bool { return c.field("ready") == "true true" })

	c.awaitStatus("/etc/frozen", "warns", func(s caddytest.Status) bool {
		return strings.Contains(fmt.Sprint(s.Warnings), "/etc/frozen/tls.crt is a subPath mount")
	})

	c.issue("app-tls", "other.example.com")
	c.nudge()
	c.awaitState("stale", "missing_name") // so the verifying clients below still connect

	c.awaitServed(a)
	load := c.load("a.example.com", nil)
	b := c.issue("tenant-b-tls", "b.example.com")
	a = c.issue("tenant-a-tls", "a.example.com")
	c.nudge()
	c.awaitStatus("/etc/tenants/b", "is served", func(s caddytest.Status) bool { return s.State == "current" })
	c.awaitServed(b)
	c.awaitServed(a)
	c.kubectl(nil, "delete", "secret", "tenant-b-tls")
	c.nudge()
	for _, p := range c.pods {
		c.await("the tenant is dropped", func() bool { return strings.Contains(c.kubectl(nil, "logs", p.name), `"msg":"removed"`) })
	}
	t.Logf("a tenant came and went beside %d requests to another", load.Stop())

	oldLoad := c.load(host, old.Leaf())
	oldLoad.Pause(10)
	c.wantRefused("with no certificate", nil, "certificate required")
	c.wantRefused("of a CA that is yet to come", next.Leaf(), "bad certificate")
	trust(old, next)
	c.nudge()
	c.awaitStatus("/etc/client-ca", "has both CAs", func(s caddytest.Status) bool { return len(s.Served.CAs) == 2 })
	nextLoad := c.load(host, next.Leaf())
	nextLoad.Pause(10)
	requests := oldLoad.Stop()
	trust(next)
	c.nudge()
	c.awaitStatus("/etc/client-ca", "has one CA", func(s caddytest.Status) bool { return len(s.Served.CAs) == 1 })
	nextLoad.Pause(10)
	requests += nextLoad.Stop()
	c.wantRefused("of the removed CA", old.Leaf(), "bad certificate")
	c.wantField("restartCount", "0 0")
	t.Logf("the client CA rolled over beside %d requests, and the old one is refused", requests)

	denied := next.Leaf()
	deniedLoad := c.load(host, denied)
	deniedLoad.Pause(10)
	deniedLoad.Stop()
	otherLoad := c.load(host, next.Leaf())
	c.setConfigMap("client-deny", "deny.txt", fmt.Appendf(nil, "serial:%x\n", denied.SerialNumber))
	c.nudge()
	for _, p := range c.pods {
		c.await(p.name+" denies the client", func() bool {
			// Asking makes no refused connection, which would end the tunnel under the other client.
			out, _ := c.try(denied.ChainPEM(), "exec", "--stdin", p.name, "--", "caddy", "certmount", "explain", "--peer", "/dev/stdin")
			return strings.Contains(out, "/etc/client-ca: denied")
		})
	}
	otherLoad.Pause(10)
	requests = otherLoad.Stop()
	c.wantRefused("that is denied", denied, "bad certificate")
	c.wantField("restartCount", "0 0")
	t.Logf("serial %x was denied beside %d requests of another client", denied.SerialNumber, requests)
}

// The monitoring component needs an operator, so it is only built.
func TestMonitoringBuilds(t *testing.T) {
	c := &cluster{T: t, namespace: "default"}
	built := c.kubectl(nil, "kustomize", c.kustomization(components+"mtls", components+"tenants", components+"monitoring"))
	for _, kind := range []string{"PodMonitor", "PrometheusRule"} {
		if !strings.Contains(built, "\nkind: "+kind+"\n") {
			t.Errorf("there is no %s in:\n%s", kind, built)
		}
	}
}
