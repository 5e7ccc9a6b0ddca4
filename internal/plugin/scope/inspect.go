package scope

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/status"
)

// inspected is the storage of the config that a command is checking, or nil.
var inspected certmagic.Storage

// Inspect provisions a config as caddy validate does, and returns the status of its
// mounts. It runs nothing, and writes to no log and no storage. The process must run no config.
func Inspect(config *caddy.Config) ([]status.Status, error) {
	loader, cancel := caddy.NewContext(caddy.Context{Context: context.Background()})
	defer cancel()
	inspected = caddy.DefaultStorage
	if config.StorageRaw != nil {
		module, err := loader.LoadModule(config, "StorageRaw")
		if err == nil {
			inspected, err = module.(caddy.StorageConverter).CertMagicStorage()
		}
		if err != nil {
			return nil, fmt.Errorf("storage: %w", err)
		}
	}
	// Caddy's internal CA stores its keys as it is provisioned, and they would be this user's.
	scratch, err := os.MkdirTemp("", "certmount")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)
	caddy.DefaultStorage = &certmagic.FileStorage{Path: scratch}
	discard := &caddy.CustomLog{BaseLog: caddy.BaseLog{WriterRaw: json.RawMessage(`{"output":"discard"}`)}}
	config.Logging = &caddy.Logging{Logs: map[string]*caddy.CustomLog{caddy.DefaultLoggerName: discard}}

	ctx, err := caddy.ProvisionContext(config)
	if err != nil {
		return nil, err
	}
	c, err := Of(ctx)
	if err != nil {
		return nil, err
	}
	for _, f := range c.onCommit {
		f()
	}
	return registry.Statuses(c.Sources()...), nil
}
