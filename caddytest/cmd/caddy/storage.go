package main

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/certmagic"
)

func init() { caddy.RegisterModule(gatedStorage{}) }

// gatedStorage is file storage that asks a test's server before it loads or stores
// a key of the plugin. So the test can count calls, and have them fail or hang.
type gatedStorage struct {
	certmagic.Storage `json:"-"`
	URL               string `json:"url"`
}

func (gatedStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.gated", New: func() caddy.Module { return new(gatedStorage) }}
}

func (s *gatedStorage) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); !d.AllArgs(&s.URL) {
		return d.ArgErr()
	}
	return nil
}

func (s *gatedStorage) CertMagicStorage() (certmagic.Storage, error) {
	s.Storage = caddy.DefaultStorage
	return s, nil
}

func (s *gatedStorage) ask(action, key string) error {
	if !strings.HasPrefix(key, "certmount/") {
		return nil
	}
	resp, err := http.Get(s.URL + "/" + action + "/" + key)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return errors.New("storage is down")
	}
	return nil
}

func (s *gatedStorage) Load(ctx context.Context, key string) ([]byte, error) {
	if err := s.ask("load", key); err != nil {
		return nil, err
	}
	return s.Storage.Load(ctx, key)
}

func (s *gatedStorage) Store(ctx context.Context, key string, value []byte) error {
	if err := s.ask("store", key); err != nil {
		return err
	}
	return s.Storage.Store(ctx, key, value)
}

// Interface guard
var _ caddy.StorageConverter = (*gatedStorage)(nil)
