package layout

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/smallstep/pkcs7"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	rootCA    = pki.NewCA("root")
	upperCA   = rootCA.Intermediate("upper")
	issuingCA = upperCA.Intermediate("issuer")
)

// readPair reads a path as a mount does, and moves the plan on.
func readPair(path string, plan *PairPlan) (parsed certfile.Parsed) {
	var selection PairSelection
	snap := snapshot.Take(nil, path, func(s *snapshot.Snapshot) { selection = plan.Read(s) })
	parsed, *plan = selection.Parse(snap)
	return parsed
}

func planFor(names ...string) *PairPlan { return &PairPlan{PairConfig: &PairConfig{Names: names}} }

func wantChain(t *testing.T, p certfile.Parsed, chain ...*pki.Cert) {
	t.Helper()
	if p.Pair == nil {
		t.Fatal(p.Fault.Message("/m"))
	}
	if !slices.EqualFunc(p.Pair.TLS.Certificate, chain, func(der []byte, c *pki.Cert) bool { return bytes.Equal(der, c.Raw) }) {
		t.Fatalf("got %s with %q, want %d certificates for %s", p.Leaf.DNSNames, p.Pair.ExtraSubjects(), len(chain), chain[0].DNSNames)
	}
}

func TestChainCompletion(t *testing.T) {
	leaf, stranger := issuingCA.Leaf(), rootCA.Intermediate("stranger")
	namesake := upperCA.Intermediate("issuer", func(c *pki.Cert) { c.SubjectKeyId = issuingCA.SubjectKeyId })
	expired := upperCA.Intermediate("issuer", pki.Key(issuingCA.Key), pki.Expired)
	full, bare, issuers := []*pki.Cert{leaf, issuingCA, upperCA}, []*pki.Cert{leaf}, pki.Bundle(rootCA, stranger, upperCA, issuingCA)
	for name, c := range map[string]struct {
		files pki.Files
		want  []*pki.Cert
	}{
		"ca-bundle":               {pki.Files{"tls.ca-bundle": issuers}, full},
		"PKCS#7 with the leaf":    {pki.Files{"tls.p7b": pki.Must(pkcs7.DegenerateCertificate(pki.Join(append(leaf.Chain(), rootCA.Raw)...)))}, full},
		"two files":               {pki.Files{"chain.pem": pki.Bundle(issuingCA), "ca.crt": pki.Bundle(upperCA)}, full},
		"the later of two":        {pki.Files{"chain.pem": pki.Bundle(expired, issuingCA, upperCA)}, full},
		"after a wrong one":       {pki.Files{"tls.crt": pki.Bundle(leaf, stranger), "ca.crt": issuers}, append(full, stranger)},
		"the issuer is there":     {pki.Files{"tls.crt": pki.Bundle(leaf, issuingCA), "ca.crt": issuers}, full[:2]},
		"a signature that is off": {pki.Files{"ca.crt": pki.Bundle(namesake)}, bare},
		"a damaged side file":     {pki.Files{"ca.crt": append(pki.Bundle(issuingCA), "-----BEGIN"...)}, bare},
		"a backup":                {pki.Files{"ca.crt.bak": issuers}, bare},
	} {
		for kind, file := range map[string]string{"layout": "", "one file": "/tls.crt", "search": ""} {
			t.Run(name+"/"+kind, func(t *testing.T) {
				dir := t.TempDir()
				leaf.Secret().With("tls.crt", pki.Bundle(leaf)).Write(dir)
				c.files.Write(dir)
				if kind == "search" {
					pki.Check(os.Rename(dir+"/tls.crt", dir+"/a.crt"))
					pki.Check(os.Rename(dir+"/tls.key", dir+"/a.key"))
				}
				plan := planFor()
				wantChain(t, readPair(dir+file, plan), c.want...)
				wantChain(t, readPair(dir+file, plan), c.want...)
			})
		}
	}
}

