package certmount

import (
	"context"
	"fmt"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/discover"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
)

// A TrustMount is a bundle of CAs, and perhaps their revocation lists.
type TrustMount struct {
	// The bundle file, or a directory that holds one. Global placeholders work.
	Path string `json:"path,omitempty"`

	// The bundle's name in the directory, or a glob such as `*.pem`.
	// Default: the first of `ca.crt`, `ca-bundle.crt`,
	// `service-ca.crt`, `root-cert.pem` and `svid_bundle.pem`.
	Bundle string `json:"bundle,omitempty"`

	// The file with the revocation lists, or a glob of them. It must then exist.
	// Default: `ca.crl`, if it exists.
	CRL string `json:"crl,omitempty"`

	Timing

	requireCRL bool
	row        status.Row
	handle     *registry.Handle[*mount.Trust]
}

func (m TrustMount) resolve() (o mount.TrustOptions, err error) {
	o = mount.TrustOptions{Path: m.Path, Bundle: m.Bundle, CRL: m.CRL, RequireCRL: m.requireCRL}
	if err := expand(&o.Path, &o.Bundle, &o.CRL); err != nil {
		return o, err
	}
	if discover.IsGlob(o.Path) {
		return o, fmt.Errorf("%s: a trust mount cannot be a glob", o.Path)
	}
	if o.Timing, err = m.Timing.resolve(); err != nil {
		return o, fmt.Errorf("%s: %w", o.Path, err)
	}
	return o, nil
}

// open starts to follow the mount. An optional one may have no bundle yet.
func (m *TrustMount) open(ctx caddy.Context, optional bool) error {
	o, err := m.resolve()
	if err != nil {
		return err
	}
	o.Optional, m.row = optional, o.MountKey().Status().Row()
	s, err := scopeOf(ctx)
	if err != nil {
		return err
	}
	defer mounts.Flush()
	if m.handle, err = s.OpenTrust(o, s.reporter(ctx)); err != nil {
		return err
	}
	// Some warnings depend on the config's other modules.
	s.afterCommit(func(context.Context) { m.handle.Source.Refresh() })
	return nil
}

// current returns the trust of this moment, also once the module's config has
// been replaced. It fails if no config follows the mount any more.
func (m *TrustMount) current() (*trust.Trust, error) {
	source, err := m.handle.Current()
	if err != nil {
		return nil, err
	}
	return source.Current(), nil
}
