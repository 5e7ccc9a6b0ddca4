package caddytest

import (
	"bytes"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"software.sslmate.com/src/go-pkcs12"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// flatPair returns a pair in two files that are named after its host.
func flatPair(cert *pki.Cert) pki.Files {
	return pki.Files{cert.DNSNames[0] + ".crt": cert.ChainPEM(), cert.DNSNames[0] + ".key": cert.KeyPEM()}
}

func leafOf(host string) *pki.Cert { return Issuer.Leaf(pki.Names(host)) }

func wantAllCurrent(t *testing.T, c *Caddy, n int) {
	t.Helper()
	statuses := c.Recheck()
	if len(statuses) != n {
		t.Errorf("status has %d rows, want %d: %+v", len(statuses), n, statuses)
	}
	for _, s := range statuses {
		if s.State != "current" {
			t.Errorf("%s is %s: %s", s.Path, s.State, s.Error)
		}
	}
}

func TestMountOfFiles(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		args  string
		files func(*pki.Cert) pki.Files
	}{
		"certificate and key": {"DIR/certs/site.crt DIR/private/secret", func(c *pki.Cert) pki.Files {
			return pki.Files{"certs/site.crt": c.ChainPEM(), "private/secret": c.KeyPEM()}
		}},
		"relative paths": {"REL/site.crt REL/secret", func(c *pki.Cert) pki.Files { return pki.Files{"site.crt": c.ChainPEM(), "secret": c.KeyPEM()} }},
		"one file twice": {"DIR/site.pem DIR/site.pem", func(c *pki.Cert) pki.Files { return pki.Files{"site.pem": pki.Join(c.ChainPEM(), c.KeyPEM())} }},
		"one file":       {"DIR/site", func(c *pki.Cert) pki.Files { return pki.Files{"site": pki.Join(c.KeyPEM(), c.ChainPEM())} }},
		"a keystore":     {"DIR/site.pfx", func(c *pki.Cert) pki.Files { return pki.Files{"site.pfx": keystore(c, "")} }},
		"a key beside":   {"DIR/app.test.crt", flatPair},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, cert, next := t.TempDir(), Issuer.Leaf(), Issuer.Leaf()
			Issuer.Leaf().Secret().Write(dir) // what a mount of the directory would take
			c.files(cert).Write(dir)
			caddy := New(t)
			args := strings.NewReplacer("DIR", dir, "REL", pki.Must(filepath.Rel(caddy.Dir, dir))).Replace(c.args)
			caddy.Start(site(pki.Name, "tls_mount "+args+" {\n"+eventsOnly+"\n}"))
			caddy.WantServed(cert)
			Hammer(t, caddy.Handshakes(pki.Name))
			c.files(next).Write(dir)
			caddy.AwaitServed(next)
			wantAllCurrent(t, caddy, 1)
		})
	}
}

func TestTwoFileMountsOfOneDirectory(t *testing.T) {
	t.Parallel()
	dir, a, b := t.TempDir(), leafOf("a.test"), leafOf("b.test")
	flatPair(a).Write(dir)
	flatPair(b).Write(dir)
	c := Start(t, site("a.test", mount(dir+"/a.test.crt"))+site("b.test", mount(dir+"/b.test.crt")))
	c.WantServed(a, b)
	must(t, os.Remove(dir+"/a.test.crt"))
	c.AwaitState(dir+"/a.test.crt", "stale", "missing")
	c.Load(site("a.test", mount(dir+"/a.test.crt")) + site("b.test", mount(dir+"/b.test.crt")))
	c.WantServed(a, b)
}

