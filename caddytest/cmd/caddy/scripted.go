package main

import (
	"context"
	"io/fs"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/certmagic"
)

func init() { caddy.RegisterModule(scriptedStorage{}) }

// scriptedStorage is file storage with the bad habits of other storage modules.
// Before each call for a key or lock of the plugin, it asks a test's server what
// to do. It waits for the answer for as long as that takes, whatever its context says.
//
//	200  Make the call.
//	202  Make the call, but only once its context or the config has ended.
//	404  Return fs.ErrNotExist. A load also returns empty bytes that are not nil.
//	500  Panic.
type scriptedStorage struct {
	certmagic.Storage `json:"-"`
	URL               string `json:"url"`

	configEnded <-chan struct{}
}

func (scriptedStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.scripted", New: func() caddy.Module { return new(scriptedStorage) }}
}

func (s *scriptedStorage) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); !d.AllArgs(&s.URL) {
		return d.ArgErr()
	}
	return nil
}

func (s *scriptedStorage) Provision(ctx caddy.Context) error {
	s.configEnded = ctx.Done()
	return nil
}

func (s *scriptedStorage) CertMagicStorage() (certmagic.Storage, error) {
	s.Storage = caddy.DefaultStorage
	return s, nil
}

func (s *scriptedStorage) ask(ctx context.Context, action, key string) error {
	if !strings.HasPrefix(key, "certmount") {
		return nil
	}
	key = strings.ReplaceAll(key, "_", "/") // a lock is named after its key, with underscores
	resp, err := http.Get(s.URL + "/" + action + "/" + key)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusAccepted:
		select {
		case <-ctx.Done():
		case <-s.configEnded:
		}
	case http.StatusNotFound:
		return fs.ErrNotExist
	case http.StatusInternalServerError:
		panic(provoked)
	}
	return nil
}

func (s *scriptedStorage) Load(ctx context.Context, key string) ([]byte, error) {
	if err := s.ask(ctx, "load", key); err != nil {
		return []byte{}, err
	}
	return s.Storage.Load(ctx, key)
}

func (s *scriptedStorage) Store(ctx context.Context, key string, value []byte) error {
	if err := s.ask(ctx, "store", key); err != nil {
		return err
	}
	return s.Storage.Store(ctx, key, value)
}

func (s *scriptedStorage) Lock(ctx context.Context, name string) error {
	if err := s.ask(ctx, "lock", name); err != nil {
		return err
	}
	return s.Storage.Lock(context.WithoutCancel(ctx), name)
}

func (s *scriptedStorage) Unlock(ctx context.Context, name string) error {
	if err := s.ask(ctx, "unlock", name); err != nil {
		return err
	}
	return s.Storage.Unlock(ctx, name)
}

// Interface guards
var (
	_ caddy.Provisioner      = (*scriptedStorage)(nil)
	_ caddy.StorageConverter = (*scriptedStorage)(nil)
)
