package certfile

import (
	"bytes"
	"encoding/base64"
	"errors"
	"regexp"
	"strconv"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

var (
	byteOrderMarks = [][]byte{[]byte("\ufeff"), {0xff, 0xfe}, {0xfe, 0xff}}

	// escape matches what JSON, YAML and shells make of white space and of
	// base64's punctuation, however many times over. PEM has no backslash.
	escape = regexp.MustCompile(`\\+(u00[0-7][0-9a-fA-F]|[nrt/\s])`)
)

// plainText undoes what editors, templates and secret stores do to text.
func (d *document) plainText(data []byte) ([]byte, error) {
	// A crash leaves holes of zeros, which may stand where a block was.
	if bytes.Contains(data, []byte{0, 0, 0, 0}) {
		return nil, errors.New("holds a run of zero bytes, as an unfinished write leaves")
	}
	// From a BEGIN line in single bytes on, there is nothing to decode.
	if head, _, _ := bytes.Cut(data, []byte(beginMarker)); len(head) > 0 {
		if text := toText(head); !bytes.Equal(text, head) {
			data = append(text, data[len(head):]...)
			d.repaired("dropped a byte-order mark")
		}
	}
	// This is also all that UTF-16 without a mark needs, since PEM is ASCII.
	if bytes.IndexByte(data, 0) >= 0 {
		data = bytes.ReplaceAll(data, []byte{0}, nil)
		d.repaired("dropped zero bytes")
	}
	// cat leaves marks in the middle of a file too.
	for _, mark := range byteOrderMarks {
		if bytes.Contains(data, mark) {
			data = bytes.ReplaceAll(data, mark, nil)
			d.repaired("dropped a byte-order mark")
		}
	}
	if nbsp := []byte("\u00a0"); bytes.Contains(data, nbsp) {
		data = bytes.ReplaceAll(data, nbsp, []byte(" "))
		d.repaired("replaced no-break spaces")
	}
	if bytes.IndexByte(data, '\\') >= 0 {
		plain := escape.ReplaceAllFunc(data, unescape)
		if len(plain) != len(data) {
			d.repaired(`expanded escapes such as \n`)
		}
		data = plain
	}
	return data, nil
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
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // what is invalid becomes U+FFFD
	return text
}

func isBlank(data []byte) bool {
	head, _, found := bytes.Cut(data, []byte(beginMarker))
	return !found && len(bytes.Trim(toText(head), " \t\r\n\ufeff")) == 0
}

// unwrapBase64 decodes text that is base64 from end to end, perhaps in
// quotes, perhaps several encoded files one after another.
func unwrapBase64(text []byte) ([]byte, bool) {
	text = bytes.Trim(withoutSpace(text), "\"'\ufffd") // the last is a line end that echo added to UTF-16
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