func TestGlobOfFiles(t *testing.T) {
	t.Parallel()
	for name, deliver := range map[string]func(t *testing.T, dir string) func(pki.Files){
		"in place": func(t *testing.T, dir string) func(pki.Files) {
			return func(files pki.Files) {
				files.Write(dir)
				for _, entry := range pki.Must(os.ReadDir(dir)) {
					if files[entry.Name()] == nil {
						must(t, os.Remove(filepath.Join(dir, entry.Name())))
					}
				}
			}
		},
		"one Secret": func(_ *testing.T, dir string) func(pki.Files) { return volumeAt(dir, pki.Files{"README": nil}).put },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, a, b := t.TempDir(), leafOf("a.test"), leafOf("b.test")
			put, files := deliver(t, dir), pki.Files{
				"a.pem": pki.Join(a.ChainPEM(), a.KeyPEM()), "b.pem": b.ChainPEM(), "b-key.pem": b.KeyPEM(),
				"ca.pem": pki.Bundle(Root, Issuer), "README": []byte("no certificate"),
			}
			put(files)
			c := Start(t, site("", mount(dir+"/*.pem", eventsOnly, "remove_after 100ms", "exclusive_names")))
			c.WantServed(a, b)
			wantAllCurrent(t, c, 2)
			Hammer(t, c.Handshakes("a.test"))

			a, added := leafOf("a.test"), leafOf("c.test")
			files["a.pem"], files["c.pem"], files["c.key"] = pki.Join(a.ChainPEM(), a.KeyPEM()), added.ChainPEM(), added.KeyPEM()
			put(files)
			c.AwaitServed(a, added)

			thief := leafOf("a.test")
			files["thief.pem"], files["c.pem"] = pki.Join(thief.ChainPEM(), thief.KeyPEM()), pki.Bundle(Issuer)
			delete(files, "b.pem")
			put(files)
			c.AwaitState(dir+"/thief.pem", "failed", "name_conflict")
			c.Await(dir+"/c.pem", "is stale, having lost its leaf", func(s Status) bool { return s.State == "stale" })
			Eventually(t, "b.test is removed", func() bool { return !c.Serves(b) })
			c.WantServed(a, added)
			for series := range c.Metrics() {
				if strings.Contains(series, "ca.pem") || strings.Contains(series, "b-key.pem") {
					t.Errorf("a file with no leaf has the series %s", series)
				}
			}
		})
	}
}

func TestDirectoryOfSeveralPairs(t *testing.T) {
	t.Parallel()
	dir, a, b := t.TempDir(), leafOf("a.test"), leafOf("old-shop.test")
	flatPair(a).Write(dir)
	c := Start(t, site("", mount(dir)))
	flatPair(leafOf("c.test")).Write(dir)
	c.Await(dir, "warns", func(s Status) bool { return strings.Contains(fmt.Sprint(s.Warnings), "a restart would find") })
	c.WantServed(a)

	flatPair(b).Write(dir)
	sites := site("a.test", mount(dir)) + site("old-shop.test", mount(dir))
	c.Load(sites)
	c.WantServed(a, b)
	wantAllCurrent(t, c, 2)
	c.Stop()
	c.Start(sites).WantServed(a, b)
	a, b = leafOf("a.test"), leafOf("old-shop.test")
	flatPair(a).Write(dir)
	flatPair(b).Write(dir)
	c.AwaitServed(a, b)

	// Each site's last good pair outlives a change of options.
	pki.Files{"a.test.key": nil, "old-shop.test.key": nil}.Write(dir)
	c.Load(site("a.test", mount(dir, eventsOnly)) + site("old-shop.test", mount(dir, eventsOnly)))
	c.WantServed(a, b)
}

func TestChainFromASideFileRotatesInAnyOrder(t *testing.T) {
	t.Parallel()
	for side, directive := range map[string]func(dir string) string{
		"site.ca-bundle": func(dir string) string { return fmt.Sprintf("tls_mount %[1]s/site.crt %[1]s/site.key", dir) },
		"chain.pem":      func(dir string) string { return mount(dir + "/*.crt") },
		"ca.crt":         func(dir string) string { return mount(dir) },
		"issuers":        func(dir string) string { return mount(dir, "chain issuers") },
	} {
		t.Run(side, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			issue := func() (*pki.Cert, []file) {
				cert := Root.Intermediate("issuer").Leaf()
				return cert, []file{{"site.crt", pki.Bundle(cert)}, {"site.key", cert.KeyPEM()}, {side, pki.Bundle(cert.Parent, Root)}}
			}
			cert, files := issue()
			inPlace(dir, func() {}, files...)
			c := Start(t, site(pki.Name, directive(dir)))
			c.WantServed(cert)
			load := Hammer(t, c.Handshakes(pki.Name))
			for _, order := range [][3]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
				cert, files = issue()
				byRename(dir, func() {
					c.Recheck()
					load.Pause(2)
				}, false, files[order[0]], files[order[1]], files[order[2]])
				c.WantServed(cert)
			}
		})
	}
}

