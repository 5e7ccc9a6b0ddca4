package caddytest

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

type event struct{ Name, Path, Role, State, Reason, Error, Serial string }

// A listener records the plugin's events.
type listener struct {
	t      *testing.T
	mu     sync.Mutex
	events []event
}

// listen subscribes a Caddy that is yet to start. It waits for handle.
func listen(t *testing.T, c *Caddy, handle func(event)) *listener {
	l := &listener{t: t}
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		e := event{Name: strings.TrimPrefix(r.URL.Path, "/certmount_")}
		pki.Check(json.NewDecoder(r.Body).Decode(&e))
		if handle != nil {
			handle(e)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.events = append(l.events, e)
	}))
	t.Cleanup(server.Close)
	c.Globals += fmt.Sprintf("\nevents {\non certmount_rotated webhook %[1]s\non certmount_rejected webhook %[1]s\non certmount_removed webhook %[1]s\n}", server.URL)
	return l
}

// next wants the next event to be of that name, so none may come twice.
func (l *listener) next(name, path string) (e event) {
	l.t.Helper()
	Eventually(l.t, "the event "+name+" comes", func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		if len(l.events) == 0 {
			return false
		}
		e, l.events = l.events[0], l.events[1:]
		return true
	})
	if e.Name != name || e.Path != path {
		l.t.Fatalf("got %+v, want %s of %s", e, name, path)
	}
	return e
}

func series(name, path, role string, reason ...string) string {
	labels := fmt.Sprintf(`file="",path=%q`, path)
	for _, r := range reason {
		labels += fmt.Sprintf(",reason=%q", r)
	}
	return fmt.Sprintf("%s{%s,role=%q}", name, labels, role)
}

func faultyFiles() map[string]pki.Files {
	good, other := Issuer.Leaf(), Issuer.Leaf()
	chain := good.ChainPEM()
	return map[string]pki.Files{
		"missing":           {"tls.crt": chain},
		"empty":             good.Secret().With("tls.crt", nil),
		"unreadable":        {"tls.crt": chain, "tls.key/directory": nil},
		"too_large":         good.Secret().With("tls.crt", make([]byte, 1<<20+1)),
		"malformed":         good.Secret().With("tls.crt", chain[:len(chain)-200]),
		"encrypted":         good.Secret().With("tls.key", keystore(good, "secret")),
		"ambiguous":         {"a.crt": chain, "a.key": good.KeyPEM(), "b.crt": other.ChainPEM(), "b.key": other.KeyPEM()},
		"key_mismatch":      good.Secret().With("tls.key", other.KeyPEM()),
		"missing_name":      Issuer.Leaf(pki.Names("other.test")).Secret(),
		"expired":           Issuer.Leaf(pki.Expired).Secret(),
		"not_yet_valid":     Issuer.Leaf(pki.Valid(time.Hour, 2*time.Hour)).Secret(),
		"temporary":         pki.NewCA("cert-manager.local").Leaf().Secret(),
		"wrong_usage":       Issuer.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)).Secret(),
		"lost_intermediate": good.Secret().With("tls.crt", pki.Bundle(good)),
	}
}

