// Package store saves in Caddy's storage what mounts need to make the same decisions after a restart. A
// storage failure never stops a mount. It is logged as a warning, once for as long as it lasts.
//
// Start with [Keeper.Run], which writes changes in the background. [PairRecord], [GlobRecord] and
// [TrustRecord] say what is stored for each kind of mount. A [Client] guards against storage that hangs.
//
// The keys of format 1 are certmount/v1/<purpose>/<id>.pem. For the purposes persist and bootstrap, the
// value is PEM: the chain, leaf first, and then the private key as unencrypted PKCS#8. All other values
// are public, and begin with a line that has their checksum. Large CRLs are stored under separate keys,
// which trustlarge.go describes.
package store

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// A value is one key in storage.
type value struct {
	keeper *Keeper
	// path is the mount's path, for warnings. purpose is the directory in the key, such as "chain".
	path, purpose string
	// name is the last element of the key.
	name string
}

// value returns the value for a purpose. Its id is the SHA-256 of a JSON array of path and fields.
func (k *Keeper) value(purpose, path string, fields ...string) value {
	text, _ := json.Marshal(append([]string{path}, fields...)) // strings always encode
	return value{k, path, purpose, fmt.Sprintf("%x.pem", sha256.Sum256(text))}
}

func (v value) key() string { return "certmount/v1/" + v.purpose + "/" + v.name }

// load returns nil if there is no value, and an error only if storage failed.
func (v value) load(ctx context.Context) ([]byte, error) {
	text, err := v.keeper.load(ctx, v.key())
	if err != nil {
		return nil, v.trouble(ctx, "loading", err)
	}
	return text, nil
}

func (v value) store(ctx context.Context, text []byte) error {
	if err := v.keeper.client.Store(ctx, v.key(), text); err != nil {
		return v.trouble(ctx, "storing", err)
	}
	v.keeper.warned.Delete("storing " + v.purpose)
	return nil
}

func (v value) delete(ctx context.Context) error {
	if err := v.keeper.client.Delete(ctx, v.key()); err != nil {
		return v.trouble(ctx, "deleting", err)
	}
	return nil
}

// header returns the first line of a public value. Its checksum covers both the key and the content.
func (v value) header(format string, body []byte) string {
	sum := sha256.New()
	sum.Write([]byte(v.key()))
	sum.Write(body)
	return fmt.Sprintf("certmount %s %x", format, sum.Sum(nil))
}

const (
	plainFormat = "1"
	// largeCRLsFormat is the format of a crls value that refers to large CRLs. Older releases, which
	// cannot follow the references, see a later format and leave the value alone.
	largeCRLsFormat = "2 large-crls"
)

var laterHeader = regexp.MustCompile(`^certmount ([2-9]|\d\d+) `)

// loadPublic returns nil for a value that is missing, damaged or copied from another key. A value from a
// later release is an error, so that it is not overwritten.
func (v value) loadPublic(ctx context.Context) ([]byte, error) {
	text, err := v.load(ctx)
	header, body, _ := bytes.Cut(text, []byte("\n"))
	format := plainFormat
	if bytes.HasPrefix(header, []byte("certmount "+largeCRLsFormat+" ")) {
		format = largeCRLsFormat
	}
	switch {
	case text == nil:
		return nil, err
	case format == plainFormat && laterHeader.Match(header):
		return nil, v.trouble(ctx, "ignoring", errors.New("is from a later release"))
	case string(header) != v.header(format, body):
		_ = v.trouble(ctx, "ignoring", errors.New("is damaged, or was not stored under this key"))
		return nil, nil
	}
	return body, nil
}

func (v value) storePublic(ctx context.Context, body []byte) error {
	return v.storeInFormat(ctx, plainFormat, body)
}

func (v value) storeInFormat(ctx context.Context, format string, body []byte) error {
	return v.store(ctx, append([]byte(v.header(format, body)+"\n"), body...))
}

// loadPair returns the stored pair if it parses, is within its validity period and covers the names.
// Otherwise it returns nil.
func (v value) loadPair(ctx context.Context, names []string) (*certfile.Pair, error) {
	text, err := v.load(ctx)
	if text == nil {
		return nil, err
	}
	file := certfile.File{Name: v.key(), Data: text}
	switch parsed := certfile.ParsePair(file, file, nil); {
	case parsed.Fault != nil:
		err = errors.New(parsed.Fault.Cause)
	case !certfile.InDate(parsed.Leaf, time.Now()):
		err = errors.New("is expired or not yet valid")
	case !policy.CoverageOf(parsed.Leaf).CoversAll(names):
		err = fmt.Errorf("does not cover %s", policy.Abridge(names))
	default:
		return parsed.Pair, nil
	}
	_ = v.trouble(ctx, "ignoring", err)
	return nil, nil
}

func (v value) storePair(ctx context.Context, pair *certfile.Pair) error {
	text, err := pair.PEM()
	if err != nil {
		return v.trouble(ctx, "storing", err)
	}
	return v.store(ctx, text)
}

// trouble adds the action and the key to err, logs a warning, and returns the error. It warns only once
// for each action and purpose, since the errors differ in detail between tries, and failing storage
// fails for every mount. An ignored value gets one warning for each key.
func (v value) trouble(ctx context.Context, action string, err error) error {
	err = fmt.Errorf("%s %s: %w", action, v.key(), err)
	kind := action + " " + v.purpose
	if action == "ignoring" {
		kind = v.key()
	}
	if ctx.Err() == nil {
		if _, warned := v.keeper.warned.LoadOrStore(kind, true); !warned {
			v.keeper.warn(v.path, err)
		}
	}
	return err
}

// update runs a load and a store of the value under storage's lock.
func (v value) update(ctx context.Context, loadAndStore func() error) (err error) {
	if lockErr := v.keeper.client.withLock(ctx, v.key(), func() { err = loadAndStore() }); lockErr != nil {
		return v.trouble(ctx, "locking", lockErr)
	}
	return err
}

// Sleep waits for d. It returns false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
