package caddytest

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// An explanation is what one server gives to a name.
type explanation struct {
	Listen        []string
	Served        *struct{ Path, Serial, Why string }
	Works         bool
	Reason, Error string
}

// explained asks the admin API about a name on one port.
func explained(c *Caddy, name, port string) explanation {
	c.T.Helper()
	var answer struct{ Servers []explanation }
	body := c.get("/certmount/explain?name=" + url.QueryEscape(name))
	pki.Check(json.Unmarshal([]byte(body), &answer))
	for _, e := range answer.Servers {
		if strings.HasSuffix(e.Listen[0], ":"+port) {
			return e
		}
	}
	c.T.Fatalf("the port %s is missing from %s", port, body)
	return explanation{}
}

func (e explanation) serial() string {
	if e.Served == nil {
		return "none"
	}
	return e.Served.Serial
}

// serialShown is "none" if the handshake fails.
func serialShown(addr, name string) string {
	state, err := Handshake(addr, Unverified(name))
	if err != nil {
		return "none"
	}
	return state.PeerCertificates[0].SerialNumber.Text(16)
}

// wantOutput runs a command, and looks for parts in what it prints, however that is wrapped.
func wantOutput(t *testing.T, c *Caddy, ok bool, args []string, parts ...string) {
	t.Helper()
	out := wantExit(t, c, ok, args...)
	wantText(t, strings.Join(strings.Fields(out), " "), parts...)
}

func TestExplainName(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	put := func(path string, options ...pki.Option) string {
		Issuer.Leaf(options...).Secret().Publish(dir + path)
		return mount(dir + path)
	}
	put("/tenants/a", pki.Names("a.tenants.test"))
	put("/static", pki.Names("static.test"))
	fromOwnCA("a.tenants.test").Secret().Publish(dir + "/tenants/0")
	c := publicCaddy(t)
	c.Start(site("*.shop.test", put("/wild", pki.Names("*.shop.test")), put("/exact", pki.Names("www.shop.test"))) +
		site("two.test", put("/old", pki.Names("two.test"), pki.Expired), put("/first", pki.Names("two.test")), put("/second", pki.Names("two.test"))) +
		site("expired.test", put("/expired", pki.Names("expired.test"), pki.Expired)) +
		site("own.test", put("/own", pki.Names("own.test"))) +
		site("neighbour.test", put("/neighbour", pki.Names("neighbour.test", "own.test"))) +
		site("*.wrong.test", put("/wrong", pki.Names("a.wrong.test"))) +
		site("127.0.0.1", put("/ip", pki.Names("127.0.0.1"))) +
		site("boot.test", mount(t.TempDir(), "bootstrap")) +
		site("*.tenants.test", mount(dir+"/tenants/*")) +
		site("static.test", "tls "+dir+"/static/tls.crt "+dir+"/static/tls.key") + site("managed.test"))
	awaitConnects(t, c, "managed.test")

	for name, test := range map[string]struct {
		works bool
		parts []string
	}{
		"WWW.shop.test":  {true, []string{"served " + dir + "/exact", "has the name", dir + "/wild", "exact name comes before a wildcard"}},
		"a.shop.test":    {true, []string{"served " + dir + "/wild", "has a wildcard", "expires"}},
		"two.test":       {true, []string{"served " + dir + "/first", "does not work (expired)", "later in the config"}},
		"own.test":       {true, []string{"served " + dir + "/own", dir + "/neighbour", "not one of the site's mounts"}},
		"a.tenants.test": {true, []string{"served " + dir + "/tenants/a", dir + "/tenants/0", "no trusted CA"}},
		"127.0.0.1":      {true, []string{"served " + dir + "/ip"}},
		"managed.test":   {true, []string{"served Caddy's own"}},
		"static.test":    {true, []string{"served Caddy's own"}},
		"expired.test":   {false, []string{"served " + dir + "/expired", "(expired)"}},
		"b.wrong.test":   {false, []string{"is the default", "a.wrong.test"}},
		"boot.test":      {false, []string{"bootstrap"}},
		"unknown.test":   {false, []string{"unknown.test", "missing"}},
	} {
		t.Run(name, func(t *testing.T) {
			e := explained(c, name, c.Port)
			if shown := serialShown(c.Addr, name); e.serial() != shown || e.Works != test.works {
				t.Errorf("got serial %s and works %t, want %s and %t", e.serial(), e.Works, shown, test.works)
			}
			wantOutput(t, c, test.works, []string{"explain", name}, test.parts...)
		})
	}
	t.Run("--json is the route's answer", func(t *testing.T) {
		out := wantExit(t, c, true, "explain", "--json", "two.test")
		if got, want := pki.Must(json.Marshal(json.RawMessage(out))), strings.TrimSpace(c.get("/certmount/explain?name=two.test")); string(got) != want {
			t.Errorf("got %s, want %s", got, want)
		}
	})
}

