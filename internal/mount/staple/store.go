package staple

import (
	"context"
	"crypto/tls"
	"encoding/pem"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"
)

// maxWait bounds how long storage that hangs can delay the end of a config.
const maxWait = 3 * time.Second

// A store keeps staples over a restart. It is only a cache: when storage fails
// the responder is asked, so errors are dropped.
type store struct {
	storage certmagic.Storage

	mu     sync.Mutex
	closed bool
	calls  sync.WaitGroup
}

// storageKey is the key under which CertMagic keeps the same chain's staple.
func storageKey(cert tls.Certificate) string {
	leaf := cert.Leaf
	names := slices.Clone(leaf.DNSNames)
	if leaf.Subject.CommonName != "" {
		names = slices.Insert(names, 0, leaf.Subject.CommonName)
	}
	for _, ip := range leaf.IPAddresses {
		names = append(names, ip.String())
	}
	names = append(names, leaf.EmailAddresses...)
	for _, uri := range leaf.URIs {
		names = append(names, uri.String())
	}
	var chain []byte
	for _, der := range cert.Certificate {
		chain = append(chain, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return certmagic.StorageKeys.OCSPStaple(&certmagic.Certificate{Names: names}, chain)
}

func (s *store) load(ctx context.Context, key string) (staple []byte) {
	s.call(ctx, func() { staple, _ = s.storage.Load(ctx, key) })
	return staple
}

func (s *store) save(ctx context.Context, key string, staple []byte) {
	s.call(ctx, func() { _ = s.storage.Store(ctx, key, staple) })
}

func (s *store) delete(ctx context.Context, key string) {
	s.call(ctx, func() { _ = s.storage.Delete(ctx, key) })
}

// call does nothing once the context has ended, since the storage may be gone.
func (s *store) call(ctx context.Context, do func()) {
	s.mu.Lock()
	if s.closed || ctx.Err() != nil {
		s.mu.Unlock()
		return
	}
	s.calls.Add(1)
	s.mu.Unlock()
	defer s.calls.Done()
	do()
}

func (s *store) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	done := make(chan struct{})
	go func() {
		s.calls.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(maxWait):
	}
}
