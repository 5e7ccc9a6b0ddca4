package caddytest

import (
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// starPaths has ways to name the two files, with DIR for Caddy's working directory.
var starPaths = map[string]string{
	"relative": "*.example.test.crt *.example.test.key",
	"absolute": "DIR/*.example.test.crt DIR/*.example.test.key",
}

// deliverStarFiles writes a pair into files that are named after its wildcard.
// Beside them it puts a pair that those names would match as a glob.
func deliverStarFiles(dir string) *pki.Cert {
	cert := leafOf("*.example.test")
	flatPair(leafOf("www.example.test")).Write(dir)
	flatPair(cert).Write(dir)
	return cert
}

func TestServedFilesWithAStarInTheirNames(t *testing.T) {
	t.Parallel()
	for name, paths := range starPaths {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			first := deliverStarFiles(c.Dir)
			c.Start(site("*.example.test", "tls_mount "+strings.ReplaceAll(paths, "DIR", c.Dir)))
			wantChosen(t, c, "www.example.test", first)
			awaitAccepted(t, c, "www.example.test", deliverStarFiles(c.Dir))
			wantAllCurrent(t, c, 1)
		})
	}
}

func TestIdentityFilesWithAStarInTheirNames(t *testing.T) {
	t.Parallel()
	for _, option := range []string{"identity", "tls_client_auth"} {
		for name, paths := range starPaths {
			t.Run(option+" "+name, func(t *testing.T) {
				c, b := New(t), newBackend(t).serve(backendCert(Root), Root)
				first := deliverStarFiles(c.Dir)
				client := front(t, c, proxy(b.URL, option+" "+strings.ReplaceAll(paths, "DIR", c.Dir), block("trust", published(t, trust(Root)))))
				wantIdentity(t, client, first)

				next := deliverStarFiles(c.Dir)
				Eventually(t, "the backend sees the next certificate", func() bool {
					serial, err := client.Fetch("/")
					must(t, err)
					return serial == next.SerialNumber.String()
				})
			})
		}
	}
}
