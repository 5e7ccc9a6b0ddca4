package certmount

import (
	"time"

	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
)

// sharedDirectories remembers, of the paths that several sites of a Caddyfile
// mount, whether they hold several pairs.
type sharedDirectories map[string]bool

func directoriesOf(h httpcaddyfile.Helper) sharedDirectories {
	const key = siteTagPrefix + "directories"
	if h.State[key] == nil {
		h.State[key] = make(sharedDirectories)
	}
	return h.State[key].(sharedDirectories)
}

// picksByHost reports whether each site's hosts pick its own pair from the
// mount's directory, as from lego's. Such sites cannot share one mount.
func (d sharedDirectories) picksByHost(m Mount) bool {
	if len(m.Names)+len(m.Hosts) > 0 || m.Certificate+m.Key != "" || expand(&m.Path) != nil {
		return false
	}
	if _, known := d[m.Path]; !known {
		answer := make(chan bool, 1)
		go func() { answer <- layout.HasSeveralPairs(m.Path) }()
		select {
		case d[m.Path] = <-answer:
		case <-time.After(time.Second): // a volume that hangs must not hang a reload
			d[m.Path] = true // sharing only saves work
		}
	}
	return d[m.Path]
}
