package caddytest

import (
	"errors"
	"net/http"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// askingSite asks for a client certificate, and leaves its check to the directive.
func askingSite(t *testing.T, directive string) string {
	pair, _ := mounted(t, pki.Name)
	return site(pki.Name, pair, clientAuth("mode request"), directive, "respond ok")
}

// wantAnswer makes a request on a fresh connection. The certificate may be nil.
func wantAnswer(t *testing.T, c *Caddy, path string, cert *pki.Cert, want int) {
	t.Helper()
	client := NewClient(c.Addr, TLS(pki.Name, cert), false)
	defer client.CloseIdleConnections()
	got := StatusError(http.StatusOK)
	if _, err := client.Fetch(path); err != nil && !errors.As(err, &got) {
		t.Fatalf("the request for %s failed: %v", path, err)
	}
	who := "with no certificate"
	if cert != nil {
		who = "of " + cert.Issuer.CommonName
	}
	if int(got) != want {
		t.Errorf("a client %s gets %d for %s, want %d", who, int(got), path, want)
	}
}

func TestFirstArgumentOfVerifyIsATrustPath(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ file, suffix, options string }{
		"a directory":   {file: "ca.crt"},
		"a file":        {file: "ca.crt", suffix: "/ca.crt"},
		"a bundle name": {file: "partner.pem", options: " {\nbundle partner.pem\n}"},
		"a bundle glob": {file: "partner.pem", options: " {\nbundle *.pem\n}"},
	} {
		t.Run(name, func(t *testing.T) {
			first, second := pki.NewCA("first"), pki.NewCA("second")
			a, b, c := t.TempDir()+"/a", t.TempDir()+"/b", New(t)
			config := askingSite(t, "tls_mount_verify "+a+test.suffix+" "+b+test.suffix+test.options)
			adaptedElsewhere := adaptConfig(t, c, config)
			pki.Files{test.file: pki.Bundle(first)}.Write(a)
			pki.Files{test.file: pki.Bundle(second)}.Write(b)

			c.Start("")
			for name, config := range map[string]string{"adapted here": config, "adapted where the paths are absent": adaptedElsewhere} {
				t.Run(name, func(t *testing.T) {
					must(t, c.TryLoad(config))
					wantAnswer(t, c, "/", nil, http.StatusForbidden)
					wantAnswer(t, c, "/", Root.Leaf(), http.StatusForbidden)
					wantAnswer(t, c, "/", first.Leaf(), http.StatusOK)
					wantAnswer(t, c, "/", second.Leaf(), http.StatusOK)
				})
			}
		})
	}
}

func TestFirstArgumentOfVerifyIsAMatcher(t *testing.T) {
	t.Parallel()
	cas, c := published(t, trust(Root)), Start(t, "")
	for name, test := range map[string]struct{ directive, guarded, public string }{
		"a subtree":       {"tls_mount_verify /admin/*", "/admin/users", "/shop"},
		"a prefix":        {"tls_mount_verify /admin*", "/admin", "/shop"},
		"every path":      {"tls_mount_verify /*", "/shop", ""},
		"every request":   {"tls_mount_verify *", "/shop", ""},
		"a named matcher": {"@name path /admin\ntls_mount_verify @name", "/admin", "/admin/users"},
	} {
		t.Run(name, func(t *testing.T) {
			must(t, c.TryLoad(askingSite(t, test.directive+" "+cas)))
			wantAnswer(t, c, test.guarded, nil, http.StatusForbidden)
			wantAnswer(t, c, test.guarded, Root.Leaf(), http.StatusOK)
			if test.public != "" {
				wantAnswer(t, c, test.public, nil, http.StatusOK)
			}
		})
	}
}

// Either mistake would leave requests unverified that were meant to be verified.
func TestDoubtfulFirstArgumentOfVerifyFailsTheLoad(t *testing.T) {
	t.Parallel()
	const namedMatcher = "@name path"
	cas, empty, partners := published(t, trust(Root)), t.TempDir(), t.TempDir()
	trust(Root).Write(partners + "/dirs/a")
	pki.Files{"a.pem": pki.Bundle(Root)}.Write(partners + "/files")
	pki.Files{"own.pem": pki.Bundle(Root)}.Write(partners + "/named/a")
	named := published(t, pki.Files{"own.pem": pki.Bundle(Root)})

	c := Start(t, askingSite(t, block("tls_mount_verify", cas)))
	for name, test := range map[string]struct {
		first, rest string
		want        string
	}{
		"an exact request path":             {"/admin", cas, namedMatcher},
		"a request path with a star inside": {"/api/*/admin", cas, namedMatcher},
		"a directory that is absent":        {empty + "/absent", cas, namedMatcher},
		"a directory with no bundle":        {empty, cas, namedMatcher},
		"a matcher of bundle files":         {partners + "/files/*", cas, "matcher"},
		"a matcher of trust directories":    {partners + "/dirs/*", cas, "matcher"},
		"a matcher of named bundles":        {partners + "/named/*", named + " {\nbundle own.pem\n}", "matcher"},
	} {
		t.Run(name, func(t *testing.T) {
			adapted := adaptConfig(t, c, askingSite(t, "tls_mount_verify "+test.first+" "+test.rest))
			wantError(t, c.TryLoad(adapted), test.first, test.want)
			wantAnswer(t, c, "/", nil, http.StatusForbidden) // the running config stays
		})
	}
}
