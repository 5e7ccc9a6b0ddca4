package caddytest

import (
	"crypto/tls"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// recipe returns the first block of code in a section of the manual's recipes.
func recipe(t *testing.T, heading string) string {
	match := regexp.MustCompile("(?s)## " + heading + ".*?```\\w+\n(.*?)```").FindStringSubmatch(read("../docs/recipes.md"))
	if match == nil {
		t.Fatalf("there is no recipe for %s", heading)
	}
	return match[1]
}

func TestRecipeForSystemd(t *testing.T) {
	t.Parallel()
	v, first := issued(t, pki.Names("app.example.com"))
	c, health := New(t), "127.0.0.1:"+FreePort()
	globals, sites, _ := strings.Cut(strings.TrimPrefix(recipe(t, "systemd"), "{"), "}")
	c.Globals = globals + "https_port " + c.Port
	sites = strings.NewReplacer("/etc/tls", v.dir, "127.0.0.1:9180", health).Replace(sites)
	c.Start(sites).WantServed(first)
	c.AwaitServed(v.rotate(pki.Names("app.example.com")))

	other, added := issued(t, pki.Names("other.example.com"))
	c.ConfigFile(sites + site("other.example.com", mount(other.dir)))
	c.withOldListenersClosed(func() {
		must(t, c.process.Signal(syscall.SIGUSR1))
		c.AwaitServed(added)
	})
	c.AwaitServed(v.rotate(pki.Names("app.example.com")))

	monitor := &Client{Client: http.Client{Timeout: patience}, URL: "http://" + health}
	Eventually(t, "the added mount has metrics", func() bool {
		metrics, _ := monitor.Fetch("/metrics") // the HTTPS server may have started first
		return strings.Contains(metrics, other.dir)
	})
	_, err := monitor.Fetch("/ready")
	must(t, err)
}

func TestRecipeForSessionTickets(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	tickets := strings.TrimSuffix(strings.TrimPrefix(recipe(t, "Session tickets"), `{"apps": {"tls": {`), "}}}\n")
	storage, client := t.TempDir(), TLS(pki.Name, nil)
	client.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	client.MaxVersion = tls.VersionTLS12 // its ticket comes within the handshake
	for replica, wantResumed := range []bool{false, true} {
		c := New(t)
		c.Data = storage
		c.Start(c.Config(`{"certificates":{` + loadMounts(v.dir) + `},` + tickets + `}`))
		if state, err := Handshake(c.Addr, client); err != nil || state.DidResume != wantResumed {
			t.Fatalf("replica %d: resumed is %v, and the error %v", replica, state.DidResume, err)
		}
	}
}
