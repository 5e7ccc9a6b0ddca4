package trust

import (
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
)

const (
	// MaxPatternFile bounds a peers_file or a deny_file.
	MaxPatternFile = 32 << 20
	// maxPattern is the longest SPIFFE ID.
	maxPattern = 2048
)

var (
	// A last label of digits is a mistyped address.
	dnsSyntax = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]*[A-Za-z_-][\w-]*$`)
	// notURI is what parses as a URI and was not meant as one: OpenSSL's DNS:name,
	// host:port, and an IPv6 network.
	notURI = regexp.MustCompile(`(?i)^(dns|ip|email|uri):[^/]|^[^:]*:\d*$|^[[:xdigit:]:]+/\d+$`)

	errWildcard = errors.New(`a wildcard is "*." before a DNS name, or "/*" after a URI`)
	errBare     = errors.New(`a denial needs a prefix (serial:, cn:, ou: or spki:), or must be a name that contains ".", "@" or "://"`)
)

// ParsePeers parses the patterns of the peers option. It refuses a pattern that could match
// nothing.
func ParsePeers(texts []string) (Peers, error) { return parseOption("peers", texts, parsePattern) }

// ParseDeny is ParsePeers for the deny option.
func ParseDeny(texts []string) (Peers, error) { return parseOption("deny", texts, parseDenial) }

func parseOption(option string, texts []string, parse func(string) (pattern, error)) (Peers, error) {
	if len(texts) == 0 {
		return nil, nil
	}
	list := &Patterns{make(map[pattern]struct{})}
	for _, text := range texts {
		p, err := parse(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %q can match no certificate: %w", option, text, err)
		}
		list.set[p] = struct{}{}
	}
	return Peers{list}, nil
}

// parseDenial refuses text that may be a serial number or common name without its prefix. Taken as
// a DNS name, such text would deny no one.
func parseDenial(text string) (pattern, error) {
	prefix, _, _ := strings.Cut(text, ":")
	if prefixes[strings.ToLower(prefix)] == nil && !strings.ContainsAny(text, ".@") && !strings.Contains(text, "://") {
		return pattern{}, errBare
	}
	return parsePattern(text)
}

// prefixes maps each prefix to the parser of the text that follows it.
var prefixes = map[string]func(value string) (pattern, error){
	"cn":     func(value string) (pattern, error) { return parseAttribute(commonName, value) },
	"ou":     func(value string) (pattern, error) { return parseAttribute(unit, value) },
	"serial": parseSerial,
	"spki":   parseKeyHash,
}

// parsePattern returns errors that never quote the text, since a file may be the wrong one and hold a key.
func parsePattern(text string) (pattern, error) {
	if len(text) > maxPattern {
		return pattern{}, fmt.Errorf("it is longer than %d bytes", maxPattern)
	}
	if prefix, value, ok := strings.Cut(text, ":"); ok && prefixes[strings.ToLower(prefix)] != nil {
		return prefixes[strings.ToLower(prefix)](strings.TrimSpace(value))
	}
	if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return pattern{}, errors.New("names in certificates are ASCII, without spaces; for a common name, write cn: before it")
	}
	if ip, err := netip.ParseAddr(text); err == nil {
		if ip.Zone() != "" {
			return pattern{}, errors.New("an address in a certificate has no zone")
		}
		return pattern{ipAddress, ip.Unmap().String()}, nil
	}
	switch {
	case strings.Contains(text, ":"):
		return parseURI(text)
	case strings.Contains(text, "@"):
		return parseEmail(text)
	}
	return parseDNS(text)
}

func parseAttribute(k kind, value string) (pattern, error) {
	switch {
	case value == "":
		return pattern{}, errors.New("nothing follows the prefix")
	case strings.ContainsFunc(value, func(r rune) bool { return r == utf8.RuneError || !unicode.IsGraphic(r) }):
		return pattern{}, errors.New("it has an invisible character, or is not UTF-8")
	case strings.HasPrefix(value, `"`):
		return pattern{}, errors.New("write the value without quotes")
	case strings.Contains(strings.TrimPrefix(value, "*."), "*"):
		return pattern{}, errors.New("cn: and ou: match exactly, and take no wildcard")
	}
	return pattern{k, value}, nil
}

var withoutSeparators = strings.NewReplacer(":", "", " ", "")

func parseSerial(value string) (pattern, error) {
	digits := strings.TrimPrefix(strings.ToLower(withoutSeparators.Replace(value)), "0x")
	if digits == "" || strings.Trim(digits, "0123456789abcdef") != "" {
		return pattern{}, errors.New("a serial number is written in hex")
	}
	return pattern{serial, cmp.Or(strings.TrimLeft(digits, "0"), "0")}, nil
}

func parseKeyHash(value string) (pattern, error) {
	hash, err := hex.DecodeString(withoutSeparators.Replace(value))
	if err != nil || len(hash) != sha256.Size {
		hash, err = base64.RawStdEncoding.DecodeString(strings.TrimSuffix(value, "="))
	}
	if err != nil || len(hash) != sha256.Size {
		return pattern{}, errors.New("spki: takes the SHA-256 of a public key, in base64 or hex")
	}
	return pattern{publicKey, string(hash)}, nil
}

func parseDNS(text string) (pattern, error) {
	domain, wildcard := strings.CutPrefix(strings.ToLower(text), "*.")
	switch {
	case strings.Contains(domain, "*"):
		return pattern{}, errWildcard
	case !dnsSyntax.MatchString(domain):
		return pattern{}, errors.New("it is not a DNS name, IP address, e-mail address or URI")
	case wildcard:
		return pattern{dnsWildcard, domain}, nil
	}
	return pattern{dnsName, domain}, nil
}

func parseEmail(text string) (pattern, error) {
	user, domain, _ := strings.Cut(text, "@")
	switch {
	case strings.Contains(text, "*"):
		return pattern{}, errWildcard
	case user == "" || strings.ContainsAny(user, `<>,;`) || !dnsSyntax.MatchString(domain):
		return pattern{}, errors.New("it is not an e-mail address")
	}
	return pattern{emailAddress, user + "@" + strings.ToLower(domain)}, nil
}

func parseURI(text string) (pattern, error) {
	base, wildcard := strings.CutSuffix(text, "/*")
	if strings.Contains(base, "*") {
		return pattern{}, errWildcard
	}
	parsed, err := url.Parse(base)
	if err != nil || parsed.Scheme == "" || notURI.MatchString(base) {
		return pattern{}, errors.New("it is not a URI; write a name with no port, and no prefix such as DNS")
	}
	if parsed.Scheme == "spiffe" {
		if _, err := spiffeid.FromString(base); err != nil {
			return pattern{}, fmt.Errorf("it is not a SPIFFE ID: %w", err)
		}
	}
	if !wildcard {
		return pattern{uri, base}, nil
	}
	if parsed.Host == "" && parsed.Opaque == "" || !isPlainURI(base+"/x") {
		return pattern{}, errors.New(`"/*" must follow a host or a plain path`)
	}
	return pattern{uriPrefix, base}, nil
}
