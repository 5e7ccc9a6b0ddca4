package certmount

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/fault"
	"github.com/certmount/caddy-certmount/internal/reload"
	"github.com/certmount/caddy-certmount/internal/snapshot"
	"github.com/certmount/caddy-certmount/internal/trust"
)

const (
	defaultPollInterval = 10 * time.Second
	defaultSettle       = 100 * time.Millisecond
	defaultRemoveAfter  = time.Minute
)

// A PairMount is a directory that holds one certificate chain and its key.
type PairMount struct {
	// The directory. Global placeholders work; one that is not set is an error.
	Path string `json:"path,omitempty"`

	// The file with the chain, relative to the directory or absolute.
	// Default: detected.
	Certificate string `json:"certificate,omitempty"`

	// The file with the private key, which may be the same. Default: detected.
	Key string `json:"key,omitempty"`

	// The file with the password of an encrypted key or a PKCS#12 keystore.
	// It rotates with them.
	PasswordFile string `json:"password_file,omitempty"`

	// Names that every certificate from this mount must cover.
	Names []string `json:"names,omitempty"`

	// Reasons that do not hold a new certificate back: `expired`,
	// `not_yet_valid`, `temporary`, `wrong_usage` or `lost_intermediate`.
	Allow []string `json:"allow,omitempty"`

	Timing
}

// A TrustMount is a bundle of CAs, and perhaps their revocation lists.
type TrustMount struct {
	// The bundle file, or a directory that holds one. Global placeholders work.
	Path string `json:"path,omitempty"`

	// The bundle's name in the directory. Default: the first of `ca.crt`,
	// `ca-bundle.crt`, `service-ca.crt`, `root-cert.pem` and `svid_bundle.pem`.
	Bundle string `json:"bundle,omitempty"`

	// The file with the revocation lists, which must then exist.
	// Default: `ca.crl`, if it exists.
	CRL string `json:"crl,omitempty"`

	Timing

	config   *config
	identity sourceKey
	replaced <-chan struct{}
}

// Timing says when a mount looks at its files.
type Timing struct {
	// How often the files are checked without any file event. Default: 10s.
	PollInterval caddy.Duration `json:"poll_interval,omitempty"`

	// Use no file events.
	PollOnly bool `json:"poll_only,omitempty"`

	// How long files that are written in place must be quiet before they are
	// read. A swap of Kubernetes' `..data` link does not wait. Default: 100ms.
	Settle caddy.Duration `json:"settle,omitempty"`
}

func (t Timing) resolve() (reload.Timing, error) {
	if t.PollInterval < 0 || t.Settle < 0 {
		return reload.Timing{}, errors.New("poll_interval and settle must be positive")
	}
	return reload.Timing{
		PollInterval: cmp.Or(time.Duration(t.PollInterval), defaultPollInterval),
		PollOnly:     t.PollOnly,
		Settle:       cmp.Or(time.Duration(t.Settle), defaultSettle),
	}, nil
}

// resolve gives the options in a normal form, so that equal ones compare equal.
func (m PairMount) resolve(role reload.Role) (o reload.PairOptions, err error) {
	o.PairIdentity = reload.PairIdentity{
		Role: role, Path: m.Path, Certificate: m.Certificate, Key: m.Key, PasswordFile: m.PasswordFile, Names: slices.Clone(m.Names),
	}
	values := []*string{&o.Certificate, &o.Key, &o.PasswordFile}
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
	return o, nil
}

func (m TrustMount) resolve() (o reload.TrustOptions, err error) {
	o.TrustIdentity = reload.TrustIdentity{Path: m.Path, Bundle: m.Bundle, CRL: m.CRL}
	if err := expand(&o.Path, &o.Bundle, &o.CRL); err != nil {
		return o, err
	}
	if snapshot.IsGlob(o.Path) {
		return o, fmt.Errorf("%s: a trust mount cannot be a glob", o.Path)
	}
	if o.Timing, err = m.Timing.resolve(); err != nil {
		return o, fmt.Errorf("%s: %w", o.Path, err)
	}
	return o, nil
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

// current returns own, or the active config's trust once the module's config is replaced.
func (m *TrustMount) current(own *trust.Trust) (*trust.Trust, error) {
	select {
	case <-m.replaced:
		return servedNow[trust.Trust](m.identity)
	default:
		return own, nil
	}
}

// follow starts the mount, and hands use the trust of now and each later one.
func (m *TrustMount) follow(ctx caddy.Context, optional bool, use func(*trust.Trust)) error {
	o, err := m.resolve()
	if err != nil {
		return err
	}
	o.Optional, m.identity, m.replaced = optional, keyOf(o.TrustIdentity), ctx.Done()
	if m.config, err = join(ctx); err != nil {
		return err
	}
	mount, err := open(ctx, m.config, keyOf(o), keyOf(o.TrustIdentity), func(env reload.Env, old *reload.Trust) (*reload.Trust, error) {
		return started(reload.NewTrust(env, o, old))
	})
	if err != nil {
		return err
	}
	m.config.atClose(mount.Subscribe(func(_ string, trust *trust.Trust) { use(trust) }))
	return nil
}