func TestEachReasonAppearsAlikeEverywhere(t *testing.T) {
	t.Parallel()
	for reason, files := range faultyFiles() {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, good := issued(t)
			c := New(t)
			events := listen(t, c, nil)
			// So long a settle keeps kubelet's late links from being a fault of their own.
			config := app(v.dir, "names "+pki.Name, "poll_interval 50ms", "settle 1s")
			c.Start(config)
			state, stale := "stale", 1.0
			if reason == "not_yet_valid" {
				state, stale = "pending", 0
			}

			files.Publish(v.dir) // kubelet's code cannot turn a file into a directory
			first := c.AwaitState(v.dir, state, reason)
			wantText(t, first.Error, v.dir+": ", "("+reason+"); ", map[bool]string{true: "a.crt", false: ": tls."}[reason == "ambiguous"])
			if e := events.next("rejected", v.dir); e.Reason != reason || e.Error != first.Error || e.State != state {
				t.Fatalf("got %+v", e)
			}
			for _, reload := range []func(string){func(string) {}, c.Load, c.FailLoad} {
				reload(config)
				c.WantServed(good)
				metrics, s := c.Metrics(), c.Statuses(v.dir)[0]
				if s.Error != first.Error || !s.Since.Equal(first.Since) || len(metrics) != 8 || metrics[series("stale", v.dir, "server")] != stale ||
					metrics[series("rejections_total", v.dir, "server", reason)] != 1 ||
					metrics[series("not_after_timestamp_seconds", v.dir, "server")] != float64(good.NotAfter.Unix()) {
					t.Fatalf("got %+v and %v", s, metrics)
				}
			}
			table, ok := c.Run("certmount", "status")
			wantText(t, table, state+" ", reason)
			if _, ready := c.Run("certmount", "status", "--probe"); !ready || ok != (state == "pending") {
				t.Fatalf("status passes: %t, and the probe: %t", ok, ready)
			}
			// check holds nothing back, so it names no way to override that.
			finding, _, _ := strings.Cut(first.Error, "; if the change is intended")
			// Only a server that has the intermediate can miss it.
			if out, ok := c.Run("certmount", "check", "--json", "--names", pki.Name, v.dir); reason != "lost_intermediate" && (ok || ParseStatuses(out)[0].Error != finding) {
				t.Fatal(out)
			}

			mended := Issuer.Leaf()
			mended.Secret().Publish(v.dir)
			c.AwaitServed(mended)
			c.AwaitState(v.dir, "current", "")
			if e := events.next("rotated", v.dir); e.Serial != mended.SerialNumber.Text(16) || c.Metrics()[series("rotations_total", v.dir, "server")] != 1 {
				t.Fatalf("got %+v and %v", e, c.Metrics())
			}
			if lines := c.Logged("rejected"); len(lines) != 1 || !strings.Contains(lines[0], string(pki.Must(json.Marshal(first.Error)))) {
				t.Fatalf("logged %q", lines)
			}
		})
	}
}

func TestUnstableFiles(t *testing.T) {
	t.Parallel()
	dir, good := t.TempDir(), Issuer.Leaf()
	good.Secret().Write(dir)
	c, next := Start(t, app(dir, "settle 500ms")), Issuer.Leaf()
	writer := Hammer(t, func() error {
		next.Secret().With("tls.crt", fmt.Append(next.ChainPEM(), time.Now().UnixNano())).Write(dir)
		time.Sleep(time.Millisecond) // a pace, not a wait
		return nil
	})
	c.AwaitState(dir, "stale", "unstable")
	c.AwaitLog("keeps changing (unstable)")
	writer.Stop()
	c.AwaitServed(next)
}

func TestStatesWithNothingRealToServe(t *testing.T) {
	t.Parallel()
	tenants, empty := t.TempDir(), t.TempDir()
	junk.Publish(tenants + "/a")
	expired, _ := issued(t, pki.Expired)
	for _, want := range []struct {
		config, path, state, reason string
		healthy, ready              bool
	}{
		{site("", mount(tenants+"/*")), tenants + "/a", "failed", "malformed", false, false},
		{app(empty, "bootstrap", "names "+pki.Name), empty, "bootstrap", "missing", false, false},
		{app(expired.dir), expired.dir, "current", "expired", false, false},
	} {
		c := New(t)
		events := listen(t, c, nil)
		c.Start(want.config)
		if want.state != "current" && events.next("rejected", want.path).State != want.state {
			t.Fatal("the event has another state")
		}
		for _, reload := range []func(string){func(string) {}, c.Load, c.FailLoad} {
			reload(want.config)
			out, healthy := c.Run("certmount", "reload", "--json")
			_, ready := c.Run("certmount", "status", "--probe")
			_, serves := c.Metrics()[series("not_after_timestamp_seconds", want.path, "server")]
			if s := ParseStatuses(out)[0]; s.State != want.state || s.Reason != want.reason || healthy != want.healthy || ready != want.ready || serves == (s.Served == nil) {
				t.Fatalf("healthy %t, ready %t: %s", healthy, ready, out)
			}
		}
		if lines := c.Logged(want.path, want.reason); len(lines) != 1 {
			t.Fatalf("logged %q", lines)
		}
	}
}

