// Package staple fetches OCSP staples in the background, so that no swap waits
// for a responder.
package staple

import (
	"context"
	"crypto/tls"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/certfile"
)

// workers bounds the requests to one responder. One that hangs holds up no other.
const workers = 8

// pauses lie between tries: a responder may not know a new certificate yet.
// After the last, CertMagic's hourly pass takes over.
var pauses = [...]time.Duration{2 * time.Second, 10 * time.Second, time.Minute}

// A Job asks for the staple of a certificate that names a responder.
type Job struct {
	Certificate tls.Certificate
	// Wanted reports whether the certificate is still being served.
	Wanted func() bool
	Done   func(stapled certmagic.Certificate)

	tries int
}

// A Queue runs jobs from when it is started until its context ends.
type Queue struct {
	ctx     context.Context
	storage certmagic.Storage
	logger  *zap.Logger

	mu         sync.Mutex
	responders map[string]*responder
	started    bool
}

type responder struct {
	jobs    []Job
	workers int
}

// NewQueue returns a queue that keeps staples in storage, as CertMagic does.
func NewQueue(ctx context.Context, storage certmagic.Storage, logger *zap.Logger) *Queue {
	return &Queue{ctx: ctx, storage: storage, logger: logger, responders: make(map[string]*responder)}
}

// Add never blocks.
func (q *Queue) Add(job Job) {
	host := job.Certificate.Leaf.OCSPServer[0]
	if u, err := url.Parse(host); err == nil {
		host = u.Host
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.responders[host] == nil {
		q.responders[host] = new(responder)
	}
	q.responders[host].jobs = append(q.responders[host].jobs, job)
	q.hire(host)
}

// Start lets the jobs run.
func (q *Queue) Start() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.started = true
	for host := range q.responders {
		q.hire(host)
	}
}

func (q *Queue) hire(host string) {
	if !q.started {
		return
	}
	r := q.responders[host]
	for range min(len(r.jobs), workers-r.workers) {
		r.workers++
		go func() {
			for job, ok := q.next(host); ok; job, ok = q.next(host) {
				q.run(job)
			}
		}()
	}
}

func (q *Queue) next(host string) (job Job, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	r := q.responders[host]
	if len(r.jobs) == 0 {
		if r.workers--; r.workers == 0 {
			delete(q.responders, host)
		}
		return job, false
	}
	job, r.jobs[0], r.jobs = r.jobs[0], Job{}, r.jobs[1:]
	return job, true
}

func (q *Queue) run(job Job) {
	if q.ctx.Err() != nil || !job.Wanted() {
		return
	}
	logger := zap.NewNop()
	if job.tries == len(pauses) {
		logger = q.logger // CertMagic only logs why it failed
	}
	if stapled, ok := q.fetch(job.Certificate, logger); ok {
		job.Done(stapled)
	} else if job.tries < len(pauses) {
		job.tries++
		time.AfterFunc(pauses[job.tries-1], func() { q.Add(job) })
	}
}

// fetch has CertMagic staple the certificate on its way into a scratch cache.
func (q *Queue) fetch(cert tls.Certificate, logger *zap.Logger) (certmagic.Certificate, bool) {
	var config *certmagic.Config
	scratch := certmagic.NewCache(certmagic.CacheOptions{
		GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return config, nil },
		Logger:           zap.NewNop(),
	})
	defer scratch.Stop()
	config = certmagic.New(scratch, certmagic.Config{
		Storage: q.storage,
		Logger:  logger,
		Issuers: []certmagic.Issuer{},
		// Only with a proxy function does CertMagic's client have a timeout. It
		// is made anew for each request, so its connection must not stay open.
		OCSP: certmagic.OCSPConfig{HTTPProxy: func(req *http.Request) (*url.URL, error) {
			req.Close = true
			return http.ProxyFromEnvironment(req)
		}},
	})
	if _, err := config.CacheUnmanagedTLSCertificate(q.ctx, cert, nil); err != nil {
		return certmagic.Certificate{}, false
	}
	for _, stapled := range scratch.AllMatchingCertificates(certfile.Names(cert.Leaf)[0]) {
		if stapled.OCSPStaple != nil {
			return stapled, true
		}
	}
	return certmagic.Certificate{}, false
}