func TestNamedChainFile(t *testing.T) {
	dir, leaf, plan := t.TempDir(), issuingCA.Leaf(), &PairPlan{PairConfig: &PairConfig{Chain: "more"}}
	leaf.Secret().With("tls.crt", pki.Bundle(leaf, issuingCA)).Write(dir)
	if f := readPair(dir, plan).Fault; f == nil || f.File != "more" {
		t.Errorf("without the file, the fault is %+v", f)
	}
	pki.Files{"more": pki.Bundle(upperCA)}.Write(dir)
	wantChain(t, readPair(dir, plan), leaf, issuingCA, upperCA)
}

func TestLeafAheadOfItsSideFile(t *testing.T) {
	for name, c := range map[string]struct {
		next *pki.Cert
		held bool
	}{
		"from another intermediate": {rootCA.Intermediate("next").Leaf(), true},
		"from the root":             {rootCA.Leaf(), false},
	} {
		t.Run(name, func(t *testing.T) {
			dir, old, plan := t.TempDir(), upperCA.Leaf(), planFor()
			old.Secret().With("tls.crt", pki.Bundle(old)).With("ca.crt", pki.Bundle(upperCA, rootCA)).Write(dir)
			readPair(dir, plan)
			pki.Files{"tls.crt": nil}.Write(dir)
			readPair(dir, plan)
			c.next.Secret().With("tls.crt", pki.Bundle(c.next)).Write(dir)
			if held := readPair(dir, plan).Pair.AwaitsIssuer(); held != c.held {
				t.Errorf("held back: %t, want %t", held, c.held)
			}
		})
	}
}

// addPair writes a pair as lego does.
func addPair(dir, host string) *pki.Cert {
	cert := upperCA.Leaf(pki.Names(host))
	pki.Files{host + ".crt": cert.ChainPEM(), host + ".issuer.crt": pki.Bundle(upperCA), host + ".key": cert.KeyPEM(), host + ".json": []byte("{}")}.Write(dir)
	return cert
}

func TestNamesPickAPair(t *testing.T) {
	for _, size := range []int{2, maxCandidates} {
		t.Run(fmt.Sprint("among ", size), func(t *testing.T) {
			dir := t.TempDir()
			for i := range size - 1 {
				addPair(dir, fmt.Sprint("other", i, ".test"))
			}
			cert := addPair(dir, "shop.test")
			pki.Files{"other0.test.key": []byte("-----BEGIN")}.Write(dir)
			wantChain(t, readPair(dir, planFor("shop.test")), cert, upperCA)
		})
	}
	t.Run("no other pair for a broken one", func(t *testing.T) {
		dir := t.TempDir()
		addPair(dir, "other.test")
		addPair(dir, "shop.test")
		pki.Check(os.Remove(dir + "/shop.test.key"))
		if f := readPair(dir, planFor("shop.test")).Fault; f == nil || f.File != "shop.test.crt" {
			t.Errorf("the fault is %+v", f)
		}
	})
	t.Run("it comes second", func(t *testing.T) {
		dir, plan := t.TempDir(), planFor("shop.test")
		addPair(dir, "other.test")
		readPair(dir, plan)
		cert := addPair(dir, "shop.test")
		wantChain(t, readPair(dir, plan), cert, upperCA)
	})
}

func TestWarningOfAnAmbiguousRestart(t *testing.T) {
	for name, c := range map[string]struct {
		names []string
		warns bool
	}{"no names": {nil, true}, "names": {[]string{"a.test"}, false}} {
		t.Run(name, func(t *testing.T) {
			dir, plan := t.TempDir(), planFor(c.names...)
			cert := addPair(dir, "a.test")
			readPair(dir, plan)
			addPair(dir, "b.test")
			p := readPair(dir, plan)
			wantChain(t, p, cert, upperCA)
			if warns := strings.Contains(fmt.Sprint(p.Repairs), "a restart would find the directory ambiguous"); warns != c.warns {
				t.Errorf("the warnings are %q", p.Repairs)
			}
			if f := readPair(dir, planFor(c.names...)).Fault; (f != nil && f.Reason == fault.Ambiguous) != c.warns {
				t.Errorf("a restart finds %+v", f)
			}
		})
	}
}