func TestRoutes(t *testing.T) {
	t.Parallel()
	c := Start(t, "")
	for _, call := range []struct {
		method, route string
		code          int
		answer        string
	}{
		{"GET", "/certmount/status", 200, `{"mounts":[],"ready":true,"version":"v0.4.0"}`},
		{"POST", "/certmount/reload", 200, `{"mounts":[],"ready":true,"version":"v0.4.0"}`},
		{"POST", "/certmount/status", 405, `{"error":"method not allowed"}`},
		{"GET", "/certmount/reload", 405, `{"error":"method not allowed"}`},
		{"GET", "/certmount/status?path=/none", 404, `{"error":"no mount has the path`},
		{"GET", "/certmount/other", 404, "not found"},
	} {
		if code, answer := c.Call(call.method, call.route, ""); code != call.code || !strings.Contains(answer, call.answer) {
			t.Errorf("%s %s: %d %s", call.method, call.route, code, answer)
		}
	}

	a, _ := issued(t)
	b, old := issued(t, pki.Names("b.test"))
	c.Load(app(a.dir, "poll_only", eventsOnly) + site("b.test", mount(b.dir, "poll_only", eventsOnly)))
	b.rotate(pki.Names("b.test"))
	next := a.rotate()
	_, answer := c.Call("POST", "/certmount/reload?path="+a.dir+"/", "")
	c.WantServed(next, old)
	sum := sha256.Sum256(next.Raw)
	if s := ParseStatuses(answer); len(s) != 1 || s[0].Served.SHA256 != hex.EncodeToString(sum[:]) || s[0].OnDisk.Issuer != "CN=test issuer" ||
		!slices.Equal(s[0].Served.Names, next.DNSNames) || !s[0].Served.NotAfter.Equal(next.NotAfter) {
		t.Fatal(answer)
	}
}

func TestMountUsedManyTimesIsReportedOnceAndGoesWhole(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names("a.test", "b.test"))
	c := New(t)
	events := listen(t, c, nil)
	c.Start(site("a.test", mount(v.dir, "tags a")) + site("b.test", mount(v.dir, "tags b")))
	c.AwaitServed(v.rotate(pki.Names("a.test", "b.test")))
	events.next("rotated", v.dir)
	c.Load(site("a.test", mount(v.dir, "settle 1s")) + site("b.test", mount(v.dir, "settle 2s")))
	if metrics := c.Metrics(); len(metrics) != 7 || metrics[series("rotations_total", v.dir, "server")] != 1 || len(c.Statuses("")) != 1 {
		t.Fatalf("got %v", metrics)
	}
	c.Load("")
	events.next("removed", v.dir)
	Eventually(t, "its watches go", func() bool { return c.Usage().Watches == 0 })
	if len(c.Metrics())+len(c.Statuses("")) > 0 {
		t.Fatal("it is still reported")
	}
}

func TestEventHandlerMayBeSlowAndCallTheAdminAPI(t *testing.T) {
	t.Parallel()
	v, _ := issued(t)
	c, release := New(t), make(chan struct{})
	events := listen(t, c, func(event) {
		select {
		case <-release:
		case <-t.Context().Done():
			return
		}
		if c.Recheck(); c.TryLoad(app(v.dir)) != nil {
			t.Error("the handler could not load a config")
		}
	})
	c.Start(app(v.dir))
	var certs []*pki.Cert
	for i := range 5 {
		certs = append(certs, v.rotate())
		c.AwaitServed(certs[i])
	}
	close(release)
	for _, cert := range certs {
		if e := events.next("rotated", v.dir); e.Serial != cert.SerialNumber.Text(16) {
			t.Fatalf("out of order: %+v", e)
		}
	}
}

