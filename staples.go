package certmount

import (
	"context"
	"crypto/x509"
	"sync"

	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/staple"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A stapler fetches the OCSP staples of one config's mounts. The mounts hold the
// results, which therefore outlive a reload.
type stapler struct {
	fetcher *staple.Fetcher // nil if stapling is off

	mu       sync.Mutex
	followed map[*mount.Pair]followedPair
}

type followedPair struct {
	pair *certfile.Pair
	stop func()
}

// keepStapled returns when ctx has ended and no call to storage is under way.
func keepStapled(ctx context.Context, sources []*source, storage certmagic.Storage, logger *zap.Logger, off bool) {
	s := &stapler{followed: make(map[*mount.Pair]followedPair)}
	if !off {
		s.fetcher = staple.NewFetcher(ctx, storage, func(cert *x509.Certificate, err error) {
			logger.Warn("stapling OCSP", zap.String("serial", cert.SerialNumber.Text(16)), zap.String("error", fault.Printable(err.Error())))
		})
		defer s.fetcher.Wait()
	}
	for _, source := range sources {
		cancel, _ := source.Subscribe(s.follow)
		defer cancel()
	}
	<-ctx.Done()
}

// follow is a mount.Subscriber.
func (s *stapler) follow(m *mount.Pair, next *mount.Served) *fault.Fault {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last, ok := s.followed[m]; ok {
		if next != nil && next.Pair == last.pair {
			return nil
		}
		last.stop()
		delete(s.followed, m)
	}
	switch {
	case next == nil || len(next.Pair.Leaf().OCSPServer) == 0:
	case s.fetcher != nil:
		s.followed[m] = followedPair{next.Pair, s.fetcher.Follow(next.Pair.TLS, next.OCSP, func(r staple.Result) { m.SetOCSP(next.Pair, r) })}
	case next.OCSP.Staple != nil || next.OCSP.Revoked: // from an earlier config
		go m.SetOCSP(next.Pair, staple.Result{})
	}
	return nil
}