func TestHostsThatLookLikeBackups(t *testing.T) {
	for _, host := range []string{"backup-api.example.com", "old-shop.example.com", "shop.example.old"} {
		t.Run(host, func(t *testing.T) {
			dir := t.TempDir()
			cert := addPair(dir, host)
			wantChain(t, readPair(dir, planFor()), cert, upperCA)
			addPair(dir, "other.test")
			wantChain(t, readPair(dir, planFor(host)), cert, upperCA)
		})
	}
	t.Run("a real backup", func(t *testing.T) {
		dir, cert := t.TempDir(), upperCA.Leaf(pki.Names("shop.test"))
		pki.Files{"old-shop.test.crt": cert.ChainPEM(), "old-shop.test.key": cert.KeyPEM()}.Write(dir)
		if p := readPair(dir, planFor()); p.Pair != nil {
			t.Errorf("%s was chosen", p.Certificate)
		}
	})
}

func TestOneFileFindsItsKey(t *testing.T) {
	leaf := upperCA.Leaf()
	for _, pair := range []PairFiles{
		{"a.b.crt", "a.b.key"}, {"a.pem", "a.pem.key"}, {"a.pem", "a-key.pem"}, {"a.cert.pem", "a.key.pem"}, {"fullchain.pem", "privkey.pem"},
	} {
		t.Run(pair.Key, func(t *testing.T) {
			dir := t.TempDir()
			upperCA.Leaf().Secret().With(pair.Certificate, leaf.ChainPEM()).With(pair.Key, leaf.KeyPEM()).Write(dir)
			wantChain(t, readPair(dir+"/"+pair.Certificate, planFor()), leaf, upperCA)
		})
	}
}

func TestFilesWithNothingToServe(t *testing.T) {
	leaf, selfSigned := upperCA.Leaf(), pki.NewCA("server", pki.Names("a.test"))
	for name, c := range map[string]struct {
		content []byte
		noLeaf  bool
	}{
		"a key":                  {leaf.KeyPEM(), true},
		"CAs":                    {pki.Bundle(rootCA, upperCA), true},
		"a system's bundle":      {bytes.Repeat(pki.Bundle(rootCA), 2*certfile.MaxChain), true},
		"a revocation list":      {rootCA.CRL(1), true},
		"a leaf without its key": {leaf.ChainPEM(), false},
		"a server marked as CA":  {pki.Bundle(selfSigned), false},
		"a CA, then damage":      {append(pki.Bundle(upperCA), "-----BEGIN"...), false},
		"nothing":                {nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			pki.Files{"a.pem": c.content}.Write(dir)
			if got := readPair(dir+"/a.pem", planFor()).NoLeaf; got != c.noLeaf {
				t.Errorf("NoLeaf is %t", got)
			}
		})
	}
}

func TestOneFileWatchesOnlyItsOwn(t *testing.T) {
	dir := t.TempDir()
	addPair(dir, "a.test")
	addPair(dir, "b.test")
	snap := snapshot.Take(nil, dir+"/a.test.crt", func(s *snapshot.Snapshot) { planFor().Read(s) })
	for _, target := range snap.Targets(true) {
		if target.Name == "" || strings.HasPrefix(target.Name, "b.test") {
			t.Errorf("it watches %+v", target)
		}
	}
	if addPair(dir, "c.test"); snap.Records().Changed(nil) {
		t.Error("a poll would read it again for a change of another pair")
	}
}

func TestSiteInACrowdedFolderWatchesOnlyItsOwnFiles(t *testing.T) {
	dir := t.TempDir()
	for i := range maxCandidates {
		addPair(dir, fmt.Sprint("other", i, ".test"))
	}
	addPair(dir, "shop.test")
	snap := snapshot.Take(nil, dir, func(s *snapshot.Snapshot) { planFor("shop.test").Read(s) })
	if addPair(dir, "new.test"); snap.Records().Changed(nil) {
		t.Error("a poll would read it again for another site's files")
	}
	if slices.ContainsFunc(snap.Targets(false), func(target watch.Target) bool { return target.Name == "" }) {
		t.Error("it watches the whole folder")
	}
}