// editPBKDF2 sets the optional parameters of an encrypted PKCS#8 key.
func editPBKDF2(keyLength int, afterPRF asn1.RawValue) func([]byte) []byte {
	type kdf struct {
		ID     asn1.ObjectIdentifier
		Params struct {
			Salt       []byte
			Iterations int
			KeyLength  int `asn1:"optional"`
			PRF        pkix.AlgorithmIdentifier
		}
	}
	return func(der []byte) []byte {
		var key struct {
			Scheme struct {
				ID     asn1.ObjectIdentifier
				Params struct {
					KDF    kdf
					Cipher asn1.RawValue
				}
			}
			Encrypted []byte
		}
		pki.Must(asn1.Unmarshal(der, &key))
		params := &key.Scheme.Params.KDF.Params
		params.KeyLength, params.PRF.Parameters = keyLength, afterPRF
		return pki.Must(asn1.Marshal(key))
	}
}

// TestDeliveredFormats puts each through a running Caddy. A client then sees
// the leaf and its issuer, or else status names the cause.
func TestDeliveredFormats(t *testing.T) {
	t.Parallel()
	const (
		export  = "pkcs12 -export -inkey site.key -in chain -passout pass:secret -out site.p12 "
		encrypt = "pkcs8 -topk8 -in site.key -passout pass:secret -outform DER -out p8.key"
	)
	v := newVolume(t, Issuer.Leaf().Secret().With("password", nil))
	c := Start(t, app(v.dir, "password_file password"))
	for name, row := range map[string]struct {
		openssl, password, cause string
		deliver                  []string
		edit                     func([]byte) []byte // of the first file
	}{
		"PKCS#7":        {openssl: "crl2pkcs7 -nocrl -certfile chain -out site.p7b", deliver: []string{"site.p7b", "site.key"}},
		"PKCS#7 beside": {openssl: "crl2pkcs7 -nocrl -certfile ca.crt -outform DER -out site.p7b", deliver: []string{"site.crt", "site.p7b", "site.key"}},
		"PKCS#7 as CERTIFICATE": {openssl: "crl2pkcs7 -nocrl -certfile chain -out site.cer", deliver: []string{"site.cer", "site.key"}, edit: func(text []byte) []byte {
			return bytes.ReplaceAll(text, []byte(" PKCS7-"), []byte(" CERTIFICATE-"))
		}},
		"PBKDF2 with a key length": {openssl: encrypt, password: "secret", deliver: []string{"p8.key", "chain"}, edit: editPBKDF2(32, asn1.NullRawValue)},
		"PBKDF2 with no NULL":      {openssl: encrypt, password: "secret", deliver: []string{"p8.key", "chain"}, edit: editPBKDF2(0, asn1.RawValue{})},
		"trusted":                  {openssl: "x509 -in ca.crt -trustout -addtrust serverAuth -out chain.pem", deliver: []string{"site.crt", "chain.pem", "site.key"}},
		"blank line":               {openssl: export, password: "secret\n\n", deliver: []string{"site.p12"}},
		"UTF-16 password":          {openssl: export, password: "\xff\xfes\x00e\x00c\x00r\x00e\x00t\x00\r\x00\n\x00", deliver: []string{"site.p12"}},
		"an unrelated CA":          {openssl: "version", password: "secret", deliver: []string{"java.p12"}},
		"no MAC":                   {openssl: export + "-nomac", password: "secret", deliver: []string{"site.p12"}, cause: "no MAC"},
		"RSA-PSS":                  {openssl: "genpkey -algorithm RSA-PSS -out site.key", deliver: []string{"site.crt", "site.key"}, cause: "an RSA-PSS key"},
		"explicit parameters":      {openssl: "ec -in site.key -param_enc explicit -out ec.key", deliver: []string{"site.crt", "ec.key"}, cause: "explicit curve"},
	} {
		t.Run(name, func(t *testing.T) {
			work, cert := t.TempDir(), Issuer.Leaf()
			cas := []*x509.Certificate{pki.NewCA("unrelated").Certificate, Issuer.Certificate}
			pki.Files{
				"site.crt": pki.Bundle(cert), "site.key": cert.KeyPEM(), "chain": cert.ChainPEM(), "ca.crt": pki.Bundle(Issuer),
				"java.p12": pki.Must(pkcs12.Modern.Encode(cert.Key, cert.Certificate, cas, "secret")),
			}.Write(work)
			openssl(t, work, row.openssl)
			files := pki.Files{"password": []byte(row.password)}
			for _, name := range row.deliver {
				files[name] = pki.Must(os.ReadFile(filepath.Join(work, name)))
			}
			if row.edit != nil {
				files[row.deliver[0]] = row.edit(files[row.deliver[0]])
			}
			v.put(pki.Files{"password": nil}) // so that no file stays chosen
			c.Recheck()
			v.put(files)
			status := c.Recheck()[0]
			if row.cause != "" {
				wantText(t, status.Error, row.cause)
				return
			}
			state, err := Handshake(c.Addr, TLS(pki.Name, nil))
			must(t, err)
			if !slices.EqualFunc(state.PeerCertificates, []*x509.Certificate{cert.Certificate, Issuer.Certificate}, (*x509.Certificate).Equal) {
				t.Errorf("another chain is served, of %d: %s", len(state.PeerCertificates), status.Error)
			}
		})
	}
}

