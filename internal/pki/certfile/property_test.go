package certfile

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"flag"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// The seed is fixed; -rapid.seed=0 draws a new one.
func init() { pki.Check(flag.Set("rapid.seed", "1")) }

func replace(old, with string) func(string) string {
	return func(s string) string { return strings.ReplaceAll(s, old, with) }
}

func utf16(order unicode.Endianness, mark unicode.BOMPolicy) func(string) string {
	return func(s string) string { return pki.Must(unicode.UTF16(order, mark).NewEncoder().String(s)) }
}

func toBase64(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }

// manglings lists stages in the order that they can happen to a file.
var manglings = [][]func(string) string{
	{replace("-----BEGIN", "subject=CN = café\nBag Attributes\n    localKeyID: 01 00\n-----BEGIN"), replace("-----BEGIN", "\n# next\n\n-----BEGIN")},
	{replace("\n", "\n    "), replace("\n", "\n\t"), replace("\n", " \n"), replace("\n", "\n\u00a0")},
	{func(s string) string { return strings.TrimRight(s, " \t\n\u00a0") }},
	{replace("\n", "\r\n"), replace("\n", "\r"), replace("\n", "\r\r\n"), replace("\n", " "), replace("\n", ""), replace("\n", "\n\n")},
	{replace("\n", `\n`), replace("\n", `\\n`), func(s string) string { return string(pki.Must(json.Marshal(s))) }, func(s string) string { return "'" + s + "'" }},
	{func(s string) string { return "\ufeff" + s }, utf16(unicode.LittleEndian, unicode.UseBOM), utf16(unicode.BigEndian, unicode.UseBOM)},
	{toBase64, func(s string) string { return regexp.MustCompile(".{1,76}").ReplaceAllString(toBase64(s), "$0\n") }},
}

func mangle(t *rapid.T, text []byte) []byte {
	s := string(text)
	for _, stage := range manglings {
		if i := rapid.IntRange(-1, len(stage)-1).Draw(t, "mangling"); i >= 0 && rapid.Bool().Draw(t, "apply") {
			s = stage[i](s)
		}
	}
	return []byte(s)
}

func TestAnyMixOfManglingsGivesTheSameChain(t *testing.T) {
	for range 20 {
		rapid.Check(t, func(t *rapid.T) {
			blocks := [][]byte{pki.Bundle(leaf), pki.Bundle(issuer), pki.Bundle(upper)}
			if rapid.Bool().Draw(t, "repeat") {
				blocks = append(blocks, pki.Bundle(issuer))
			}
			var p Parsed
			if rapid.Bool().Draw(t, "one file") {
				blocks = rapid.Permutation(append(blocks, leaf.KeyPEM())).Draw(t, "order")
				p = parseOne(mangle(t, pki.Join(blocks...)), "")
			} else {
				p = parse(mangle(t, pki.Join(rapid.Permutation(blocks).Draw(t, "order")...)), mangle(t, leaf.KeyPEM()))
			}
			if !hasChain(p, leaf.Chain()) {
				t.Fatalf("got %+v", p.Fault)
			}
		})
	}
}

func TestCutAtEveryByte(t *testing.T) {
	text, key := leaf.ChainPEM(), leaf.KeyPEM()
	for cut := range len(text) {
		kept := text[:cut]
		whole := bytes.Count(kept, []byte("-----END CERTIFICATE-----"))
		betweenBlocks := whole > 0 && bytes.HasSuffix(bytes.TrimSpace(kept), []byte("-----END CERTIFICATE-----"))
		p := parse(kept, key)
		if betweenBlocks && !hasChain(p, leaf.Chain()[:whole]) || !betweenBlocks && p.Pair != nil {
			t.Fatalf("cut at %d of %d gave a pair: %t, and %+v", cut, len(text), p.Pair != nil, p.Fault)
		}
		if bundle, _ := ParseBundle(File{Data: kept}); betweenBlocks != (bundle != nil) {
			t.Fatalf("cut at %d of %d gave a bundle: %t", cut, len(text), bundle != nil)
		}
	}
}

// The cut comes before the mangling or after it. A cut after it can be placed
// only roughly, so the middle of each block is where it must be refused.
func TestCutOfAMangledFile(t *testing.T) {
	text, key := leaf.ChainPEM(), leaf.KeyPEM()
	for range 20 {
		rapid.Check(t, func(t *rapid.T) {
			kept := text[:rapid.IntRange(1, len(text)-2).Draw(t, "cut")]
			if !bytes.HasSuffix(bytes.TrimSpace(kept), []byte("END CERTIFICATE-----")) {
				if p := parse(mangle(t, kept), key); p.Pair != nil {
					t.Fatalf("took a file that ends in %q", kept[max(0, len(kept)-30):])
				}
			}

			mangled := mangle(t, text)
			cut := rapid.IntRange(0, len(mangled)-1).Draw(t, "later cut")
			p := parse(mangled[:cut], key)
			if p.Pair == nil {
				return
			}
			n, thirds := len(p.Pair.TLS.Certificate), 3*float64(cut)/float64(len(mangled))
			if !slices.EqualFunc(p.Pair.TLS.Certificate, leaf.Chain()[:n], bytes.Equal) || thirds < float64(n)-0.3 || thirds > float64(n)+0.3 {
				t.Fatalf("a cut at %d of %d gave %d certificates", cut, len(mangled), n)
			}
		})
	}
}
