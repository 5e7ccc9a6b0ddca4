package store

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"strings"
	"time"

	"go.step.sm/crypto/x509util"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	lifetime    = 24 * time.Hour
	renewBefore = time.Hour
	// backdate lets a replica whose clock is behind accept the pair.
	backdate = 5 * time.Minute
	// lockTimeout outlasts the lock of a replica that died holding it.
	lockTimeout = 30 * time.Second
	// syncInterval is how soon replicas agree again after storage was changed.
	syncInterval = time.Minute
)

func fresh(pair *certfile.Pair) bool {
	return pair != nil && time.Until(pair.Leaf().NotAfter) > renewBefore
}

// initial returns the stored bootstrap pair, or else a new one. It stores nothing.
func (s *Store) initial(ctx context.Context) (*certfile.Pair, error) {
	if stored, _ := s.load(ctx); stored != nil { // it has warned
		return stored, nil
	}
	return selfSigned(s.names)
}

// share keeps the mount's bootstrap pair fresh and the same as the stored one, until
// a real pair is served or ctx ends.
func (s *Store) share(ctx context.Context, m *mount.Pair) {
	for {
		own, bootstrap := m.Served()
		if !bootstrap {
			return
		}
		pause := syncInterval
		pair, err := s.agree(ctx, own)
		if err != nil {
			pause = retryInterval
		}
		if pair == nil {
			pair = s.renew(own) // without storage, it lives in memory
		}
		if ctx.Err() != nil {
			return
		}
		if !pair.Equal(own) {
			m.SetBootstrap(pair)
		}
		if fresh(pair) {
			pause = min(pause, time.Until(pair.Leaf().NotAfter)-renewBefore)
		}
		if !Sleep(ctx, pause) {
			return
		}
	}
}

// agree returns the stored pair if it is fresh. Otherwise it stores one, under
// the lock, so that only the first replica to get there does.
func (s *Store) agree(ctx context.Context, own *certfile.Pair) (*certfile.Pair, error) {
	if stored, err := s.load(ctx); err != nil || fresh(stored) {
		return stored, err
	}
	unlock, err := s.lock(ctx)
	if err != nil {
		return nil, s.trouble(ctx, "locking", err)
	}
	defer unlock()
	if stored, err := s.load(ctx); err != nil || fresh(stored) {
		return stored, err
	}
	pair := s.renew(own)
	return pair, s.store(ctx, pair)
}

func (s *Store) lock(ctx context.Context) (unlock func(), err error) {
	name := strings.ReplaceAll(s.key, "/", "_")
	// Some modules keep a lock alive for as long as its context lives.
	held, release := context.WithCancel(context.WithoutCancel(ctx))
	granted := make(chan error, 1)
	go func() { granted <- s.storage.Lock(held, name) }()
	unlock = func() {
		defer release()
		_, _ = Call(context.WithoutCancel(ctx), func(ctx context.Context) ([]byte, error) {
			return nil, s.storage.Unlock(ctx, name) // failing that, it goes stale
		})
	}

	select {
	case err = <-granted:
		if err != nil {
			release()
		}
		return unlock, err
	case <-time.After(lockTimeout):
		err = context.DeadlineExceeded
	case <-ctx.Done():
		err = ctx.Err()
	}
	release()
	go func() {
		if <-granted == nil {
			unlock()
		}
	}()
	return nil, err
}

// renew replaces a pair that is in its last hour.
func (s *Store) renew(own *certfile.Pair) *certfile.Pair {
	if fresh(own) {
		return own
	}
	pair, err := selfSigned(s.names)
	if err != nil {
		s.warn(err)
		return own
	}
	return pair
}

func selfSigned(names []string) (*certfile.Pair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, fmt.Errorf("making a bootstrap key: %w", err)
	}
	start := time.Now().Add(-backdate)
	template := &x509.Certificate{
		Subject:     pkix.Name{Organization: []string{"certmount bootstrap"}},
		NotBefore:   start,
		NotAfter:    start.Add(lifetime),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	template.DNSNames, template.IPAddresses, template.EmailAddresses, template.URIs = x509util.SplitSANs(names)
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, fmt.Errorf("making a bootstrap certificate: %w", err)
	}
	cert, err := x509.ParseCertificate(der)
	if err != nil {
		return nil, fmt.Errorf("making a bootstrap certificate: %w", err)
	}
	return certfile.NewPair(key, cert), nil
}
