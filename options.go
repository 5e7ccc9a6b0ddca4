package certmount

import (
	"fmt"
	"reflect"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A PairMount is a directory or a file that holds one certificate chain and its key.
type PairMount struct {
	// The directory that holds the certificate and its key, or the certificate file itself. If it
	// is a file, relative names in the other options start at that file's directory. Global
	// placeholders are replaced, and a placeholder that is not set is an error.
	Path string `json:"path,omitempty"`

	// If true, `*`, `?` and `[` in the path are ordinary characters, and the path is never a glob.
	// The Caddyfile adapter sets this for `tls_mount <cert> <key>`. Default: false.
	Literal bool `json:"literal,omitempty"`

	// The file that holds the certificate chain. The name is absolute, or relative to the
	// directory. By default the file is detected.
	Certificate string `json:"certificate,omitempty"`

	// The file that holds the private key. It may be the same file as `certificate`. By default
	// the file is detected.
	Key string `json:"key,omitempty"`

	// A file of intermediate certificates. Those that belong to the certificate's chain are added
	// to it. By default, if the certificate comes without its issuer, the other files in its
	// directory are searched for the issuer.
	Chain string `json:"chain,omitempty"`

	// The file that holds the password of an encrypted key or a PKCS#12 keystore. It is read again
	// together with the key, so the password can change too.
	PasswordFile string `json:"password_file,omitempty"`

	// Names that every certificate from this mount must cover. A certificate that lacks any of
	// them is never served. By default no name is required.
	Names []string `json:"names,omitempty"`

	// Checks to turn off, by their reason codes: `expired`, `not_yet_valid`, `temporary`,
	// `wrong_usage`, `wrong_key_type`, `no_staple`, `lost_intermediate`, `lost_name`, `untrusted`
	// or `revoked`. By default all checks are on.
	Allow []string `json:"allow,omitempty"`

	// The CAs that a new certificate must verify against. A certificate that does not verify is
	// held back. With `system_roots`, the path may be left out.
	//
	// Without this option, a server mount only compares the new certificate with the last good
	// one. If the last good certificate verified against the system's CAs and the new one does
	// not, the mount reports `untrusted` and prefers the earlier certificate.
	Trust *UpstreamTrust `json:"trust,omitempty"`

	Timing
}

// Timing says when a mount checks its files.
type Timing struct {
	// How often the files are checked, in case a change causes no file event. Default: 10s.
	PollInterval caddy.Duration `json:"poll_interval,omitempty"`

	// If true, file events are not used, and changes are found only by polling. Default: false.
	PollOnly bool `json:"poll_only,omitempty"`

	// How long files that are written in place must stay unchanged before they are read. An update
	// of a Kubernetes volume, which swaps the `..data` link, is read at once. Default: 100ms.
	Settle caddy.Duration `json:"settle,omitempty"`
}

// A TrustMount is a bundle of trusted CAs, with their certificate revocation lists (CRLs) if there
// are any.
type TrustMount struct {
	// The CA bundle file, or a directory that holds the bundle. Global placeholders are replaced.
	Path string `json:"path,omitempty"`

	// More bundle files or directories. Their CAs are trusted too.
	MorePaths []string `json:"more_paths,omitempty"`

	// The name of the CA bundle in the directory, or a glob such as `*.pem`. By default, the first
	// of these files that exists is used: `ca.crt`, `ca-bundle.crt`, `service-ca.crt`,
	// `root-cert.pem`, `svid_bundle.pem`.
	Bundle string `json:"bundle,omitempty"`

	// The file that holds the CRLs, or a glob of such files. If this is set, the file must exist.
	// By default, `ca.crl`, `crl.pem` and `*.crl` are read if they exist. CRLs inside the CA
	// bundle are used too.
	CRL string `json:"crl,omitempty"`

	Timing

	// literal is set for paths taken from one of Caddy's own options, which are never globs.
	literal bool
}

// PeerRules are further conditions for a client or an upstream whose certificate verifies against
// the CA bundle.
type PeerRules struct {
	// If set, the peer's certificate must match at least one of these patterns. By default, any
	// certificate from a trusted CA is accepted.
	//
	// A pattern is a DNS name (`*.` stands for one label), an IP address, an e-mail address, a URI
	// (a final `/*` stands for everything below it), `cn:<common name>`, `ou:<organizational
	// unit>`, `serial:<hex>` or `spki:<SHA-256 of the public key>`. Global placeholders are
	// replaced.
	//
	// An upstream that matches a pattern does not also have to match its host name, unless the
	// pattern is a `cn:`, `ou:` or `serial:` pattern.
	Peers []string `json:"peers,omitempty"`

	// A file of more patterns for `peers`, one on each line. The path is absolute, or relative to
	// the mount. Changes to the file need no config reload, and also apply to open connections.
	PeersFile string `json:"peers_file,omitempty"`

	// A certificate that matches any of these patterns is refused, even if it matches `peers`. The
	// patterns are written as for `peers`.
	Deny []string `json:"deny,omitempty"`

	// A file of more patterns for `deny`. It works like `peers_file`.
	DenyFile string `json:"deny_file,omitempty"`

	// Checks of clients to turn off, by their reason codes. `wrong_usage` accepts a client whose
	// certificate was issued for servers only, and requires `peers` or `peers_file`. By default
	// all checks are on.
	Allow []string `json:"allow,omitempty"`

	// If true, every certificate below the trusted CA must be covered by a valid CRL, or the peer
	// is refused. Default: false.
	RequireCRL bool `json:"require_crl,omitempty"`

	// How long a CA stays trusted after it is removed from the bundle. Use this if your issuer
	// replaces `ca.crt` while peers still hold certificates from the old CA. By default, a removed
	// CA is distrusted at once.
	KeepRemovedCAs caddy.Duration `json:"keep_removed_cas,omitempty"`
}

// UpstreamTrust holds the CAs that an upstream, or a mount's own certificate, is verified against.
type UpstreamTrust struct {
	TrustMount
	PeerRules

	// If true, the system's CAs are trusted too. The bundle may then be missing or empty until its
	// first good content arrives. Default: false.
	SystemRoots bool `json:"system_roots,omitempty"`
}

func (t Timing) options() mount.Timing {
	return mount.Timing{PollInterval: time.Duration(t.PollInterval), PollOnly: t.PollOnly, Settle: time.Duration(t.Settle)}
}

// options returns the options as the config gave them. Package resolve replaces placeholders and
// fills in defaults.
func (m PairMount) options(role status.Role) mount.PairOptions {
	o := mount.PairOptions{
		Rules: policy.Rules{Role: role, Names: m.Names, Allow: fault.Reasons(m.Allow)},
		Path:  m.Path, Literal: m.Literal, Certificate: m.Certificate, Key: m.Key, Chain: m.Chain, PasswordFile: m.PasswordFile,
		Timing: m.Timing.options(),
	}
	if t := m.Trust; t != nil {
		o.SystemRoots = t.SystemRoots
		if t.Path != "" || !t.SystemRoots {
			o.Trust = new(t.options())
		}
	}
	return o
}

func (m PairMount) validate() error {
	if t := m.Trust; t != nil && !reflect.ValueOf(t.PeerRules).IsZero() {
		return fmt.Errorf("%s: trust: peers, peers_file, deny, deny_file, allow, require_crl and keep_removed_cas apply only to peers; "+
			"remove them, since this trust verifies the mount's own certificate", m.Path)
	}
	return nil
}

func (m TrustMount) options() mount.TrustOptions {
	return mount.TrustOptions{Path: m.Path, MorePaths: m.MorePaths, Literal: m.literal, Bundle: m.Bundle, CRL: m.CRL, Timing: m.Timing.options()}
}

func (t UpstreamTrust) options() mount.TrustOptions {
	o := t.TrustMount.options()
	o.Optional, o.SystemRoots = t.SystemRoots, t.SystemRoots
	return o
}
