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

// behindMark ends the key of an entry that is placed after Caddy's own certificates.
const behindMark = "-"

// freshForever keeps CertMagic from asking a responder about our entries. It would
// post to the certificate's URL, with no timeout, on the goroutine that also renews.
var freshForever = &ocsp.Response{Status: ocsp.Good, ThisUpdate: time.Now(), NextUpdate: time.Now().AddDate(200, 0, 0)}

// noLeaf stands in for the leaf of an entry that has no certificate, or that is the only
// choice for its name. CertMagic needs a leaf in every entry, but reads it only to choose
// among several. noLeaf counts as expired, so maintenance passes over it.
var noLeaf = &x509.Certificate{SerialNumber: new(big.Int)}

var lastEntrySet atomic.Uint64

// An EntrySet holds one config's entries in the cache. Each entry is indexed under exactly one name.
type EntrySet struct {
	cache *Cache
	// prefix begins the key of every entry in the set. It is also the hash in template, and the TLS app
	// lists that hash as loaded, so automatic HTTPS skips the entries' names. No entry has prefix alone as
	// its key, so Caddy's eviction by hash removes nothing.
	prefix   string
	template certmagic.Certificate
	lastKey  uint64 // guarded by the cache's lock
}

// An EntrySpec describes an entry to add to the cache.
type EntrySpec struct {
	// Certificate is nil for an entry that only keeps a name from automatic HTTPS. It needs
	// a Leaf only if Caddy may select it by the leaf's fields, or add a rival later.
	Certificate *tls.Certificate
	Tags        []string
	// Behind places the entry after Caddy's own certificates for the name, instead of before them.
	Behind bool
}

// NewEntrySet returns an empty set. The automatic HTTPS of app obtains no certificate for the names in
// the set.
func (c *Cache) NewEntrySet(app *caddytls.TLS) (*EntrySet, error) {
	s := &EntrySet{cache: c, prefix: fmt.Sprintf("%s%d:", keyPrefix, lastEntrySet.Add(1))}
	hash, hashErr := field[string](&s.template, "hash")
	response, responseErr := field[*ocsp.Response](&s.template, "ocsp")
	loaded, loadedErr := field[map[string]string](app, "loaded")
	if err := errors.Join(hashErr, responseErr, loadedErr); err != nil {
		return nil, err
	}
	*hash, *response, (*loaded)[s.prefix] = s.prefix, freshForever, ""
	return s, nil
}

// Replace returns a function that replaces the set's entries for a name. Pass the function to
// [Cache.Try]. CertMagic serves the first entry that fits, so the order of specs is kept.
func (s *EntrySet) Replace(name string, specs []EntrySpec) func() {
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
		for _, spec := range specs {
			if key := s.add(name, spec); spec.Behind {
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

func (s *EntrySet) has(key string) bool { return strings.HasPrefix(key, s.prefix) }

func (s *EntrySet) add(name string, spec EntrySpec) (key string) {
	entry := s.template
	entry.Names, entry.Tags = []string{name}, spec.Tags
	if spec.Certificate != nil {
		entry.Certificate = *spec.Certificate
	}
	entry.Leaf = cmp.Or(entry.Leaf, noLeaf)
	s.lastKey++
	key = s.prefix + strconv.FormatUint(s.lastKey, 36)
	if spec.Behind {
		key += behindMark
	}
	(*s.cache.entries)[key] = entry
	s.cache.filed.Add(1)
	return key
}

// Names returns the names for which the set has entries.
func (s *EntrySet) Names() (names []string) {
	// Do not queue behind a writer, which may be blocked forever.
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
