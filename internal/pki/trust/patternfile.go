package trust

import (
	"crypto/sha256"
	"maps"
	"strings"
	"unicode"

	encoding "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A PatternFile is the state of a peers_file or a deny_file. The zero value is a file that has
// never been read.
type PatternFile struct {
	// InForce is nil until the file has been read without a fault.
	InForce *Patterns
	// Fault is what was wrong at the last read.
	Fault *fault.Fault

	digest [sha256.Size]byte
}

// PatternFiles are a mount's peers_file and deny_file. A file that is not configured stays the zero
// value.
type PatternFiles struct{ Peers, Deny PatternFile }

// Fatal returns the fault of a file that has never been usable, or nil.
func (p PatternFiles) Fatal() *fault.Fault {
	for _, file := range []PatternFile{p.Deny, p.Peers} {
		if file.InForce == nil && file.Fault != nil {
			return file.Fault
		}
	}
	return nil
}

// Update returns the state after a read. A file that is missing, blank or unreadable keeps its last
// patterns. If a line is bad, the other lines take effect, but no denial is lifted.
func (last PatternFile) Update(file certfile.File, isDeny bool) PatternFile {
	if file.Fault != nil {
		return PatternFile{InForce: last.InForce, Fault: file.Fault}
	}
	next := PatternFile{digest: sha256.Sum256(file.Data)}
	if next.digest == last.digest {
		return last
	}
	parse := parsePattern
	if isDeny {
		parse = parseDenial
	}
	next.InForce, next.Fault = parsePatternFile(file, parse)
	switch {
	case next.Fault == nil:
	case next.InForce == nil, last.InForce == nil:
		next.InForce = last.InForce
	case isDeny:
		maps.Copy(next.InForce.set, last.InForce.set)
	}
	return next
}

// parsePatternFile returns the patterns of the good lines, and the fault of the first bad one.
func parsePatternFile(file certfile.File, parse func(string) (pattern, error)) (list *Patterns, f *fault.Fault) {
	data, _, _ := transform.Bytes(encoding.BOMOverride(transform.Nop), file.Data) // what does not decode makes a bad line
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(string(data))
	if strings.TrimSpace(text) == "" {
		return nil, fault.New(fault.Empty, file.Name, "is blank").Fix("wait for its generator; to have no patterns, leave a comment in the file")
	}
	list = &Patterns{make(map[pattern]struct{})}
	number := 0
	for line := range strings.Lines(text) {
		number++
		line = strings.TrimSpace(withoutComment(line))
		if line == "" {
			continue
		}
		// The copy keeps the pattern from holding on to the whole file.
		if p, err := parse(strings.Clone(line)); err == nil {
			list.set[p] = struct{}{}
		} else if f == nil {
			f = fault.New(fault.Malformed, file.Name, "line %d can match no certificate: %v", number, err).Fix("correct that line")
		}
	}
	return list, f
}

// withoutComment cuts at a # that starts the line or follows white space.
func withoutComment(line string) string {
	afterSpace := true
	for i, r := range line {
		if r == '#' && afterSpace {
			return line[:i]
		}
		afterSpace = unicode.IsSpace(r)
	}
	return line
}