func TestExplainObtainsNoCertificate(t *testing.T) {
	t.Parallel()
	other, _ := mounted(t, "other.test")
	for name, sites := range map[string]string{"with no mount": "", "beside a mount": site("other.test", other)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var asked atomic.Int32
			permission := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { asked.Add(1) }))
			t.Cleanup(permission.Close)
			c := publicCaddy(t)
			c.Globals += "on_demand_tls {\nask " + permission.URL + "\n}"
			c.Start(sites + site("https://", "tls {\non_demand\n}"))
			wantOutput(t, c, false, []string{"explain", "new.test"}, "on demand")
			if asked.Load() > 0 || strings.Contains(c.Log(), "obtain") {
				t.Fatal("Caddy set out to obtain a certificate")
			}
			shown := serialShown(c.Addr, "new.test")
			wantOutput(t, c, true, []string{"explain", "new.test"}, "serial "+shown)
		})
	}
}

func TestExplainNamesWhatItCannotUse(t *testing.T) {
	t.Parallel()
	c := Start(t, "")
	pki.Files{"junk.pem": []byte("junk"), "key.pem": Root.KeyPEM(), "huge.pem": make([]byte, 1<<20+1), "good.pem": Issuer.Leaf().ChainPEM()}.Write(c.Dir)
	for args, want := range map[string]string{
		"":                       "give one name",
		"a.test b.test":          "give one name",
		"a.test --peer good.pem": "give one name",
		"https://a.test":         `Error: "https://a.test" is not a host name`,
		"*.a.test":               `Error: "*.a.test" is not a host name`,
		"a\x1b[2J":               `Error: "a\x1b[2J" is not a host name`,
		"a.test":                 "no HTTP server has TLS",
		"--peer none.pem":        "none.pem: no such file",
		"--peer data":            "data",
		"--peer junk.pem":        "junk.pem: ",
		"--peer key.pem":         "key.pem: ",
		"--peer huge.pem":        "huge.pem is larger",
		"--peer good.pem":        "no verifier",
	} {
		t.Run(args, func(t *testing.T) { wantOutput(t, c, false, strings.Fields("explain "+args), want) })
	}
	for name, call := range map[string]struct {
		method, query, body string
		code                int
	}{
		"no name":        {"GET", "", "", 400},
		"a long name":    {"GET", "?name=" + strings.Repeat("a", 9000), "", 400},
		"no chain":       {"POST", "", "", 400},
		"a large chain":  {"POST", "", strings.Repeat("a", 1<<20+1), 413},
		"another method": {"PUT", "", "", 405},
	} {
		t.Run(name, func(t *testing.T) {
			if code, answer := c.Call(call.method, "/certmount/explain"+call.query, call.body); code != call.code || len(answer) > 500 {
				t.Errorf("got %d %s, want %d and a short answer", code, answer, call.code)
			}
		})
	}
}

func TestExplainJudgesAKeyByTheSiteOfTheName(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	Issuer.Leaf(pki.Names("own.test", "other.test", "*.wild.test")).Secret().Publish(dir)
	onlyRSA := "tls {\nprotocols tls1.2 tls1.2\nciphers TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256\n}"
	c := Start(t, site("own.test", mount(dir))+site("", mount(t.TempDir()+"/*"), onlyRSA))
	for name, want := range map[string]bool{"own.test": true, "other.test": false, "a.wild.test": false} {
		_, err := Handshake(c.Addr, TLS(name, nil))
		if e := explained(c, name, c.Port); (err == nil) != want || e.Works != want {
			t.Errorf("%s: a client gets %v, and explain says %+v; want works %t", name, err, e, want)
		}
	}
}
