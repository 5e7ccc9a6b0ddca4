// Package store holds pairs in storage: the last good one of a mount, and the
// self-signed one that replicas share until a real one arrives.
//
// A stored value, version 1, is PEM: the chain, leaf first, and then the key as
// plain PKCS#8. Its key is certmount/v1/<purpose>/<id>.pem; see newStore for the id.
package store

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

const (
	// Timeout bounds each call to storage.
	Timeout = 5 * time.Second
	// retryInterval is the pause after storage has failed.
	retryInterval = 10 * time.Second
)

// Storage is the part of certmagic.Storage that is needed here.
type Storage interface {
	Load(ctx context.Context, key string) ([]byte, error)
	Store(ctx context.Context, key string, value []byte) error
	Lock(ctx context.Context, name string) error
	Unlock(ctx context.Context, name string) error
}

// A Store holds the pairs of one mount for one purpose. Storage never makes
// it fail: trouble is a warning, given once while it lasts.
type Store struct {
	storage Storage
	key     string
	names   []string
	warn    func(error)
	warned  []string
}

// newStore spells out the key. Its id is the SHA-256, in hex, of the JSON array of
// the path, certificate, key and password_file options followed by the sorted names.
func newStore(storage Storage, purpose string, o mount.PairOptions, warn func(error)) *Store {
	fields := append([]string{o.Path, o.Certificate, o.Key, o.PasswordFile}, slices.Sorted(slices.Values(o.GivenNames))...)
	id, _ := json.Marshal(fields) // strings always encode
	key := fmt.Sprintf("certmount/v1/%s/%x.pem", purpose, sha256.Sum256(id))
	return &Store{storage: storage, key: key, names: o.Names, warn: warn}
}

// load returns the stored pair if it is whole, valid and covers the names.
// It returns an error only if storage failed, not for a bad value.
func (s *Store) load(ctx context.Context) (*certfile.Pair, error) {
	value, err := Call(ctx, func(ctx context.Context) ([]byte, error) { return s.storage.Load(ctx, s.key) })
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, s.trouble(ctx, "loading", err)
	}
	pair, err := s.parse(value)
	if err != nil {
		_ = s.trouble(ctx, "ignoring", err)
	}
	return pair, nil
}

func (s *Store) parse(value []byte) (*certfile.Pair, error) {
	file := certfile.File{Name: s.key, Data: value}
	parsed := certfile.ParsePair(file, file, nil)
	if parsed.Fault != nil {
		return nil, errors.New(parsed.Fault.Cause)
	}
	if !certfile.InDate(parsed.Leaf, time.Now()) {
		return nil, errors.New("is expired or not yet valid")
	}
	for _, name := range s.names {
		if !certfile.Covers(parsed.Leaf, name) {
			return nil, fmt.Errorf("does not cover %s", name)
		}
	}
	return parsed.Pair, nil
}

func (s *Store) store(ctx context.Context, pair *certfile.Pair) error {
	value, err := pair.PEM()
	if err == nil {
		_, err = Call(ctx, func(ctx context.Context) ([]byte, error) { return nil, s.storage.Store(ctx, s.key, value) })
	}
	if err != nil {
		return s.trouble(ctx, "storing", err)
	}
	s.warned = nil
	return nil
}

// trouble warns once for each action, since the errors differ in detail from try to try.
func (s *Store) trouble(ctx context.Context, action string, err error) error {
	err = fmt.Errorf("%s %s: %w", action, s.key, err)
	if !slices.Contains(s.warned, action) && ctx.Err() == nil {
		s.warned = append(s.warned, action)
		s.warn(err)
	}
	return err
}

// Call waits for a call to storage also after ctx has ended, so that none is under
// way when Caddy cleans the storage up. But it waits no longer than Timeout, since
// file storage ignores its context.
func Call(ctx context.Context, call func(context.Context) ([]byte, error)) ([]byte, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	type result struct {
		value []byte
		err   error
	}
	done := make(chan result, 1)
	go func() {
		value, err := call(ctx)
		done <- result{value, err}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-time.After(Timeout):
		return nil, context.DeadlineExceeded
	}
}

// Sleep reports whether ctx is still live after d.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
