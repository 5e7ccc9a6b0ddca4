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

	"github.com/caddyserver/caddy/v2/modules/caddytls"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/private"
)

const (
	// maxNameBytes keeps a certificate request within the 32 KiB that Java takes.
	maxNameBytes = 30 << 10

	// maxPickup is how long after matching a policy a handshake may still be about to read that
	// policy's config. The read follows within a few instructions. But we only learn of it in
	// GetCertificate, which a client can put off if it is asked for a second hello.
	maxPickup = time.Second
)

// caNames puts the names of the mounted CAs into the certificate request of one connection policy.
//
// Go takes the names from the policy's TLSConfig. Caddy reads that field without a lock, just after
// the policy has matched. So the field is replaced only while no handshake is between the match and
// that read. While it cannot be replaced, new handshakes use a copy of the policy, which stands
// just ahead of the original and has the new names.
type caNames struct {
	check *Check
	// stale is set while the original may have old names. Otherwise the copy matches nothing.
	stale *atomic.Bool

	mu             sync.Mutex
	base           *tls.Config
	original, copy turn
}

// A turn is either the original policy or its copy. It is also that policy's last matcher.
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

// whileStale is the copy's first matcher, so that most handshakes skip the copy's other matchers.
type whileStale struct{ stale *atomic.Bool }

func (w whileStale) Match(*tls.ClientHelloInfo) bool { return w.stale.Load() }

func (c *Check) nameCAs(slots *policySlots) error {
	s := slots.take(len(c.server.TLSConnPolicies))
	n := &caNames{check: c, stale: &s.stale}
	s.copy = *c.policy
	s.copy.TLSConfig, s.copy.ALPN = new(tls.Config), nil // Caddy edits these as it starts
	n.original = turn{caNames: n, policy: c.policy, matched: make(map[context.Context]pickup)}
	n.copy = turn{caNames: n, policy: &s.copy, matched: make(map[context.Context]pickup)}
	own, err := private.Matchers(c.policy)
	if err != nil {
		return err
	}
	copied, _ := private.Matchers(&s.copy) // this cannot fail if the first call did not
	matchers := slots.moveServerName(s, *own)
	*copied = append(s.copyMatchers[:0], whileStale{n.stale})
	*copied = append(*copied, matchers...)
	*copied = append(*copied, &n.copy)
	*own = append(s.originalMatchers[:0], matchers...)
	*own = append(*own, private.Observer{ConnectionMatcher: &n.original})
	// Caddy is ranging over the old slice, and so does not provision the copy.
	c.server.TLSConnPolicies = slices.Insert(slices.Clip(c.server.TLSConnPolicies), slices.Index(c.server.TLSConnPolicies, c.policy), &s.copy)

	c.subscribe(func(*mount.TrustState) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.stale.Store(len(n.original.matched) > 0) // an idle original is updated by its next handshake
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

// update gives the policy the names, unless a handshake may be reading its config. It reports
// whether the policy has the names.
func (t *turn) update(issuers trust.Issuers) bool {
	if t.base == nil { // by the first handshake, no module edits TLSConfig any more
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
	// A client may take its time, so remove its handshake from matched as soon as it has the config.
	config.GetCertificate = func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		t.leave(hello.Context())
		return t.base.GetCertificate(hello)
	}
	t.policy.TLSConfig, t.names = config, issuers.ID
	return true
}
