// Command caddy is the standard Caddy with the plugin, and with a few modules
// through which tests watch it and make it fail.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	_ "github.com/caddyserver/caddy/v2/modules/standard"
	"github.com/caddyserver/certmagic"

	_ "github.com/certmount/caddy-certmount"
)

func main() {
	caddy.RegisterModule(webhook{})
	caddy.RegisterModule(faultyStorage{})
	caddy.RegisterModule(cacheRoute{})
	if os.Getenv("END_WITH_STDIN") != "" { // so that a test that dies leaves no server behind
		go func() {
			_, _ = io.Copy(io.Discard, os.Stdin)
			os.Exit(1)
		}()
	}
	caddycmd.Main()
}

// webhook posts each event, and waits for the answer.
type webhook struct {
	URL string `json:"url"`
}

func (webhook) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "events.handlers.webhook", New: func() caddy.Module { return new(webhook) }}
}

func (w *webhook) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); !d.AllArgs(&w.URL) {
		return d.ArgErr()
	}
	return nil
}

func (w *webhook) Handle(_ context.Context, e caddy.Event) error {
	data, err := json.Marshal(e.Data)
	if err != nil {
		return err
	}
	resp, err := http.Post(w.URL+"/"+e.Name(), "application/json", bytes.NewReader(data))
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// faultyStorage is file storage whose writes fail or hang.
type faultyStorage struct {
	certmagic.Storage `json:"-"`
	Fault             string `json:"fault"`
}

func (faultyStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.faulty", New: func() caddy.Module { return new(faultyStorage) }}
}

func (s *faultyStorage) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); !d.AllArgs(&s.Fault) {
		return d.ArgErr()
	}
	return nil
}

func (s *faultyStorage) CertMagicStorage() (certmagic.Storage, error) {
	s.Storage = caddy.DefaultStorage
	if s.Fault == "unlocked-cache" {
		return s.Storage, checkUnlocked()
	}
	return s, nil
}

func (s *faultyStorage) Store(ctx context.Context, key string, value []byte) error {
	if strings.HasPrefix(key, "pki/") { // Caddy cannot start without its own CA
		return s.Storage.Store(ctx, key, value)
	}
	switch s.Fault {
	case "read-only":
		return syscall.EROFS
	case "full":
		return syscall.ENOSPC
	}
	select {}
}

// cacheRoute counts the cache's entries for a name.
type cacheRoute struct{}

func (cacheRoute) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.test_cache", New: func() caddy.Module { return new(cacheRoute) }}
}

func (cacheRoute) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: "/test/cache", Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		return json.NewEncoder(w).Encode(len(caddytls.AllMatchingCertificates(r.FormValue("name"))))
	})}}
}

// Interface guard
var _ caddy.StorageConverter = (*faultyStorage)(nil)
