package caddytest

import (
	"bytes"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// adaptConfig returns the JSON that `caddy adapt` prints for a config.
func adaptConfig(t *testing.T, c *Caddy, config string) string {
	t.Helper()
	var messages bytes.Buffer
	cmd := c.Command(t.Context(), "adapt", "--config", c.ConfigFile(config))
	cmd.Stderr = &messages
	adapted, err := cmd.Output()
	if err != nil {
		t.Fatalf("the config cannot be adapted: %v\n%s", err, &messages)
	}
	return string(adapted)
}

func TestAdaptedConfigDoesNotDependOnTheDisk(t *testing.T) {
	t.Parallel()
	a, b := leafOf("a.example.test"), leafOf("b.example.test")
	both := Issuer.Leaf(pki.Names("a.example.test", "b.example.test"))
	wildcard := leafOf("*.example.test")
	acmeSh := func(dir string) pki.Files {
		return pki.Files{
			dir + "/fullchain.cer": wildcard.ChainPEM(), dir + "/*.example.test.key": wildcard.KeyPEM(),
			dir + "/*.example.test.conf": []byte("Le_Domain='*.example.test'\n"),
		}
	}
	for name, test := range map[string]struct {
		// directive stands in both sites, with DIR for the directory of the files.
		directive    string
		files        pki.Files
		wantA, wantB *pki.Cert
	}{
		"a lego folder": {
			"tls_mount DIR", flatPair(a).With("b.example.test.crt", b.ChainPEM()).With("b.example.test.key", b.KeyPEM()), a, b,
		},
		"a single pair":                   {"tls_mount DIR", both.Secret(), both, both},
		"a single pair of no known names": {"tls_mount DIR", flatPair(both), both, both},
		"acme.sh":                         {"tls_mount DIR/*.example.test_ecc", acmeSh("*.example.test_ecc"), wildcard, wildcard},
		"acme.sh with persist":            {mount("DIR/*.example.test_ecc", "persist"), acmeSh("*.example.test_ecc"), wildcard, wildcard},
		"acme.sh for RSA with persist":    {mount("DIR/*.example.test", "persist"), acmeSh("*.example.test"), wildcard, wildcard},
		"acme.sh with a key file": {
			"tls_mount DIR/*.example.test_ecc/fullchain.cer DIR/*.example.test_ecc/*.example.test.key", acmeSh("*.example.test_ecc"), wildcard, wildcard,
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, dir := New(t), t.TempDir()+"/certs"
			directive := strings.ReplaceAll(test.directive, "DIR", dir)
			config := site("a.example.test", directive) + site("b.example.test", directive)
			without := adaptConfig(t, c, config)
			test.files.Write(dir)
			if with := adaptConfig(t, c, config); with != without {
				t.Errorf("the JSON differs.\nWithout the files: %s\nWith them: %s", without, with)
			}

			c.Start(without)
			wantChosen(t, c, "a.example.test", test.wantA)
			wantChosen(t, c, "b.example.test", test.wantB)
		})
	}
}

// The keys are those of earlier releases, so that an upgrade finds its stored values.
func TestKeysOfSitesThatShareADirectory(t *testing.T) {
	t.Parallel()
	start := func(t *testing.T, files pki.Files) (c *Caddy, dir string) {
		c, dir = New(t), t.TempDir()+"/certs"
		adapted := adaptConfig(t, c, site("b.test", mount(dir, "persist"))+site("a.test", mount(dir, "persist")))
		files.Write(dir)
		return c.Start(adapted), dir
	}
	wantValues := func(t *testing.T, c *Caddy, want int) {
		c.Stop()
		for _, purpose := range []string{"chain", "persist"} {
			if files := stored(c, purpose); len(files) != want {
				t.Errorf("%d values are stored under %s, want %d", len(files), purpose, want)
			}
		}
	}

	t.Run("a single pair has one key with all hosts", func(t *testing.T) {
		cert := Issuer.Leaf(pki.Names("a.test", "b.test"))
		c, dir := start(t, cert.Secret())
		awaitUnderKey(c, chainKey(dir, "a.test", "b.test"), cert)
		awaitUnderKey(c, persistKey(dir, "a.test", "b.test"), cert)
		wantValues(t, c, 1)
	})
	t.Run("a lego folder has a key for each site", func(t *testing.T) {
		a, b := leafOf("a.test"), leafOf("b.test")
		c, dir := start(t, flatPair(a).With("b.test.crt", b.ChainPEM()).With("b.test.key", b.KeyPEM()))
		for host, cert := range map[string]*pki.Cert{"a.test": a, "b.test": b} {
			awaitUnderKey(c, chainKey(dir, host), cert)
			awaitUnderKey(c, persistKey(dir, host), cert)
		}
		wantValues(t, c, 2)
	})
}
