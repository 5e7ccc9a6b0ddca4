package certfile

import (
	"bytes"
	"encoding/base64"
	"errors"
	"regexp"
	"strconv"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var (
	byteOrderMark = []byte("\ufeff")

	// unmarkedUTF16 matches ASCII in UTF-16, of either byte order, that was not decoded.
	unmarkedUTF16 = regexp.MustCompile(`([ -~]\x00){16}`)
	// misreadUTF16 matches what other text becomes when it is decoded as UTF-16:
	// the dashes of PEM, and "LS0tLS", which is how they begin in base64.
	misreadUTF16 = regexp.MustCompile(`[\x{2d00}\x{2d2d}]{2}|\x{534c}\x{7430}\x{534c}|\x{4c53}\x{3074}\x{4c53}|\x{3053}\x{4c74}|\x{5330}\x{744c}`)

	// escape matches the escapes that JSON, YAML and shells write for white space and for base64's
	// punctuation, even if they were escaped several times. Real PEM has no backslash.
	escape = regexp.MustCompile(`\\+(u00[0-7][0-9a-fA-F]|[nrt/\s])`)
)

// plainText undoes what editors, templates and secret stores do to text.
func (d *document) plainText(data []byte) ([]byte, error) {
	// A crash leaves holes of zeros, which may stand where a block was.
	if bytes.Contains(data, []byte{0, 0, 0, 0}) {
		return nil, errors.New("holds a run of zero bytes, as an unfinished write leaves")
	}
	text := toText(data)
	if len(bytes.Trim(text, " \t\r\n\ufeff")) == 0 {
		return nil, errBlank
	}
	if bytes.IndexByte(text, 0) >= 0 && unmarkedUTF16.Match(text) {
		return nil, errUnmarkedUTF16
	}
	// Joining files with cat leaves byte-order marks in the middle too.
	if !bytes.Equal(text, data) || bytes.Contains(text, byteOrderMark) {
		text = bytes.ReplaceAll(text, byteOrderMark, nil)
		d.repaired("dropped a byte-order mark")
		if misreadUTF16.Match(text) {
			return nil, errMixedEncodings
		}
	}
	if nbsp := []byte("\u00a0"); bytes.Contains(text, nbsp) {
		text = bytes.ReplaceAll(text, nbsp, []byte(" "))
		d.repaired("replaced no-break spaces")
	}
	if bytes.IndexByte(text, '\\') >= 0 {
		plain := escape.ReplaceAllFunc(text, unescape)
		if len(plain) != len(text) {
			d.repaired(`expanded escapes such as \n`)
		}
		text = plain
	}
	return text, nil
}

func unescape(match []byte) []byte {
	switch code := bytes.TrimLeft(match, `\`); code[0] {
	case 'u':
		char, _ := strconv.ParseUint(string(code[1:]), 16, 8) // the pattern admits only hex
		return []byte{byte(char)}
	case 'n', 'r', 't':
		return []byte("\n")
	default:
		return code
	}
}

// toText decodes as a byte-order mark says, and leaves other bytes as they are.
func toText(data []byte) []byte {
	if len(data) == 0 || data[0] < utf8.RuneSelf { // there is no mark, so a large file needs no copy
		return data
	}
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // what is invalid becomes U+FFFD
	return text
}

// unwrapBase64 decodes text that is base64 from end to end, perhaps in
// quotes, perhaps several encoded files one after another.
func unwrapBase64(text []byte) ([]byte, bool) {
	text = bytes.Trim(withoutSpace(text), "\"'\ufffd") // U+FFFD is what becomes of a line end that echo added to UTF-16
	encoding := base64.RawStdEncoding
	if bytes.ContainsAny(text, "-_") {
		encoding = base64.RawURLEncoding
	}
	var out []byte
	for part := range bytes.SplitSeq(text, []byte("=")) {
		var err error
		if out, err = encoding.AppendDecode(out, part); err != nil {
			return nil, false
		}
	}
	return out, len(out) > 0
}

func withoutSpace(text []byte) []byte {
	out := make([]byte, 0, len(text))
	for _, c := range text {
		if !isSpace(c) {
			out = append(out, c)
		}
	}
	return out
}

func isSpace(c byte) bool { return c == ' ' || c >= '\t' && c <= '\r' }
