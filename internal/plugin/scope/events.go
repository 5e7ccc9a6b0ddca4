package scope

import (
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// maxQueuedEvents leaves room for one event from every directory of the largest glob.
const maxQueuedEvents = mount.MaxDirectories

var eventNames = map[status.Kind]string{
	status.Rotated:  "certmount_rotated",
	status.Rejected: "certmount_rejected",
	status.Removed:  "certmount_removed",
}

// outbox queues events for one goroutine, which emits them in order and holds no lock while it
// does. So an event handler may be slow, or call the admin API.
var outbox struct {
	sync.Mutex
	queue             []queuedEvent
	running, overflow bool
}

type queuedEvent struct {
	config *Config
	origin caddy.Context // of the module that opened the mount
	change status.Change
}

func emit(event queuedEvent) {
	outbox.Lock()
	defer outbox.Unlock()
	if len(outbox.queue) >= maxQueuedEvents {
		outbox.overflow = true
		return
	}
	outbox.queue = append(outbox.queue, event)
	if !outbox.running {
		outbox.running = true
		go drainOutbox()
	}
}

func drainOutbox() {
	for {
		outbox.Lock()
		batch, overflow := outbox.queue, outbox.overflow
		outbox.queue, outbox.running, outbox.overflow = nil, len(batch) > 0, false
		outbox.Unlock()
		if len(batch) == 0 {
			return
		}
		if overflow {
			ActiveLogger().Warn("events were dropped, because a handler is too slow")
		}
		for _, event := range batch {
			_ = panics.Catch(event.send) // a handler belongs to another module, and may panic
		}
	}
}

// send emits the event in the config that is running now. That may be a newer config than the one
// in which the event arose.
func (e queuedEvent) send() {
	if !e.config.awaitCommit() {
		return
	}
	active := caddy.ActiveContext()
	if app := eventsOf(active); app != nil { // without the app, nobody listens
		e.origin.Context = active.Context
		app.Emit(e.origin, eventNames[e.change.Kind], eventData(e.change.Status))
	}
}

// eventData is flat, so that each value has a placeholder {event.data.*}.
func eventData(s status.Status) map[string]any {
	data := map[string]any{
		"path": s.Path, "role": string(s.Role), "file": s.File,
		"state": string(s.State), "reason": string(s.Reason), "error": s.Error,
	}
	if served := s.Served; served != nil {
		data["not_after"] = served.NotAfter
		if s.Role != status.RoleTrust {
			data["serial"], data["sha256"], data["names"] = served.Serial, served.SHA256, served.Names
		}
	}
	return data
}
