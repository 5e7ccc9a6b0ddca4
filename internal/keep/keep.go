// Package keep holds pairs in storage: the last good one of a mount, and the
// self-signed one that replicas share until a real one arrives.
//
// A stored value, version 1, is PEM: the chain, leaf first, and then the key as
// plain PKCS#8. Its key is certmount/v1/<purpose>/<id>.pem; see New for the id.
package keep

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/reload"
)

const (
	// timeout bounds each call to storage.
	timeout = 5 * time.Second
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

// A Keeper stores the pairs of one mount for one purpose. Storage never makes
// it fail: trouble is a warning, given once while it lasts.
type Keeper struct {
	storage Storage
	key     string
	names   []string
	warn    func(error)
	warned  []string
}

// The purposes, as they stand in storage keys.
const (
	Persist   = "persist"
	Bootstrap = "bootstrap"
)

// New returns a keeper. The id is the SHA-256, in hex, of the JSON array of the
// path, certificate, key and password_file options followed by the sorted names.
func New(storage Storage, purpose string, mount reload.PairIdentity, warn func(error)) *Keeper {
	fields := append([]string{mount.Path, mount.Certificate, mount.Key, mount.PasswordFile}, slices.Sorted(slices.Values(mount.Names))...)
	id, _ := json.Marshal(fields) // strings always encode
	key := fmt.Sprintf("certmount/v1/%s/%x.pem", purpose, sha256.Sum256(id))
	return &Keeper{storage: storage, key: key, names: mount.Names, warn: warn}
}

// load returns the stored pair if it is whole, in date and covers the names.
// It returns an error only if storage failed, not for a bad value.
func (k *Keeper) load(ctx context.Context) (*certfile.Pair, error) {
	value, err := bounded(ctx, timeout, func(ctx context.Context) ([]byte, error) { return k.storage.Load(ctx, k.key) })
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, k.trouble(ctx, "loading", err)
	}
	pair, err := k.parse(value)
	if err != nil {
		_ = k.trouble(ctx, "ignoring", err)
	}
	return pair, nil
}

func (k *Keeper) parse(value []byte) (*certfile.Pair, error) {
	file := certfile.File{Name: k.key, Data: value}
	parsed := certfile.ParsePair(file, file, nil)
	if parsed.Fault != nil {
		return nil, errors.New(parsed.Fault.Cause)
	}
	if !certfile.InDate(parsed.Leaf, time.Now()) {
		return nil, errors.New("is expired or not yet valid")
	}
	for _, name := range k.names {
		if !certfile.Covers(parsed.Leaf, name) {
			return nil, fmt.Errorf("does not cover %s", name)
		}
	}
	return parsed.Pair, nil
}

func (k *Keeper) store(ctx context.Context, pair *certfile.Pair) error {
	value, err := pair.PEM()
	if err == nil {
		_, err = bounded(ctx, timeout, func(ctx context.Context) ([]byte, error) { return nil, k.storage.Store(ctx, k.key, value) })
	}
	if err != nil {
		return k.trouble(ctx, "storing", err)
	}
	k.warned = nil
	return nil
}

// trouble goes by the action, since errors differ in detail from try to try.
func (k *Keeper) trouble(ctx context.Context, action string, err error) error {
	err = fmt.Errorf("%s %s: %w", action, k.key, err)
	if !slices.Contains(k.warned, action) && ctx.Err() == nil {
		k.warned = append(k.warned, action)
		k.warn(err)
	}
	return err
}

// bounded stops waiting for a call that ignores its context, as file storage does.
func bounded(ctx context.Context, limit time.Duration, call func(context.Context) ([]byte, error)) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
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
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// sleep reports whether ctx is still live after d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