func TestDirectoryNamedWithAWildcard(t *testing.T) {
	t.Parallel()
	dir, cert, other := t.TempDir(), Issuer.Leaf(pki.Names("www.example.test", "*.example.test")), leafOf("shop.other.test")
	pki.Files{
		"*.example.test_ecc/fullchain.cer": cert.ChainPEM(), "*.example.test_ecc/*.example.test.key": cert.KeyPEM(),
		"shop.example.test_ecc/tls.crt": other.ChainPEM(), "shop.example.test_ecc/tls.key": other.KeyPEM(),
	}.Write(dir)
	c := Start(t, site("", mount(dir+"/*.example.test_ecc")))
	c.WantServed(cert)
	wantAllCurrent(t, c, 1)
}

func TestCheckOfFiles(t *testing.T) {
	t.Parallel()
	dir, cert, c := t.TempDir(), Issuer.Leaf(), New(t)
	pki.Files{
		"live/README": []byte("This directory contains your keys."), "live/a/tls.crt": cert.ChainPEM(), "live/a/tls.key": cert.KeyPEM(),
		"flat/a.crt": pki.Bundle(cert), "flat/a.key": cert.KeyPEM(), "flat/issuers": pki.Bundle(Issuer), "flat/ca.crt": pki.Bundle(Root),
		"flat/cut.pem": cert.ChainPEM()[:99],
	}.Write(dir)
	for args, want := range map[string]struct {
		ok   bool
		text string
	}{
		"DIR/live/README DIR/live/a":              {true, "tls.crt"},
		"DIR/live/README":                         {false, "holds no PEM"},
		"DIR/flat/*.crt":                          {true, "a.key"},
		"DIR/flat/a.crt DIR/flat/ca.crt":          {true, "a.key"},
		"DIR/flat/a.crt DIR/flat/cut.pem":         {false, "cut short"},
		"DIR/flat/a.crt --chain issuers":          {true, "issuers"},
		"DIR/flat/a.crt --chain nowhere":          {false, "nowhere"},
		"DIR/flat/a.crt --key DIR/live/a/tls.key": {true, "tls.key"},
	} {
		t.Run(args, func(t *testing.T) {
			out, ok := c.Run(strings.Fields("certmount check " + strings.ReplaceAll(args, "DIR", dir))...)
			if ok != want.ok {
				t.Errorf("passed: %t, want %t:\n%s", ok, want.ok, out)
			}
			wantText(t, strings.Join(strings.Fields(out), " "), want.text)
		})
	}
}

