package certmount

import (
	"crypto/tls"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"github.com/quic-go/quic-go/http3"
	"golang.org/x/crypto/ocsp"
)

// This file has every private field of Caddy and CertMagic that is relied on.
// Each is checked by name and type, so a release that differs fails the config.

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

// cacheFields are the insides of Caddy's certificate cache.
type cacheFields struct {
	*certmagic.Cache

	mu      *sync.RWMutex
	entries *map[string]certmagic.Certificate
	index   *map[string][]string // from a name to the keys of its entries

	optionsMu *sync.RWMutex
	options   *certmagic.CacheOptions
}

func (f *cacheFields) bind(magic *certmagic.Config) error {
	var shared **certmagic.Cache
	if err := bind(&shared, magic, "certCache"); err != nil {
		return err
	}
	f.Cache = *shared
	return errors.Join(
		bind(&f.mu, f.Cache, "mu"),
		bind(&f.entries, f.Cache, "cache"),
		bind(&f.index, f.Cache, "cacheIndex"),
		bind(&f.optionsMu, f.Cache, "optionsMu"),
		bind(&f.options, f.Cache, "options"),
	)
}

// markLoaded has automatic HTTPS leave the names of entries with a hash alone.
func markLoaded(app *caddytls.TLS, hash string) error {
	var loaded *map[string]string
	err := bind(&loaded, app, "loaded")
	if err == nil {
		(*loaded)[hash] = ""
	}
	return err
}

func setHash(cert *certmagic.Certificate, hash string) error {
	var field *string
	err := bind(&field, cert, "hash")
	if err == nil {
		*field = hash
	}
	return err
}

func setOCSP(cert *certmagic.Certificate, response *ocsp.Response) error {
	var field **ocsp.Response
	err := bind(&field, cert, "ocsp")
	if err == nil {
		*field = response
	}
	return err
}

// siteOf returns the block that a directive stands in.
func siteOf(h *httpcaddyfile.Helper) (*caddyfile.ServerBlock, error) {
	var block *caddyfile.ServerBlock
	err := bind(&block, h, "parentBlock")
	return block, err
}

// tlsConfigsOf returns where a provisioned transport keeps its TLS configs,
// which may be nil. HTTP/3 has a copy of its own.
func tlsConfigsOf(transport *reverseproxy.HTTPTransport) ([]**tls.Config, error) {
	var h3 **http3.Transport
	if err := bind(&h3, transport, "h3Transport"); err != nil {
		return nil, err
	}
	configs := []**tls.Config{&transport.Transport.TLSClientConfig}
	if *h3 != nil {
		configs = append(configs, &(*h3).TLSClientConfig)
	}
	return configs, nil
}

// matchersOf returns where a provisioned policy keeps its matchers.
func matchersOf(policy *caddytls.ConnectionPolicy) (*[]caddytls.ConnectionMatcher, error) {
	var matchers *[]caddytls.ConnectionMatcher
	err := bind(&matchers, policy, "matchers")
	return matchers, err
}
