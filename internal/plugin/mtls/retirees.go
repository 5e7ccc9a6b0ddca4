package mtls

import (
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// retireGrace covers the moment after a reload in which the old listeners still accept.
const retireGrace = time.Second

// A retiree is a module of a config that has been replaced. Its connections keep its rule
// where no module takes its place, so its mounts are followed until they have closed.
type retiree struct {
	since time.Time
	// server and check may be nil.
	server  *followedServer
	check   *Check
	release func()
}

// retire calls release once no connection of the server is open, and none is held by the check.
func (s *sweeps) retire(config *scope.Config, server *caddyhttp.Server, check *Check, release func()) {
	if !config.IsCommitted() && config.First { // such as caddy validate
		release()
		return
	}
	s.mu.Lock()
	s.retirees = append(s.retirees, retiree{time.Now(), scope.Value[servers](config).followed[server], check, release})
	s.mu.Unlock()
	s.wake()
}

func (s *sweeps) releaseRetirees(inUse map[*Check]bool) {
	s.mu.Lock()
	retirees := s.retirees
	s.retirees = nil
	s.mu.Unlock()

	var kept []retiree
	for _, r := range retirees {
		age := time.Since(r.since)
		if age >= retireGrace && !inUse[r.check] && (r.server == nil || r.server.open.Load() == 0) {
			r.release()
			continue
		}
		kept = append(kept, r)
		// A stream may last for days, so the older a retiree is, the less often it is looked at.
		s.wakeAt(time.Now().Add(max(retireGrace, age/4)))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retirees = append(s.retirees, kept...)
}
