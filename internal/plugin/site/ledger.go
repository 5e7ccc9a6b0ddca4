package site

import (
	"sync"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A ledger has what has been found of each mount. Configs hand it on.
type ledger struct {
	mu    sync.Mutex
	pages map[pageKey]*page
}

// A pageKey is the same for a mount and the one that inherits from it.
type pageKey struct {
	source mount.Key
	path   string
	// hosts tell apart the sites that pick their pairs from one directory.
	hosts string
}

type page struct {
	// reported is the last fault, and warned the warnings, that were logged.
	reported   string
	warned     []string
	rejections map[fault.Reason]uint64
	// adopted are the hosts of sites with no mount that Caddy leaves to this mount.
	adopted []string
}

func (p page) isBlank() bool {
	return p.reported == "" && len(p.warned)+len(p.rejections)+len(p.adopted) == 0
}

func pageKeyOf(m *mount.Mount) pageKey {
	o := m.Source().Options()
	key := pageKey{source: o.MountKey(), path: m.Path()}
	if !o.Glob && len(o.Hosts) > 0 {
		key.hosts = o.Hosts[0]
	}
	return key
}

// read returns a copy of a mount's page, which may be blank.
func (l *ledger) read(m *mount.Mount) page {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p := l.pages[pageKeyOf(m)]; p != nil {
		return *p
	}
	return page{}
}

func (l *ledger) write(m *mount.Mount, p page) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p.isBlank() {
		delete(l.pages, pageKeyOf(m))
	} else {
		l.pages[pageKeyOf(m)] = &p
	}
}
