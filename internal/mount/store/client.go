package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"syscall"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/panics"
)

const (
	// Timeout bounds each call to storage.
	Timeout = 5 * time.Second
	// maxHanging limits the calls to one storage that have timed out and not returned. Each such call
	// may hold a thread forever.
	maxHanging = 512
)

var (
	errKeyHangs     = fmt.Errorf("an earlier call for this key has not returned: %w", context.DeadlineExceeded)
	errStorageHangs = fmt.Errorf("%d earlier calls have not returned: %w", maxHanging, context.DeadlineExceeded)
)

// Storage is the part of certmagic.Storage that is needed here.
type Storage interface {
	Load(ctx context.Context, key string) ([]byte, error)
	Store(ctx context.Context, key string, value []byte) error
	Delete(ctx context.Context, key string) error
	Lock(ctx context.Context, name string) error
	Unlock(ctx context.Context, name string) error
}

// A Client calls a storage module, which may hang, ignore its context or panic.
//
// It makes one call at a time for each key, even across configs. So hanging calls do not pile up, and a
// delayed write cannot overwrite a later write.
type Client struct {
	storage Storage
	calls   *calls
}

// calls tracks the calls in progress on one storage.
type calls struct {
	mu    sync.Mutex
	byKey map[string]*call
	// hanging counts the calls that nobody waits for any more.
	hanging int
}

type call struct {
	done    chan struct{} // closed once value and err are set
	value   []byte
	err     error
	hanging bool // guarded by calls.mu
}

// callsByStorage has the *calls of each storage, by its name. Every config load makes
// a new module, so the module itself cannot be the key.
var callsByStorage sync.Map

// NewClient returns a client of a storage module.
func NewClient(storage Storage) Client {
	name := fmt.Sprintf("%T", storage)
	if named, ok := storage.(fmt.Stringer); ok {
		name += named.String()
	}
	shared, _ := callsByStorage.LoadOrStore(name, &calls{byKey: make(map[string]*call)})
	return Client{storage, shared.(*calls)}
}

// Load returns nil, and no error, if the key has no value.
func (c Client) Load(ctx context.Context, key string) ([]byte, error) {
	value, err := c.call(ctx, key, func(ctx context.Context) ([]byte, error) { return c.storage.Load(ctx, key) })
	switch {
	case isAbsent(err):
		return nil, nil // some modules return empty bytes along with this error
	case err != nil:
		return nil, err
	case value == nil:
		return []byte{}, nil
	}
	return value, nil
}

// Store writes a value.
func (c Client) Store(ctx context.Context, key string, value []byte) error {
	_, err := c.call(ctx, key, func(ctx context.Context) ([]byte, error) { return nil, c.storage.Store(ctx, key, value) })
	return err
}

// Delete removes a value, if there is one.
func (c Client) Delete(ctx context.Context, key string) error {
	_, err := c.call(ctx, key, func(ctx context.Context) ([]byte, error) { return nil, c.storage.Delete(ctx, key) })
	if isAbsent(err) {
		return nil
	}
	return err
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// call runs f and waits for it even after ctx is cancelled, so that no call is in progress when Caddy
// cleans up the module. It stops waiting at Timeout or at ctx's deadline, since file storage ignores its
// context.
func (c Client) call(ctx context.Context, key string, f func(context.Context) ([]byte, error)) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, Timeout)
	defer cancel()
	own, err := c.calls.begin(ctx, key)
	if err != nil {
		return nil, err
	}
	go func() {
		defer c.calls.end(key, own)
		own.err = panics.Try(func() (err error) {
			own.value, err = f(ctx)
			return err
		})
	}()
	deadline, _ := ctx.Deadline()
	select {
	case <-own.done:
		return own.value, own.err
	case <-time.After(time.Until(deadline)):
		c.calls.abandon(key, own)
		return nil, context.DeadlineExceeded
	}
}

// begin waits until no other call is using the key. It fails at once if the call that is using the key
// hangs.
func (c *calls) begin(ctx context.Context, key string) (*call, error) {
	own := &call{done: make(chan struct{})}
	for ctx.Err() == nil {
		earlier, err := c.claim(key, own)
		if earlier == nil {
			return own, err
		}
		select {
		case <-earlier.done:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}

// claim gives the key to own. If another call is using the key and does not hang, claim returns that
// call to wait for.
func (c *calls) claim(key string, own *call) (earlier *call, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	earlier = c.byKey[key]
	switch {
	case c.hanging >= maxHanging:
		return nil, errStorageHangs
	case earlier == nil:
		c.byKey[key] = own
	case earlier.hanging:
		return nil, errKeyHangs
	}
	return earlier, nil
}

func (c *calls) abandon(key string, own *call) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byKey[key] == own {
		own.hanging = true
		c.hanging++
	}
}

func (c *calls) end(key string, own *call) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if own.hanging {
		c.hanging--
	}
	delete(c.byKey, key)
	close(own.done)
}
