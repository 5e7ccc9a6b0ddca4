package staple

import "sync"

// maxWorkers bounds the requests in flight to one responder.
const maxWorkers = 8

// pools has one worker pool for each responder, so that a responder that hangs
// holds up no other. The zero value is ready for use.
type pools struct {
	mu     sync.Mutex
	byHost map[string]*pool
}

type pool struct {
	jobs    []func()
	workers int
}

// submit never blocks.
func (ps *pools) submit(host string, job func()) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byHost == nil {
		ps.byHost = make(map[string]*pool)
	}
	p := ps.byHost[host]
	if p == nil {
		p = new(pool)
		ps.byHost[host] = p
	}
	p.jobs = append(p.jobs, job)
	if p.workers < maxWorkers {
		p.workers++
		go func() {
			for job := ps.next(host); job != nil; job = ps.next(host) {
				job()
			}
		}()
	}
}

// next returns a worker's next job, or nil when the worker is to end.
func (ps *pools) next(host string) (job func()) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.byHost[host]
	if len(p.jobs) == 0 {
		if p.workers--; p.workers == 0 {
			delete(ps.byHost, host)
		}
		return nil
	}
	job, p.jobs[0], p.jobs = p.jobs[0], nil, p.jobs[1:]
	return job
}
