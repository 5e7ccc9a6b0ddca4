package certmount

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
)

func adapt(site string) (string, error) {
	config, _, err := caddyfile.Adapter{ServerType: httpcaddyfile.ServerType{}}.Adapt([]byte("app.test {\n"+site+"\n}\n"), nil)
	return string(config), err
}

func TestCaddyfile(t *testing.T) {
	const (
		timing     = "poll_interval 1s\npoll_only\nsettle 2s\n"
		timingJSON = `"poll_interval":1000000000,"poll_only":true,"settle":2000000000`
	)
	for site, want := range map[string]string{
		"tls_mount /m": `"load_mounts":[{"path":"/m","hosts":["app.test"],"tags":["certmount:0"]}]`,
		"tls_mount /m {\ncertificate c\nkey k\npassword_file p\nnames a b\nallow expired lost_name\nhosts h\ntags t\nbootstrap\npersist\n" + timing + "}": `[{"path":"/m",` +
			`"certificate":"c","key":"k","password_file":"p","names":["a","b"],"allow":["expired","lost_name"],` + timingJSON + `,"hosts":["h"],"tags":["t","certmount:0"],"bootstrap":true,"persist":true}]`,
		"tls_mount /m/* {\nremove_after 1s\nexclusive_names\n}":                 `"tags":["certmount:0"],"remove_after":1000000000,"exclusive_names":true}]`,
		"respond hi\ntls_mount /rsa\ntls_mount /ec":                             `"handler":"static_response"},{"handler":"tls_mount","tags":["certmount:0","certmount:1"]}]`,
		"tls_mount /m\n}\nb.test {\ntls_mount /m":                               `"load_mounts":[{"path":"/m","hosts":["app.test"],"tags":["certmount:0"],"merge":"certmount:0"},{"path":"/m","hosts":["b.test"],"tags":["certmount:1"],"merge":"certmount:0"}]`,
		"tls_mount /m/*.a.test.crt /m/*.a.test.key":                             `{"path":"/m/*.a.test.crt","literal":true,"key":"/m/*.a.test.key",`,
		"}\nhttp://a.test, https://b.test {\ntls_mount /m/*":                    `"hosts":["b.test"]`,
		"tls_mount /m {\ntrust /ca {\nbundle b\n}\nkey k\n}":                    `"key":"k","trust":{"path":"/ca","bundle":"b"}`,
		"tls_mount /m {\ntrust {\nsystem_roots\n}\n}":                           `"trust":{"system_roots":true}`,
		"tls_mount /m\ntls {\nissuer internal {\nca local\n}\nkey_type p256\n}": `"certificate_selection":{"any_tag":["certmount:0"]}`,
		"tls_mount /m\ntls {\nkey_type p256\nprotocols tls1.3\n}":               `"tls_connection_policies":[{"match":{"sni":["app.test"]},"protocol_min":"tls1.3"},{}]`,
		"redir /a /b\ntls_mount_ready /ready":                                   `"routes":[{"handle":[{"handler":"tls_mount_ready"}],"match":[{"path":["/ready"]}]}`,

		"tls_mount_verify /ca":                                              `"handle":[{"handler":"tls_mount_verify","path":"/ca"}]}`,
		"tls_mount_verify /admin/* /ca":                                     `{"first_argument":"/admin/*","handler":"tls_mount_verify","path":"/ca"}],"match":[{"path":["/admin/*"]}]`,
		"tls_mount_verify /a /b":                                            `"handle":[{"first_argument":"/a","handler":"tls_mount_verify","more_paths":["/b"],"path":"/a"}]}`,
		"respond hi\ntls_mount_verify * /ca {\nbundle b\ncrl c\n}":          `"handle":[{"bundle":"b","crl":"c","handler":"tls_mount_verify","path":"/ca"},{"body":"hi"`,
		"tls {\nclient_auth {\nverifier mount /ca {\n" + timing + "}\n}\n}": `"verifiers":[{"path":"/ca",` + timingJSON + `,"verifier":"mount"}]`,

		"reverse_proxy b:1 {\ntransport mount {\ndial_timeout 1s\ntrust /ca {\nsystem_roots\n}\nversions 1.1\nidentity /id {\nkey k\n}\n}\n}": `"transport":{"dial_timeout":1000000000,` +
			`"identity":{"key":"k","path":"/id"},"protocol":"mount","tls":{},"trust":{"path":"/ca","system_roots":true},"versions":["1.1"]}`,
		"reverse_proxy https://b {\ntransport mount {\ntls_trust_pool file {\npem_file /f\n}\nidentity /id\n}\n}": `"tls":{"ca":{"pem_files":["/f"],"provider":"file"}}`,
		"reverse_proxy b:1 {\ntransport mount\n}": `"transport":{"protocol":"mount"}`,
	} {
		if got, err := adapt(site); err != nil || !json.Valid([]byte(got)) || !strings.Contains(got, want) {
			t.Errorf("%s\ngave %s, %v\nwant %s", site, got, err, want)
		}
	}
}

