package caddytest

import (
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// checkedConfig returns what check --config says of each mount.
func checkedConfig(t *testing.T, c *Caddy, ok bool, config string) []Status {
	t.Helper()
	out := wantExit(t, c, ok, "check", "--json", "--config", c.ConfigFile(config))
	start := strings.Index(out, "{\n") // after Caddy's own lines about the config
	if start < 0 {
		t.Fatalf("no mounts are listed:\n%s", out)
	}
	return ParseStatuses(out[start:])
}

func TestCheckConfigShowsEveryMount(t *testing.T) {
	t.Parallel()
	dir, cert := t.TempDir(), Issuer.Leaf()
	for path, files := range map[string]pki.Files{
		"good": leafOf("good.test").Secret(), "junk": junk, "host": cert.Secret(), "names": cert.Secret(), "private": fromOwnCA("private.test").Secret(),
		"allowed":   Issuer.Leaf(pki.Names("allowed.test"), pki.Expired).Secret(),
		"password":  {"tls.p12": keystore(leafOf("password.test"), "secret"), "password": []byte("secret")},
		"tenants/a": leafOf("a.tenants.test").Secret(), "tenants/b": junk, "cas": trust(Root), "identity": junk,
	} {
		files.Publish(dir + "/" + path)
	}
	config := site("good.test", mount(dir+"/good")) + site("junk.test", mount(dir+"/junk")) + site("host.test", mount(dir+"/host")) +
		site("names.test", mount(dir+"/names", "names names.test")) + site("allowed.test", mount(dir+"/allowed", "allow expired")) +
		site("password.test", mount(dir+"/password", "password_file password")) + site("private.test", mount(dir+"/private", "trust "+dir+"/cas")) +
		site("*.tenants.test", mount(dir+"/tenants/*"), clientAuth("verifier mount "+dir+"/no-clients"), "tls_mount_verify "+dir+"/no-admins",
			proxy("127.0.0.1:"+FreePort(), "trust "+dir+"/no-backends", "identity "+dir+"/identity"))
	want := map[string]string{
		"good": "", "junk": "malformed", "host": "lost_name", "names": "missing_name", "allowed": "", "password": "", "private": "untrusted", "cas": "",
		"tenants/a": "", "tenants/b": "malformed", "no-clients": "missing", "no-admins": "missing", "no-backends": "missing", "identity": "malformed",
	}
	c, got := New(t), make(map[string]string)
	for _, s := range checkedConfig(t, c, false, config) {
		got[strings.TrimPrefix(s.Path, dir+"/")] = s.Reason
	}
	if !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	wantOutput(t, c, false, []string{"check", "--config", c.ConfigFile(config)}, dir+"/good: ok", "mounts need attention")
}

func TestCheckConfigWritesNothing(t *testing.T) {
	t.Parallel()
	at, asked := responder(t)
	pair := published(t, Issuer.Leaf(at("/good")).Secret())
	for name, test := range map[string]struct{ globals, sites string }{
		"mounts":             {"", app(pair, "persist") + site("b.test", mount(published(t, leafOf("b.test").Secret()), "bootstrap"))},
		"the internal CA":    {"", app(pair) + site("b.test", "tls internal")},
		"the config's store": {"storage file_system store", app(pair, "persist") + site("b.test", "tls internal")},
		"logs":               {"log {\noutput file main.log\n}", site(pki.Name, mount(pair), "log {\noutput file access.log\n}")},
		"a log of secrets":   {"", site(pki.Name, mount(pair), "tls {\ninsecure_secrets_log secrets.log\n}")},
		"an ACME server":     {"", site(pki.Name, mount(pair), "acme_server")},
		"a CA's own store": {"", fmt.Sprintf(`{"apps":{"pki":{"certificate_authorities":{"own":{"storage":{"module":"file_system","root":"store"}}}},`+
			`"tls":{"certificates":{"load_mounts":[{"path":%q}]}}}}`, pair)},
	} {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			c.Globals, c.Env = test.globals, append(c.Env, "TMPDIR="+c.Dir)
			checkedConfig(t, c, true, test.sites)
			must(t, filepath.WalkDir(c.Dir, func(path string, _ fs.DirEntry, err error) error {
				if path != c.Dir && !strings.HasPrefix(path, c.Dir+"/test.") {
					t.Errorf("it wrote %s", path)
				}
				return err
			}))
			if asked.Load()+c.Escapes.Load() > 0 {
				t.Error("it asked a responder or a CA")
			}
		})
	}
}

func TestCheckConfigRemembersAsARestartWould(t *testing.T) {
	t.Parallel()
	v, cert := issued(t)
	c := Start(t, app(v.dir))
	awaitRemembered(c, cert)
	v.put(chained(Issuer.Leaf()))
	if s := checkedConfig(t, c, false, app(v.dir))[0]; s.Reason != "lost_intermediate" {
		t.Errorf("got %+v, want lost_intermediate", s)
	}
	c.WantServed(cert)
}

func TestCheckConfigNamesWhatItCannotUse(t *testing.T) {
	t.Parallel()
	c := New(t)
	pki.Files{
		"cut.json": []byte(`{"apps":`), "null.json": []byte("null"), "module.json": []byte(`{"apps":{"none":{}}}`),
		"bad.caddyfile": []byte("a.test {\ntls_mount\n}\n"), "empty.json": []byte("{}"),
	}.Write(c.Dir)
	for args, want := range map[string]string{
		"none.json": "Error: none.json", "cut.json": "Error: cut.json", "module.json": "Error: module.json", "bad.caddyfile": "bad.caddyfile:2",
		"empty.json /etc/tls": "takes no path", "empty.json --names a.test": "takes no", "empty.json --exclusive-names": "takes no",
	} {
		t.Run(args, func(t *testing.T) { wantOutput(t, c, false, strings.Fields("check --config "+args), want) })
	}
	for _, file := range []string{"empty.json", "null.json"} {
		t.Run(file, func(t *testing.T) { wantOutput(t, c, true, []string{"check", "--config", file}, "No mounts") })
	}
}

func TestCheckConfigWarnsRootOfWhatOnlyRootCanRead(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("needs root")
	}
	for name, closed := range map[string]string{"nothing": "", "the key": "/tls/tls.key", "a directory": "/tls"} {
		t.Run(name, func(t *testing.T) {
			dir := pki.Must(os.MkdirTemp("/tmp", "open")) // all above it must be open
			t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
			Issuer.Leaf().Secret().Write(dir + "/tls")
			for _, path := range []string{"", "/tls", "/tls/tls.crt", "/tls/tls.key"} {
				must(t, os.Chmod(dir+path, 0o755))
			}
			want := ""
			if closed != "" {
				must(t, os.Chmod(dir+closed, 0o700))
				want = "only root can read " + dir + closed
			}
			if got, _, _ := strings.Cut(strings.Join(checkedConfig(t, New(t), true, app(dir+"/tls"))[0].Warnings, ""), ";"); got != want {
				t.Errorf("got the warning %q, want %q", got, want)
			}
		})
	}
}
