package private

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"golang.org/x/crypto/ocsp"
)

// behindMark ends the key of an entry that comes after Caddy's own.
const behindMark = "-"

// freshForever keeps CertMagic from asking a responder about our entries. It would
// post to the certificate's URL, with no timeout, on the goroutine that also renews.
var freshForever = &ocsp.Response{Status: ocsp.Good, ThisUpdate: time.Now(), NextUpdate: time.Now().AddDate(200, 0, 0)}

// noLeaf stands in for the leaf of an entry that has no certificate, or that is the only
// choice for its name. CertMagic needs a leaf in every entry, but reads it only to choose
// among several. noLeaf counts as expired, so maintenance passes over it.
var noLeaf = &x509.Certificate{SerialNumber: new(big.Int)}

var lastShelf atomic.Uint64

// A Shelf is the entries that one config has in the cache. Each entry is filed under one name.
type Shelf struct {
	cache *Cache
	// prefix begins the keys of the entries. template has it as its hash, by which the
	// config knows them as loaded. No entry is filed under that hash.
	prefix   string
	template certmagic.Certificate
	lastKey  uint64 // guarded by the cache's lock
}

// A Filing is a certificate to be filed.
type Filing struct {
	// Certificate is nil for an entry that only keeps a name from automatic HTTPS. It needs
	// a Leaf only if Caddy may select it by the leaf's fields, or add a rival later.
	Certificate *tls.Certificate
	Tags        []string
	// Behind puts it after Caddy's own certificates for the name, and not before them.
	Behind bool
}

// NewShelf returns an empty shelf, whose names the automatic HTTPS of an app leaves alone.
func (c *Cache) NewShelf(app *caddytls.TLS) (*Shelf, error) {
	s := &Shelf{cache: c, prefix: fmt.Sprintf("%s%d:", keyPrefix, lastShelf.Add(1))}
	hash, hashErr := field[string](&s.template, "hash")
	response, responseErr := field[*ocsp.Response](&s.template, "ocsp")
	loaded, loadedErr := field[map[string]string](app, "loaded")
	if err := errors.Join(hashErr, responseErr, loadedErr); err != nil {
		return nil, err
	}
	*hash, *response, (*loaded)[s.prefix] = s.prefix, freshForever, ""
	return s, nil
}

// File returns the write, for [Cache.Try], that replaces the shelf's entries for a name.
// CertMagic serves the first entry that fits, so their order is kept.
func (s *Shelf) File(name string, filings []Filing) func() {
	return func() {
		c := s.cache
		keys := (*c.index)[name]
		// While a config loads, the entries of the one that still runs stay ahead of it.
		at := slices.IndexFunc(keys, func(key string) bool {
			return s.has(key) || !strings.HasPrefix(key, keyPrefix) || strings.HasSuffix(key, behindMark)
		})
		if at < 0 {
			at = len(keys)
		}
		for _, key := range keys {
			if s.has(key) {
				delete(*c.entries, key)
				c.filed.Add(-1)
			}
		}
		keys = slices.DeleteFunc(keys, s.has)
		for _, f := range filings {
			if key := s.add(name, f); f.Behind {
				keys = append(keys, key)
			} else {
				keys = slices.Insert(keys, at, key)
				at++
			}
		}
		(*c.index)[name] = keys
		if len(keys) == 0 {
			delete(*c.index, name)
		}
		c.parseRivals(keys)
	}
}

// parseRivals gives the entries of one name their leaves, if CertMagic has a choice to make.
func (c *Cache) parseRivals(keys []string) {
	isRival := func(key string) bool {
		return !slices.EqualFunc((*c.entries)[key].Certificate.Certificate, (*c.entries)[keys[0]].Certificate.Certificate, bytes.Equal) ||
			!strings.HasPrefix(key, keyPrefix)
	}
	if len(keys) < 2 || !slices.ContainsFunc(keys, isRival) {
		return
	}
	for _, key := range keys {
		entry := (*c.entries)[key]
		entry.Certificate = *WithLeaf(&entry.Certificate)
		(*c.entries)[key] = entry
	}
}

// WithLeaf returns a certificate from the cache with its real leaf in place of a stand-in.
func WithLeaf(cert *tls.Certificate) *tls.Certificate {
	if cert.Leaf != noLeaf || len(cert.Certificate) == 0 {
		return cert
	}
	parsed := *cert
	parsed.Leaf, _ = x509.ParseCertificate(cert.Certificate[0]) // its mount has parsed it before
	return &parsed
}

func (s *Shelf) has(key string) bool { return strings.HasPrefix(key, s.prefix) }

func (s *Shelf) add(name string, f Filing) (key string) {
	entry := s.template
	entry.Names, entry.Tags = []string{name}, f.Tags
	if f.Certificate != nil {
		entry.Certificate = *f.Certificate
	}
	entry.Leaf = cmp.Or(entry.Leaf, noLeaf)
	s.lastKey++
	key = s.prefix + strconv.FormatUint(s.lastKey, 36)
	if f.Behind {
		key += behindMark
	}
	(*s.cache.entries)[key] = entry
	s.cache.filed.Add(1)
	return key
}

// Names returns those that the shelf has entries under.
func (s *Shelf) Names() (names []string) {
	// This never queues behind a writer, which may be waiting for good.
	if !acquire(s.cache.mu.TryRLock, 10*time.Second) {
		return nil
	}
	defer s.cache.mu.RUnlock()
	for key, entry := range *s.cache.entries {
		if s.has(key) {
			names = append(names, entry.Names...)
		}
	}
	return names
}
