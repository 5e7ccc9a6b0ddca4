package store

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"time"

	"go.step.sm/crypto/x509util"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	lifetime    = 24 * time.Hour
	renewBefore = time.Hour
	// backdate lets a replica whose clock is behind accept the pair.
	backdate = 5 * time.Minute
	// syncInterval is how often the stored bootstrap pair is reloaded, so that replicas serve the same
	// pair.
	syncInterval = time.Minute
)

func fresh(pair *certfile.Pair) bool {
	return pair != nil && time.Until(pair.Leaf().NotAfter) > renewBefore
}

func (p *PairRecord) bootstrapNames() []string {
	if len(p.options.Names) > 0 {
		return p.options.Names
	}
	return p.options.Hosts
}

func (p *PairRecord) loadBootstrap(ctx context.Context) (*certfile.Pair, error) {
	return p.value("bootstrap").loadPair(ctx, p.bootstrapNames())
}

// initialBootstrap returns the stored bootstrap pair, or else a new pair. It stores nothing.
func (p *PairRecord) initialBootstrap(ctx context.Context) (*certfile.Pair, error) {
	if stored, _ := p.loadBootstrap(ctx); stored != nil { // any error has been logged
		return stored, nil
	}
	return selfSigned(p.bootstrapNames())
}

// shareBootstrap renews the mount's bootstrap pair before it expires, and keeps it equal to the stored
// pair. It returns when a real pair is served or ctx ends.
func (p *PairRecord) shareBootstrap(ctx context.Context) {
	m := p.mount
	for {
		newest := m.State().Newest
		if newest == nil || !newest.Bootstrap {
			return
		}
		own := newest.Pair
		pause := syncInterval
		pair, err := p.agree(ctx, own)
		if err != nil {
			pause = retryInterval
		}
		if pair == nil {
			pair = p.renew(own) // storage is failing, so the pair exists only in memory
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

// agree returns the stored pair unless it is missing or about to expire. In that case it stores own,
// renewed if necessary. It does so under storage's lock, so that only the first replica stores a pair.
func (p *PairRecord) agree(ctx context.Context, own *certfile.Pair) (*certfile.Pair, error) {
	if stored, err := p.loadBootstrap(ctx); err != nil || fresh(stored) {
		return stored, err
	}
	var pair *certfile.Pair
	err := p.value("bootstrap").update(ctx, func() (err error) {
		pair, err = p.loadBootstrap(ctx)
		if err != nil || fresh(pair) {
			return err
		}
		pair = p.renew(own)
		return p.value("bootstrap").storePair(ctx, pair)
	})
	return pair, err
}

// renew returns own, or a new pair if own expires within renewBefore.
func (p *PairRecord) renew(own *certfile.Pair) *certfile.Pair {
	if fresh(own) {
		return own
	}
	pair, err := selfSigned(p.bootstrapNames())
	if err != nil {
		p.keeper.warn(p.options.Path, err)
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
