package mtls

import (
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// retireGrace covers the moment after a reload in which the old listeners still accept.
const retireGrace = time.Second

// A retiree is a module of a config that has been replaced. If no new module takes its place, its
// open connections are still verified by its rules. So its mounts are followed until those
// connections have closed.
type retiree struct {
	since time.Time
	// server and check may be nil.
	server  *followedServer
	check   *Check
	release func()
}

// retire calls release once the server has no open connection, and the check holds no connection.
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
		hasNoClients := r.server == nil || r.server.open.Load() == 0
		if age >= retireGrace && !inUse[r.check] && hasNoClients {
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
