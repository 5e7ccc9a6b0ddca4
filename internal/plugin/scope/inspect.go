package scope

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"

	"github.com/certmount/caddy-certmount/internal/mount"
)

// inspected is the storage of the config that a command is checking, or nil.
var inspected certmagic.Storage

// Inspect provisions a config as caddy validate does, and returns it with its mounts open. It
// starts no app, and writes to no log and no storage. Do not call it in a process that is running
// a config.
func Inspect(text []byte) (*Config, error) {
	config := new(caddy.Config)
	if err := caddy.StrictUnmarshalJSON(caddy.RemoveMetaFields(text), config); err != nil {
		return nil, err
	}
	for name, app := range config.AppsRaw {
		var tree any
		decoder := json.NewDecoder(bytes.NewReader(app))
		decoder.UseNumber()
		_ = decoder.Decode(&tree)                                    // the JSON has already been parsed once
		config.AppsRaw[name], _ = json.Marshal(withoutWriters(tree)) // decoded JSON always encodes
	}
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
	// Caddy's internal CA stores its keys when it is provisioned. They would be owned by the user
	// who runs the command, so they go to a scratch directory.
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
	c.Keeper.Recall(ctx, func(*mount.State) bool { return true })
	for _, f := range c.onCommit {
		f()
	}
	return c, nil
}

// withoutWriters removes from an app's JSON the modules and options that make Caddy write files
// during provisioning.
func withoutWriters(tree any) any {
	switch node := tree.(type) {
	case []any:
		for i := range node {
			node[i] = withoutWriters(node[i])
		}
	case map[string]any:
		if node["handler"] == "acme_server" { // it also locks the running Caddy's database
			return map[string]any{"handler": "static_response"}
		}
		if storage, _ := node["storage"].(map[string]any); storage["module"] != nil {
			delete(node, "storage")
		}
		delete(node, "insecure_secrets_log")
		for key := range node {
			node[key] = withoutWriters(node[key])
		}
	}
	return tree
}
