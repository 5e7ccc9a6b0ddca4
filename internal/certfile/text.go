package certfile

import (
	"bytes"
	"encoding/base64"
	"errors"
	"regexp"
	"strconv"

	"golang.org/x/text/encoding/unicode"
)

var (
	byteOrderMarks = [][]byte{[]byte("\ufeff"), {0xff, 0xfe}, {0xfe, 0xff}}

	// escape matches what JSON, YAML and shells make of white space and of
	// base64's punctuation, however many times over. PEM has no backslash.
	escape = regexp.MustCompile(`\\+(u00[0-7][0-9a-fA-F]|[nrt/\s])`)
)

// plainText undoes what editors, templates and secret stores do to text.
func (d *document) plainText(data []byte) ([]byte, error) {
	if bytes.IndexByte(data, 0) >= 0 {
		var err error
		if data, err = narrow(data); err != nil {
			return nil, err
		}
		d.repaired("converted from UTF-16")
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

// narrow converts UTF-16 to UTF-8.
func narrow(data []byte) ([]byte, error) {
	// A crash leaves holes of zeros, which may stand where a block was.
	if bytes.Contains(data, make([]byte, 4)) {
		return nil, errors.New("holds a run of zero bytes, as an unfinished write leaves")
	}
	// PEM is ASCII, so dropping the zeros reads any byte order, and files
	// that were appended to in another encoding. A real decoder is kinder to
	// comments, and is believed when it finds as many markers.
	stripped := bytes.ReplaceAll(data, []byte{0}, nil)
	order := unicode.LittleEndian
	if data[0] == 0 {
		order = unicode.BigEndian
	}
	decoded, err := unicode.UTF16(order, unicode.UseBOM).NewDecoder().Bytes(data)
	markers := bytes.Count(stripped, []byte(dashes))
	if err != nil || markers == 0 || bytes.Count(decoded, []byte(dashes)) != markers {
		return stripped, nil //nolint:nilerr // the stripped reading stands in
	}
	if last := data[len(data)-1]; len(data)%2 != 0 && last != '\n' {
		return nil, errors.New("is UTF-16 that is cut in the middle of a character")
	}
	return decoded, nil
}

func isBlankUTF16(data []byte) bool {
	if !bytes.HasPrefix(data, byteOrderMarks[1]) && !bytes.HasPrefix(data, byteOrderMarks[2]) {
		return false
	}
	return len(bytes.Trim(data[2:], "\x00 \t\r\n")) == 0
}

// unwrapBase64 decodes text that is base64 from end to end, perhaps in
// quotes, perhaps several encoded files one after another.
func unwrapBase64(text []byte) ([]byte, bool) {
	text = bytes.Trim(withoutSpace(text), `"'`)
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
