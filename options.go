package certmount

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"golang.org/x/net/idna"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

const (
	defaultPollInterval = 10 * time.Second
	defaultSettle       = 100 * time.Millisecond
	defaultRemoveAfter  = time.Minute
)

// A PairMount is a directory or a file that holds one certificate chain and its key.
type PairMount struct {
	// The directory, or the file with the certificate. Names in the other options
	// are then relative to that file's directory. Global placeholders work; one
	// that is not set is an error.
	Path string `json:"path,omitempty"`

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

	// Reasons that do not hold a new certificate back: `expired`,
	// `not_yet_valid`, `temporary`, `wrong_usage`, `lost_intermediate`,
	// `lost_name` or `untrusted`.
	Allow []string `json:"allow,omitempty"`

	// The CAs that each chain must verify against, or be held back. With
	// `system_roots` the path may be left out. Default: a chain is held back
	// only if the served one verifies against the system's CAs and it does not.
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

func (t Timing) resolve() (mount.Timing, error) {
	if t.PollInterval < 0 || t.Settle < 0 {
		return mount.Timing{}, errors.New("poll_interval and settle must be positive")
	}
	return mount.Timing{
		PollInterval: cmp.Or(time.Duration(t.PollInterval), defaultPollInterval),
		PollOnly:     t.PollOnly,
		Settle:       cmp.Or(time.Duration(t.Settle), defaultSettle),
	}, nil
}

// resolve gives the options in a normal form, so that equal ones compare equal.
func (m PairMount) resolve(role status.Role) (o mount.PairOptions, err error) {
	o = mount.PairOptions{
		Role: role, Path: m.Path, Certificate: m.Certificate, Key: m.Key, Chain: m.Chain, PasswordFile: m.PasswordFile, Names: slices.Clone(m.Names),
	}
	values := []*string{&o.Certificate, &o.Key, &o.Chain, &o.PasswordFile}
	for i := range o.Names {
		values = append(values, &o.Names[i])
	}
	if err := expand(&o.Path, values...); err != nil {
		return o, err
	}
	if slices.Contains(o.Names, "") {
		return o, fmt.Errorf("%s: names holds an empty name", o.Path)
	}
	slices.Sort(o.Names)
	for _, name := range m.Allow {
		reason, err := fault.ParseAllowed(name)
		if err != nil {
			return o, fmt.Errorf("%s: %w", o.Path, err)
		}
		o.Allow = append(o.Allow, reason)
	}
	if o.Timing, err = m.Timing.resolve(); err != nil {
		return o, fmt.Errorf("%s: %w", o.Path, err)
	}
	if err := m.resolveTrust(&o); err != nil {
		return o, fmt.Errorf("%s: trust: %w", o.Path, err)
	}
	return o, nil
}

func (m PairMount) resolveTrust(o *mount.PairOptions) error {
	if m.Trust == nil {
		return nil
	}
	if r := m.Trust.PeerRules; len(r.Peers)+len(r.Allow) > 0 || r.RequireCRL {
		return fmt.Errorf("%s: trust: peers, allow and require_crl apply only to peers", o.Path)
	}
	if o.SystemRoots = m.Trust.SystemRoots; o.SystemRoots && m.Trust.Path == "" {
		return nil
	}
	trust, err := m.Trust.resolve()
	trust.Optional, o.Trust = o.SystemRoots, &trust
	return err
}

// resolveHosts leaves out a host that is known only at request time.
func resolveHosts(hosts []string) (resolved []string) {
	replacer := caddy.NewReplacer()
	for _, host := range hosts {
		host, err := replacer.ReplaceOrErr(host, true, true)
		if err != nil {
			continue
		}
		if ip, err := netip.ParseAddr(host); err == nil {
			host = ip.Unmap().String()
		} else if ascii, err := idna.ToASCII(host); err == nil {
			host = ascii
		}
		resolved = append(resolved, strings.ToLower(host))
	}
	slices.Sort(resolved)
	return slices.Compact(resolved)
}

// expand replaces placeholders, and makes the path absolute.
func expand(path *string, others ...*string) (err error) {
	if *path == "" {
		return errors.New("a mount needs a path")
	}
	for _, value := range append(others, path) {
		if !strings.Contains(*value, "{") {
			continue
		}
		expanded, err := caddy.NewReplacer().ReplaceOrErr(*value, true, true)
		if err != nil {
			return fmt.Errorf("%s: %w", *value, err)
		}
		*value = expanded
	}
	*path, err = filepath.Abs(*path)
	return err
}
