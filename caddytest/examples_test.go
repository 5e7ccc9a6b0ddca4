package caddytest

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// etc makes the directories that the examples name. It returns the certificates
// of the site and the tenant, and a function that reads an example for them.
func etc(t *testing.T, c *Caddy) (app, shop *pki.Cert, localize func(text string) string) {
	dir := t.TempDir()
	app, shop = Issuer.Leaf(pki.Names("app.example.com")), Issuer.Leaf(pki.Names("shop.example.com"))
	app.Secret().With("ca.crt", pki.Bundle(Root)).Publish(dir + "/tls")
	shop.Secret().Publish(dir + "/tenants/shop")
	shop.Secret().With("client-ca.crt", pki.Bundle(Root)).Publish(dir + "/tenants/shop.example.com") // for per_host
	app.Secret().Publish(dir + "/letsencrypt/live/app.example.com")
	trust(Root).Publish(dir + "/server-ca")
	trust(Root).With("peers.txt", []byte("*.ops.example.com")).With("deny.txt", []byte("# no one")).Publish(dir + "/client-ca")
	c.Globals, c.Env = "https_port "+c.Port, append(c.Env, "HEALTH_PORT="+FreePort())
	pki.Files{"svid.pem": app.ChainPEM(), "svid_key.pem": app.KeyPEM(), "svid_bundle.pem": pki.Bundle(Root)}.Publish(dir + "/spiffe")
	trust(Root).With("crl.pem", Root.CRL(1)).Publish(dir + "/easy-rsa/pki")
	pki.Files{"a.pem": pki.Bundle(Root), "a.crl": Root.CRL(1)}.Publish(dir + "/partners")
	b := newBackend(t).serve(Root.Leaf(pki.Names("127.0.0.1", "spiffe://prod.example.com/ns/db/sa/api")), Root)
	local := strings.NewReplacer("/etc/", dir+"/", "https://backend:8443", b.URL, "localhost:8080", echoBackend(t), `":8443"`, `"`+c.Addr+`"`)
	return app, shop, func(text string) string { return moveGlobals(c, local.Replace(text)) }
}

// moveGlobals adds a Caddyfile's global options to those of the harness, and returns its sites.
func moveGlobals(c *Caddy, caddyfile string) string {
	rest, hasGlobals := strings.CutPrefix(caddyfile, "{\n")
	if !hasGlobals || json.Valid([]byte(caddyfile)) {
		return caddyfile
	}
	globals, sites, _ := strings.Cut(rest, "\n}\n")
	c.Globals += "\n" + globals
	return sites
}

func read(path string) string { return string(pki.Must(os.ReadFile(path))) }

func TestCaddyfilesOfExamplesAndManual(t *testing.T) {
	t.Parallel()
	configs := map[string]string{"kubernetes": read("../examples/kubernetes/base/Caddyfile")}
	for _, path := range pki.Must(filepath.Glob("../examples/*Caddyfile")) {
		configs[path] = read(path)
	}
	for _, path := range manualPages() {
		for _, match := range regexp.MustCompile("(?s)```caddyfile\n(.*?)```").FindAllStringSubmatch(read(path), -1) {
			configs[path+"\n"+match[1]] = match[1]
		}
	}
	for name, config := range configs {
		c := New(t)
		app, shop, localize := etc(t, c)
		if err := c.TryStart(localize(config)); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		client := TLS(app.DNSNames[0], Issuer.Leaf(pki.Names("a.ops.example.com", "spiffe://prod.example.com/ns/web/sa/a")))
		client.InsecureSkipVerify = strings.Contains(config, "/etc/not-yet")
		if strings.Contains(config, "/etc/tenants") {
			client.ServerName = shop.DNSNames[0]
		}
		if err := Request(c.Addr, client); err != nil || c.Escapes.Load() > 0 {
			t.Errorf("%s: %v", name, err)
		}
		c.Kill()
	}
}

func TestJSONExampleAndItsCalls(t *testing.T) {
	t.Parallel()
	c := New(t)
	app, shop, localize := etc(t, c)
	c.Start(strings.Replace(localize(read("../examples/caddy.json")), "{\n\t", "{", 1))
	for _, call := range []struct {
		script string
		served bool
	}{{"add-mount.sh", true}, {"remove-mount.sh", false}} {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", localize(read("../examples/"+call.script)))
		cmd.Env = []string{"CADDY_ADMIN=" + c.Admin, "PATH=" + os.Getenv("PATH")}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v %s", call.script, err, out)
		}
		if c.WantServed(app); c.Serves(shop) != call.served || len(c.Statuses("")) == 0 {
			t.Fatalf("%s had no effect", call.script)
		}
	}
}

func TestDemo(t *testing.T) {
	t.Parallel()
	cmd := exec.CommandContext(t.Context(), "go", "run", "github.com/certmount/caddy-certmount/examples/demo", binary)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	wantText(t, string(out), "STATE", "key_mismatch", "(expired)", "(lost_name)", "None failed")
}
