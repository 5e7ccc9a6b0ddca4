package site

import (
	"sync"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// auditRecords holds what the auditor remembers about each mount. Each config passes the records on to
// the next, so that a reload logs nothing twice.
type auditRecords struct {
	mu      sync.Mutex
	byMount map[recordKey]*auditRecord
}

// A recordKey identifies a mount. It stays the same when a reload replaces the mount.
type recordKey struct {
	source mount.Key
	path   string
	// hosts tell apart the sites that pick their pairs from one directory.
	hosts string
}

type auditRecord struct {
	// reported is the fault that was logged last, and warned holds the warnings that were logged last.
	reported   string
	warned     []string
	rejections map[fault.Reason]uint64
	// adopted holds the hosts that depend on this mount although their sites have no tls_mount. Caddy
	// obtains no certificate for these hosts.
	adopted []string
}

func (record auditRecord) isBlank() bool {
	return record.reported == "" && len(record.warned)+len(record.rejections)+len(record.adopted) == 0
}

func recordKeyOf(m *mount.Mount) recordKey {
	o := m.Source().Options()
	key := recordKey{source: o.MountKey(), path: m.Path()}
	if !o.Glob && len(o.Hosts) > 0 {
		key.hosts = o.Hosts[0]
	}
	return key
}

// read returns a copy of a mount's record, which may be blank.
func (r *auditRecords) read(m *mount.Mount) auditRecord {
	r.mu.Lock()
	defer r.mu.Unlock()
	if record := r.byMount[recordKeyOf(m)]; record != nil {
		return *record
	}
	return auditRecord{}
}

func (r *auditRecords) write(m *mount.Mount, record auditRecord) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if record.isBlank() {
		delete(r.byMount, recordKeyOf(m))
	} else {
		r.byMount[recordKeyOf(m)] = &record
	}
}
