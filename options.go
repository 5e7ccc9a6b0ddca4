package certmount

import (
	"fmt"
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
	// Patterns of which a subject alternative name of the leaf must match one:
	// a DNS name (`*.` stands for one label), an IP address, an e-mail address,
	// or a URI (a final `/*` stands for everything below). For an upstream they
	// replace the check of its host name. Global placeholders work.
	Peers []string `json:"peers,omitempty"`

	// Reasons that do not refuse a client. `wrong_usage` accepts a certificate
	// that is for servers only, and needs `peers`.
	Allow []string `json:"allow,omitempty"`

	// Refuse a certificate below the trusted CA that no valid revocation list covers.
	RequireCRL bool `json:"require_crl,omitempty"`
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
	if t := m.Trust; t != nil && (len(t.Peers)+len(t.Allow) > 0 || t.RequireCRL) {
		return fmt.Errorf("%s: trust: peers, allow and require_crl apply only to peers", m.Path)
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
