package cli

import (
	"fmt"
	"os"
	"path/filepath"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// inspectConfig returns the status that each mount of a config would start with.
func inspectConfig(file, adapter string) ([]status.Status, error) {
	text, _, _, err := caddycmd.LoadConfig(file, adapter)
	var config *scope.Config
	if err == nil {
		config, err = scope.Inspect(text)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	list := admin.Statuses(config, false)
	for i, s := range list {
		if closed := onlyForRoot(s); os.Geteuid() == 0 && closed != "" {
			list[i].Warnings = append(list[i].Warnings, "only root can read "+fault.Printable(closed)+"; if Caddy runs as another user, give that user access")
		}
	}
	return list, nil
}

// onlyForRoot returns a file of the mount, or a directory above such a file, that only root can
// read. It returns "" if there is none.
func onlyForRoot(s status.Status) string {
	dir := s.Path
	if info, err := os.Stat(dir); err == nil && !info.IsDir() {
		dir = filepath.Dir(dir)
	}
	for _, name := range s.Files {
		link := layout.Absolute(dir, name)
		target, _ := filepath.EvalSymlinks(link) // a missing file is a fault already
		for _, path := range []string{target, link} {
			for ; path != filepath.Dir(path); path = filepath.Dir(path) {
				if isOnlyForRoot(path) {
					return path
				}
			}
		}
	}
	return ""
}
