// Package private reaches the private fields of Caddy and CertMagic that the plugin
// relies on. Each is checked by name and type, so a release that differs fails the config.
package private

import (
	"fmt"
	"reflect"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/quic-go/quic-go/http3"
)

func errUnsupported(cause string) error {
	return fmt.Errorf("this release of Caddy is not supported: %s; upgrade certmount", cause)
}

// bind points target at the field of that name in owner, a struct.
func bind[Field, Owner any](target **Field, owner *Owner, name string) error {
	value := reflect.ValueOf(owner).Elem()
	field := value.FieldByName(name)
	if want := reflect.TypeFor[Field](); !field.IsValid() || field.Type() != want {
		return errUnsupported(fmt.Sprintf("%s has no field %s of type %s", value.Type(), name, want))
	}
	*target = (*Field)(field.Addr().UnsafePointer())
	return nil
}

// field returns where owner keeps a field.
func field[Field, Owner any](owner *Owner, name string) (target *Field, err error) {
	err = bind(&target, owner, name)
	return target, err
}

// SiteBlock returns the block that a directive stands in.
func SiteBlock(h *httpcaddyfile.Helper) (*caddyfile.ServerBlock, error) {
	return field[caddyfile.ServerBlock](h, "parentBlock")
}

// HTTP3Transport returns that of a provisioned transport, or nil if it has none.
func HTTP3Transport(transport *reverseproxy.HTTPTransport) (*http3.Transport, error) {
	h3, err := field[*http3.Transport](transport, "h3Transport")
	if err != nil {
		return nil, err
	}
	return *h3, nil
}

// LeaveUnmanaged keeps automatic HTTPS from obtaining a certificate for a host.
func LeaveUnmanaged(app *caddyhttp.App, host string) error {
	managed, err := field[map[string]struct{}](app, "allCertDomains")
	if err == nil {
		delete(*managed, host)
	}
	return err
}

// RawApps returns the JSON of the apps that are being provisioned or are yet to be.
func RawApps(ctx caddy.Context) (caddy.ModuleMap, error) {
	config, err := field[*caddy.Config](&ctx, "cfg")
	if err != nil {
		return nil, err
	}
	return (*config).AppsRaw, nil
}