func TestCaddyfileOptionsOfWhoIsAdmitted(t *testing.T) {
	for module, format := range map[string]string{
		"verifier":  "tls {\nclient_auth {\nverifier mount /ca {\n%s\n}\n}\n}",
		"handler":   "tls_mount_verify /ca {\n%s\n}",
		"transport": "reverse_proxy b:1 {\ntransport mount {\ntrust /ca {\n%s\n}\n}\n}",
	} {
		for option, want := range map[string]string{
			"peers_file p":             `"peers_file":"p"`,
			`deny a.test "cn:Ann Lee"`: `"deny":["a.test","cn:Ann Lee"]`,
			"deny_file /d":             `"deny_file":"/d"`,
			"keep_removed_cas 1d":      `"keep_removed_cas":86400000000000`,
		} {
			t.Run(module+" "+option, func(t *testing.T) {
				got, err := adapt(fmt.Sprintf(format, option))
				if !strings.Contains(got, want) {
					t.Errorf("got %s, %v\nwant %s", got, err, want)
				}
			})
		}
		for option, want := range map[string]string{
			"deny":                     "wrong argument count",
			"peers_file a b":           "wrong argument count",
			"deny_file a\ndeny_file b": "deny_file is given twice",
			"keep_removed_cas -1h":     "positive duration",
		} {
			t.Run(module+" "+option, func(t *testing.T) {
				if _, err := adapt(fmt.Sprintf(format, option)); !strings.Contains(fmt.Sprint(err), want) {
					t.Errorf("got the error %v, want %s", err, want)
				}
			})
		}
		t.Run(module+" per_host", func(t *testing.T) {
			got, err := adapt(fmt.Sprintf(format, "per_host"))
			if want := module == "verifier"; strings.Contains(got, `"per_host":true`) != want || (err == nil) != want {
				t.Errorf("got %s, %v; want it taken: %t", got, err, want)
			}
		})
	}
}

func TestCaddyfileErrorsNameTheLine(t *testing.T) {
	transport := func(options string) string { return "reverse_proxy b:1 {\ntransport mount {\n" + options + "\n}\n}" }
	for site, want := range map[string]string{
		"tls_mount":                                     "wrong argument count.*Caddyfile:2",
		"tls_mount /a /b /c":                            "wrong argument count.*Caddyfile:2",
		"tls_mount /m {\nfrobnicate\n}":                 `unknown option "frobnicate".*Caddyfile:3`,
		"tls_mount /m {\nkey a\nkey b\n}":               "key is given twice.*Caddyfile:4",
		"tls_mount /m {\npoll_interval soon\n}":         "positive duration.*Caddyfile:3",
		"tls_mount /m {\nsettle -1s\n}":                 "positive duration.*Caddyfile:3",
		"tls_mount /m {\npoll_only yes\n}":              "wrong argument count.*Caddyfile:3",
		"tls_mount /m {\nnames\n}":                      "wrong argument count.*Caddyfile:3",
		"tls_mount /m {\nallow key_mismatch\n}":         "cannot be allowed.*Caddyfile:3",
		"tls_mount /m/* {\nnames a\npersist\n}":         "do not apply to a glob.*Caddyfile:2",
		"tls_mount /m {\ntrust\n}":                      "needs a path, or system_roots.*Caddyfile:3",
		"tls_mount_ready /a b":                          "wrong argument count.*Caddyfile:2",
		"tls_mount /m/[":                                "syntax error in pattern.*Caddyfile:2",
		"handle {\ntls_mount /m\n}":                     "directly in a site block.*Caddyfile:3",
		"tls_mount_verify":                              "wrong argument count.*Caddyfile:2",
		"tls_mount_verify /ca {\nsystem_roots\n}":       "unknown option.*Caddyfile:3",
		transport("trust /a\ntrust /b"):                 "trust is given twice.*Caddyfile:5",
		transport("trust /a\nfrobnicate"):               "unrecognized subdirective frobnicate.*Caddyfile:5",
		transport("identity /a {\nbootstrap\n}"):        "unknown option.*Caddyfile:5",
		transport("trust /a\nversions h2c"):             "h2c has no TLS",
		transport("trust /a\ntls_insecure_skip_verify"): "cannot be combined",
		transport("trust /a\ntls_trust_pool file /f"):   "cannot be combined",
		transport("identity /a\ntls_client_auth c k"):   "cannot be combined",
	} {
		if _, err := adapt(site); err == nil || !regexp.MustCompile(want).MatchString(err.Error()) {
			t.Errorf("%s\ngave %v\nwant %s", site, err, want)
		}
	}
}

func TestSnippetThatIsImportedTwice(t *testing.T) {
	for name, paths := range map[string][2]string{"two paths": {"/a", "/b"}, "one path": {"/a", "/a"}} {
		t.Run(name, func(t *testing.T) {
			imported := "(m) {\ntls_mount {args[0]}\n}\napp.test {\nimport m " + paths[0] + "\nimport m " + paths[1] + "\n}\n"
			got, _, err := caddyfile.Adapter{ServerType: httpcaddyfile.ServerType{}}.Adapt([]byte(imported), nil)
			want, _ := adapt("tls_mount " + strings.Join(slices.Compact(paths[:]), "\ntls_mount "))
			if err != nil || string(got) != want {
				t.Errorf("got %s, %v\nwant %s", got, err, want)
			}
		})
	}
}
