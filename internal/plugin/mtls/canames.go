package mtls

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
)

const (
	// maxNameBytes keeps a certificate request within the 32 KiB that Java takes.
	maxNameBytes = 30 << 10

	// maxPickup is how long a handshake counts as about to read its policy's config. That
	// takes a few instructions, but a client that is asked for a second hello can put off the proof.
	maxPickup = time.Second
)

// caNames puts the mounted CAs into the certificate request of one policy.
//
// Go takes the names from the policy's tls.Config, and Caddy reads that field with no
// lock just after the policy has matched. So it is replaced only while no handshake is
// at that point. If one is, a copy of the policy that stands ahead of it takes its turn.
type caNames struct {
	check *Check
	// stale is set while the original may have old names. Otherwise the copy matches nothing.
	stale *atomic.Bool

	mu             sync.Mutex
	base           *tls.Config
	original, copy turn
}

// A turn is one of the two policies, and its last matcher.
type turn struct {
	*caNames
	policy *caddytls.ConnectionPolicy
	names  [sha256.Size]byte
	// matched has the handshakes that may be reading the policy's config, by their context.
	matched map[context.Context]pickup
}

type pickup struct {
	since time.Time
	stop  func() bool
}

// A standIn is the copy of a policy, and all that a handshake reads to pass that copy by. Caddy
// tries every policy in turn, so with thousands of sites the cache misses add up. A server
// therefore has its standIns side by side in one slice.
type standIn struct {
	stale atomic.Bool
	// matchers has room for the usual case of a policy that matches by server name.
	matchers [3]caddytls.ConnectionMatcher
	policy   caddytls.ConnectionPolicy
}

func (f *followedServer) newStandIn(server *caddyhttp.Server) *standIn {
	if len(f.spareStandIns) == 0 {
		f.spareStandIns = make([]standIn, len(server.TLSConnPolicies))
	}
	next := &f.spareStandIns[0]
	f.spareStandIns = f.spareStandIns[1:]
	return next
}

// whileStale is the copy's first matcher, so that most handshakes skip the copy's other matchers.
type whileStale struct{ stale *atomic.Bool }

func (w whileStale) Match(*tls.ClientHelloInfo) bool { return w.stale.Load() }

func (c *Check) nameCAs(s *standIn) error {
	n := &caNames{check: c, stale: &s.stale}
	s.policy = *c.policy
	s.policy.TLSConfig, s.policy.ALPN = new(tls.Config), nil // Caddy edits these as it starts
	n.original = turn{caNames: n, policy: c.policy, matched: make(map[context.Context]pickup)}
	n.copy = turn{caNames: n, policy: &s.policy, matched: make(map[context.Context]pickup)}
	own, err := private.Matchers(c.policy)
	if err != nil {
		return err
	}
	copied, _ := private.Matchers(&s.policy) // it is of the same type
	*copied = append(s.matchers[:0], whileStale{n.stale})
	*copied = append(*copied, *own...)
	*copied = append(*copied, &n.copy)
	*own = append(slices.Clip(*own), private.Observer{ConnectionMatcher: &n.original})
	// Caddy is ranging over the old slice, and so does not provision the copy.
	c.server.TLSConnPolicies = slices.Insert(slices.Clip(c.server.TLSConnPolicies), slices.Index(c.server.TLSConnPolicies, c.policy), &s.policy)

	c.subscribe(func(*mount.TrustState) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.stale.Store(len(n.original.matched) > 0) // if it is idle, its next handshake updates it
	})
	return nil
}

func fitsRequest(names [][]byte) bool {
	size := 0
	for _, name := range names {
		size += 2 + len(name)
	}
	return size <= maxNameBytes
}

// Match gives the policy the current names if it can. The original always matches,
// so that no handshake falls through to a policy that asks for no certificate.
func (t *turn) Match(hello *tls.ClientHelloInfo) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	var issuers trust.Issuers
	if j, err := t.check.current(""); err == nil {
		issuers = j.Trust().Issuers
	}
	t.stale.Store(!t.original.update(issuers))
	if t == &t.copy && (t.original.names == issuers.ID || !t.update(issuers)) {
		return false
	}
	if ctx := hello.Context(); ctx != nil && t.matched[ctx].stop == nil {
		t.matched[ctx] = pickup{time.Now(), context.AfterFunc(ctx, func() { t.leave(ctx) })}
	}
	return true
}

func (t *turn) leave(ctx context.Context) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if stop := t.matched[ctx].stop; stop != nil {
		stop()
		delete(t.matched, ctx)
	}
}

// update reports whether the policy has these names by now.
func (t *turn) update(issuers trust.Issuers) bool {
	if t.base == nil { // at the first handshake, all modules are done with it
		t.base, t.original.names, t.copy.names = t.original.policy.TLSConfig, [sha256.Size]byte{1}, [sha256.Size]byte{1}
	}
	if t.names == issuers.ID {
		return true
	}
	for ctx, handshake := range t.matched {
		if time.Since(handshake.since) < maxPickup {
			return false
		}
		handshake.stop()
		delete(t.matched, ctx)
	}
	config := t.base.Clone()
	config.ClientCAs = x509.NewCertPool()
	for _, name := range issuers.Names {
		// In these modes Go verifies nothing against the pool, and reads only the subjects.
		config.ClientCAs.AddCert(&x509.Certificate{Raw: name, RawSubject: name})
	}
	if !fitsRequest(issuers.Names) {
		config.ClientCAs = nil
	}
	// A client may take its time, so its handshake leaves as soon as it is known to have the config.
	config.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		t.leave(hello.Context())
		return t.base.GetCertificate(hello)
	}
	t.policy.TLSConfig, t.names = config, issuers.ID
	return true
}
