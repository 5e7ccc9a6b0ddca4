version: "2"
run:
  build-tags: [e2e, interop]
linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - gocritic
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
  settings:
    depguard:
      # Imports go down this list only: the root, plugin, mount, disk, pki, status.
      rules:
        mount:
          files: ["**/internal/{mount,disk,pki,status}/**"]
          deny:
            - { pkg: github.com/caddyserver/caddy, desc: only the root and internal/plugin import Caddy }
            - { pkg: github.com/certmount/caddy-certmount/internal/plugin, desc: imports go down the layers }
        disk:
          files: ["**/internal/{disk,pki,status}/**"]
          deny:
            - { pkg: github.com/certmount/caddy-certmount/internal/mount, desc: imports go down the layers }
        pki:
          files: ["**/internal/{pki,status}/**"]
          deny:
            - { pkg: github.com/certmount/caddy-certmount/internal/disk, desc: imports go down the layers }
        status:
          files: ["**/internal/status/**"]
          deny:
            - { pkg: github.com/certmount/caddy-certmount/internal/pki, desc: imports go down the layers }
  exclusions:
    presets: [std-error-handling]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/certmount]