func TestNoKeyBytesOrPasswordInAnyOutput(t *testing.T) {
	t.Parallel()
	const password = "correct-horse-battery"
	cert, other := Issuer.Leaf(), Issuer.Leaf()
	key, der := other.KeyPEM(), other.KeyDER()
	body := base64.StdEncoding.EncodeToString(der)
	scalar := der[36:68]
	v := newVolume(t, cert.Secret().With("password", []byte(password)))
	c := New(t)
	c.Globals = "debug"
	var (
		mu     sync.Mutex
		output string
	)
	record := func(texts ...string) {
		mu.Lock()
		defer mu.Unlock()
		output += strings.Join(texts, "\n")
	}
	listen(t, c, func(e event) { record(e.Error) })
	c.Start(app(v.dir, "password_file password"))

	for name, bad := range map[string][]byte{
		"mismatched": key, "DER": der, "cut": key[:150], "cut DER": der[:90], "no markers": []byte(body[:150] + "!"), "no BEGIN": key[28:],
		"in the label": []byte("-----BEGIN " + body + "-----\nAA==\n-----END " + body + "-----"), "unclosed label": []byte("-----BEGIN PRIVATE KEY" + body),
		"as a certificate": pki.PEM("CERTIFICATE", der), "wrong tag": pki.PEM("PRIVATE KEY", slices.Concat(der[:3], []byte{4}, der[4:])),
		"in a header":    []byte("-----BEGIN EC PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: " + strings.ToUpper(hex.EncodeToString(scalar)) + "," + strings.Repeat("0", 32) + "\n\nAA==\n-----END EC PRIVATE KEY-----"),
		"other password": keystore(other, "other"), "opened": keystore(other, password), "the password": []byte(password),
	} {
		for _, file := range []string{"tls.key", "tls.crt"} {
			v.put(cert.Secret().With("password", []byte(password)).With(file, bad))
			if s := c.Recheck()[0]; s.State != "stale" {
				t.Fatalf("%s in %s: %+v", name, file, s)
			}
			check, _ := c.Run("certmount", "check", "--password-file", "password", v.dir)
			record(check, c.get("/certmount/status"), c.get("/metrics"), c.TryLoad(app(v.dir, "password_file password", "key tls.key")).Error())
		}
	}
	c.Kill()
	record(c.Log())
	for _, secret := range []string{password, body[50:66], string(scalar[:8]), hex.EncodeToString(scalar[:8]), strings.Trim(fmt.Sprintf("%d", scalar[:6]), "[]")} {
		if strings.Contains(strings.ToLower(output), strings.ToLower(secret)) {
			t.Errorf("%q was given away", secret)
		}
	}
}

func TestControlCharactersStayText(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	Issuer.Leaf(func(c *pki.Cert) { c.Subject.CommonName = "evil\x1b[2J\nname" }).Secret().Publish(dir + "/a\x1b[31m\n\xff")
	c := Start(t, site("", mount(dir+"/*")))
	table, _ := c.Run("certmount", "status")
	check, _ := c.Run("certmount", "check", dir+"/*")
	for _, output := range []string{table, check, c.get("/metrics"), c.get("/certmount/status")} {
		if wantText(t, output, `x1b[31m`); strings.ContainsRune(output, '\x1b') || strings.Contains(output, `\u001b`) {
			t.Fatalf("%q", output)
		}
	}
}

func TestCommandLine(t *testing.T) {
	t.Parallel()
	cert, dir := Issuer.Leaf(pki.Valid(-time.Hour, 84*time.Hour)), t.TempDir()
	pki.Files{"a.pem": pki.Join([]byte("\ufeff"), cert.ChainPEM()), "a.key": cert.KeyPEM(), "ca.crt": pki.Bundle(Root), "ca.crl": Root.CRL(1, Issuer)}.Write(dir)
	c := New(t)
	for _, run := range []struct {
		args string
		ok   bool
		want []string
	}{
		{"check " + dir, true, []string{dir + ": ok", "a.pem, a.key", "ECDSA P-256", "app.test", "chain      CN=test issuer", "in 3d", "byte-order mark"}},
		{"check --role trust " + dir, true, []string{"CN=test root", "1 revoked"}},
		{"check --role client --names b.test " + dir, false, []string{"missing_name", "change the names option"}},
		{"check --certificate ca.crt --key a.key " + dir, false, []string{"key_mismatch"}},
		{"check " + dir + " " + dir + "/none", false, []string{dir + ": ok", "/none: missing", "1 of 2 mounts"}},
		{"check " + dir + "/none*", false, []string{"no directory matches"}},
		{"check --role other " + dir, false, []string{"unknown role"}},
		{"check --crl ca.crl " + dir, false, []string{"do not apply"}},
		{"status", false, []string{"no Caddy answers at " + c.Admin}},
		{"stauts --probe", false, []string{"unknown"}},
	} {
		out, ok := c.Run(strings.Fields("certmount " + run.args)...)
		if wantText(t, strings.Join(strings.Fields(out), " ")+out, run.want...); ok != run.ok {
			t.Errorf("%s passes: %t", run.args, ok)
		}
	}

	// It finds the server as caddy reload does.
	other := "127.0.0.1:" + FreePort()
	c.Globals = "admin " + other
	config := c.ConfigFile(app(dir))
	c.Start(app(dir))
	must(t, os.Link(config, c.Dir+"/Caddyfile"))
	for _, args := range []string{"--address " + other, "--config " + config, ""} {
		if out, ok := c.Run(strings.Fields("certmount status " + args)...); !ok || !strings.Contains(out, "current") {
			t.Errorf("%q: %s", args, out)
		}
	}
}