func TestKeystoreThatHidesItsIterationCount(t *testing.T) {
	t.Parallel()
	dir, a, b := t.TempDir(), leafOf("a.test"), leafOf("b.test")
	pki.Files{"a.p12": keystore(a, ""), "b.p12": keystore(b, "")}.Write(dir)
	c := Start(t, site("", mount(dir+"/*.p12", eventsOnly)))
	pki.Files{"a.p12": leafOf("a.test").HidingKeystore(1_000_000)}.Write(dir)
	wantText(t, c.AwaitState(dir+"/a.p12", "stale", "too_large").Error, "hides the iteration count", "openssl pkcs12")
	if stacks := c.get("/debug/pprof/goroutine?debug=1"); strings.Contains(stacks, "pbkdf2") || strings.Contains(stacks, "go-pkcs12") {
		t.Errorf("a key is being derived:\n%s", stacks)
	}
	c.WantServed(a, b)

	a, b = leafOf("a.test"), leafOf("b.test")
	pki.Files{"a.p12": keystore(a, ""), "b.p12": keystore(b, "")}.Write(dir)
	c.AwaitServed(a, b)
}

func TestTrustSettingsOfABundle(t *testing.T) {
	t.Parallel()
	work, v, first := t.TempDir(), newVolume(t, Issuer.Leaf().Secret()), pki.NewCA("first")
	trusted := func(ca *pki.Cert, settings string) []byte {
		pki.Files{"in": pki.Bundle(ca)}.Write(work)
		openssl(t, work, "x509 -in in -trustout -out out "+settings)
		return pki.Must(os.ReadFile(work + "/out"))
	}
	cas := newVolume(t, pki.Files{"ca.crt": pki.Join(trusted(first, ""), trusted(Root, "-addtrust clientAuth"))})
	c := Start(t, site(pki.Name, mount(v.dir), clientAuth(block("verifier mount", cas.dir))))
	client := first.Leaf()
	must(t, Request(c.Addr, TLS(pki.Name, client)))
	must(t, Request(c.Addr, TLS(pki.Name, Root.Leaf())))

	cas.put(pki.Files{"ca.crt": pki.Join(trusted(first, "-addreject clientAuth"), trusted(Root, "-addtrust clientAuth"))})
	c.Recheck()
	wantError(t, Request(c.Addr, TLS(pki.Name, client)))
	must(t, Request(c.Addr, TLS(pki.Name, Root.Leaf())))
}

// TestRecipes covers those with global options, which the harness cannot start.
func TestRecipes(t *testing.T) {
	t.Parallel()
	recipes := regexp.MustCompile("(?sm)^## ([^\n]*)\n(?:[^#]|[^\n]#)*?```text\n(.*?)```").FindAllStringSubmatch(read("../docs/recipes.md"), -1)
	recipes = slices.DeleteFunc(recipes, func(recipe []string) bool { return recipe[1] == "caddy-l4" }) // it needs that plugin
	if len(recipes) != 2 {
		t.Fatalf("found %d recipes, want 2", len(recipes))
	}
	for _, recipe := range recipes {
		t.Run(recipe[1], func(t *testing.T) {
			c := New(t)
			_, _, localize := etc(t, c)
			pki.Files{"Caddyfile": []byte(c.complete(localize(recipe[2])))}.Write(c.Dir)
			if out, ok := c.Run("validate"); !ok {
				t.Error(out)
			}
		})
	}
}
