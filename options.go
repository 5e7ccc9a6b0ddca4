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
	// The directory, or the file with the certificate. Names in the other options
	// are then relative to that file's directory. Global placeholders work; one
	// that is not set is an error.
	Path string `json:"path,omitempty"`

	// Take `*`, `?` and `[` in the path as part of its name, and not as a glob.
	// The Caddyfile sets this for `tls_mount <cert> <key>`.
	Literal bool `json:"literal,omitempty"`

	// The file with the chain, relative to the directory or absolute.
	// Default: detected.
	Certificate string `json:"certificate,omitempty"`

	// The file with the private key, which may be the same. Default: detected.
	Key string `json:"key,omitempty"`

	// A file with intermediates, of which those that fit are added to the chain.
	// Default: the files beside a leaf that lacks its issuer.
	Chain string `json:"chain,omitempty"`

	// The file with the password of an encrypted key or a PKCS#12 keystore.
	// It rotates with them.
	PasswordFile string `json:"password_file,omitempty"`

	// Names that every certificate from this mount must cover.
	Names []string `json:"names,omitempty"`

	// Reasons that are turned off: `expired`, `not_yet_valid`, `temporary`,
	// `wrong_usage`, `wrong_key_type`, `no_staple`, `lost_intermediate`,
	// `lost_name`, `untrusted` or `revoked`.
	Allow []string `json:"allow,omitempty"`

	// The CAs that each chain must verify against, or be held back. With
	// `system_roots` the path may be left out. Without this option, a server's
	// chain that no longer verifies against the system's CAs is only doubted.
	Trust *UpstreamTrust `json:"trust,omitempty"`

	Timing
}

// Timing says when a mount checks its files.
type Timing struct {
	// How often the files are checked without any file event. Default: 10s.
	PollInterval caddy.Duration `json:"poll_interval,omitempty"`

	// Use no file events.
	PollOnly bool `json:"poll_only,omitempty"`

	// How long files that are written in place must be quiet before they are
	// read. A swap of Kubernetes' `..data` link does not wait. Default: 100ms.
	Settle caddy.Duration `json:"settle,omitempty"`
}

// A TrustMount is a bundle of CAs, and perhaps their revocation lists.
type TrustMount struct {
	// The bundle file, or a directory that holds one. Global placeholders work.
	Path string `json:"path,omitempty"`

	// Further bundle files or directories, whose CAs are trusted too.
	MorePaths []string `json:"more_paths,omitempty"`

	// The bundle's name in the directory, or a glob such as `*.pem`.
	// Default: the first of `ca.crt`, `ca-bundle.crt`,
	// `service-ca.crt`, `root-cert.pem` and `svid_bundle.pem`.
	Bundle string `json:"bundle,omitempty"`

	// The file with the revocation lists, or a glob of them. It must then exist.
	// Default: `ca.crl`, `crl.pem` and `*.crl`. Lists inside the bundle count too.
	CRL string `json:"crl,omitempty"`

	Timing

	// literal is set for paths from a stock option, which are never globs.
	literal bool
}

// PeerRules are what a peer must meet, beyond a chain that leads to the bundle.
type PeerRules struct {
	// Patterns of which one must match the peer's certificate. A pattern is a DNS name
	// (`*.` stands for one label), an IP address, an e-mail address, a URI (a final `/*`
	// stands for everything below), `cn:<common name>`, `ou:<organizational unit>`,
	// `serial:<hex>` or `spki:<SHA-256 of the public key>`. For an upstream, a match
	// replaces the check of its host name, unless it is by `cn:`, `ou:` or `serial:`.
	// Global placeholders work.
	Peers []string `json:"peers,omitempty"`

	// A file with more patterns for `peers`, one on a line. Its path is relative to the
	// mount, or absolute. Changes apply without a reload, to open connections too.
	PeersFile string `json:"peers_file,omitempty"`

	// Patterns of certificates that are refused, whatever `peers` says.
	Deny []string `json:"deny,omitempty"`

	// A file with more patterns for `deny`. It is followed like `peers_file`.
	DenyFile string `json:"deny_file,omitempty"`

	// Reasons that do not refuse a client. `wrong_usage` accepts a certificate
	// that is for servers only, and needs `peers` or `peers_file`.
	Allow []string `json:"allow,omitempty"`

	// Refuse a certificate below the trusted CA that no valid revocation list covers.
	RequireCRL bool `json:"require_crl,omitempty"`

	// How long a CA stays trusted after it has left its file. This is for issuers that
	// replace `ca.crt` while peers still hold old certificates. Default: not at all.
	KeepRemovedCAs caddy.Duration `json:"keep_removed_cas,omitempty"`
}

// UpstreamTrust is the trust mount of a transport.
type UpstreamTrust struct {
	TrustMount
	PeerRules

	// Trust the system's CAs too. The bundle may then be absent or empty until
	// its first good content arrives.
	SystemRoots bool `json:"system_roots,omitempty"`
}

func (t Timing) options() mount.Timing {
	return mount.Timing{PollInterval: time.Duration(t.PollInterval), PollOnly: t.PollOnly, Settle: time.Duration(t.Settle)}
}

// options returns them as they were given, like its namesakes. Package resolve does the rest.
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
		return fmt.Errorf("%s: trust: peers, deny, their files, allow, require_crl and keep_removed_cas apply only to peers", m.Path)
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
