package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/certmagic"
)

func init() {
	caddy.RegisterModule(unreliableStorage{})
	caddy.RegisterModule(unreliableRoute{})
}

const (
	answerDelay = 40 * time.Millisecond
	// lockDelay is long enough for a reload or a stop to come first.
	lockDelay = 300 * time.Millisecond
	// largeValue is low enough for the CRLs of a few CAs to pass it.
	largeValue = 2 << 10
)

var (
	errDown     = errors.New("storage is down")
	errTooLarge = errors.New("the value is too large")
	errLocked   = errors.New("the lock is taken")
)

// remote outlives each config, as the server behind a storage module does.
var remote = &remoteStorage{
	habit:   cmp.Or(os.Getenv("STORAGE_HABIT"), "works"),
	changed: make(chan struct{}),
	hanging: make(map[string]int),
	locks:   make(map[string]chan struct{}),
}

type remoteStorage struct {
	mu    sync.Mutex
	habit string
	// changed is closed when the habit changes, which releases the hanging calls.
	changed chan struct{}
	// hanging counts the calls that hang now, by key or lock.
	hanging map[string]int
	// locks has a channel for each held lock, which Unlock closes. File locks would
	// outlive a killed process, and so keep the next one from storing anything.
	locks map[string]chan struct{}
	// misuses lists what the plugin should never have done.
	misuses []string
}

func (r *remoteStorage) setHabit(habit string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if habit != r.habit {
		close(r.changed)
		r.habit, r.changed, r.hanging = habit, make(chan struct{}), make(map[string]int)
	}
}

// begin delays a call as the habit demands, whatever the call's context says. It
// returns the habit that decides the answer.
func (r *remoteStorage) begin(subject string) (habit string) {
	r.mu.Lock()
	habit, changed := r.habit, r.changed
	if habit == "hangs" {
		r.hanging[subject]++
		if r.hanging[subject] == 2 {
			r.misuses = append(r.misuses, "two calls hang at once for "+subject)
		}
	}
	r.mu.Unlock()

	switch habit {
	case "hangs":
		<-changed
	case "answers-late":
		time.Sleep(answerDelay)
	}
	return habit
}

// tryLock returns nil if it took the lock, or else a channel that the holder will close.
func (r *remoteStorage) tryLock(name string) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if released, held := r.locks[name]; held {
		return released
	}
	r.locks[name] = make(chan struct{})
	return nil
}

func (r *remoteStorage) unlock(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	released, held := r.locks[name]
	if !held {
		r.misuses = append(r.misuses, "Unlock was called without holding "+name)
		return
	}
	close(released)
	delete(r.locks, name)
}

// spin never returns, like a Lock that retries on every error of its context.
func (r *remoteStorage) spin(ctx context.Context, name string) {
	r.mu.Lock()
	r.misuses = append(r.misuses, "Lock spins on a cancelled context for "+name)
	r.mu.Unlock()
	for ctx.Err() != nil {
		continue
	}
}

// unreliableStorage is file storage that treats the plugin's keys and locks by a
// habit. A process starts with the habit in STORAGE_HABIT, and unreliableRoute
// changes it. Most habits are those of real storage modules:
//
//	works
//	fails               Every call returns an error.
//	hangs               Every call blocks until the habit changes.
//	answers-late        Every call takes a while.
//	locks-late          Lock takes a while, and succeeds also if its context has ended.
//	outage-as-missing   Like fails, but Load reports fs.ErrNotExist.
//	empty-when-missing  Load returns empty bytes beside fs.ErrNotExist.
//	stores-no-large     Store refuses a large value.
//	loads-no-large      Store takes a large value, and Load refuses it.
//	lock-spins          Lock takes a while, and loops for good if its context has ended.
//	lock-never-waits    Lock fails, as if another replica held it.
type unreliableStorage struct {
	certmagic.Storage `json:"-"`
}

func (unreliableStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.unreliable", New: func() caddy.Module { return new(unreliableStorage) }}
}

func (*unreliableStorage) UnmarshalCaddyfile(*caddyfile.Dispenser) error { return nil }

func (s *unreliableStorage) CertMagicStorage() (certmagic.Storage, error) {
	s.Storage = caddy.DefaultStorage
	return s, nil
}

func ofPlugin(name string) bool { return strings.Contains(name, "certmount") }

func isOutage(habit string) bool { return habit == "fails" || habit == "outage-as-missing" }

func (s *unreliableStorage) Load(ctx context.Context, key string) ([]byte, error) {
	if !ofPlugin(key) {
		return s.Storage.Load(ctx, key)
	}
	habit := remote.begin(key)
	value, err := s.Storage.Load(ctx, key)
	switch {
	case habit == "fails":
		return nil, errDown
	case habit == "outage-as-missing":
		return nil, fmt.Errorf("%w: %w", errDown, fs.ErrNotExist)
	case habit == "empty-when-missing" && errors.Is(err, fs.ErrNotExist):
		return []byte{}, err
	case habit == "loads-no-large" && len(value) > largeValue:
		return nil, errTooLarge
	}
	return value, err
}

func (s *unreliableStorage) Store(ctx context.Context, key string, value []byte) error {
	if !ofPlugin(key) {
		return s.Storage.Store(ctx, key, value)
	}
	switch habit := remote.begin(key); {
	case isOutage(habit):
		return errDown
	case habit == "stores-no-large" && len(value) > largeValue:
		return errTooLarge
	}
	return s.Storage.Store(ctx, key, value)
}

func (s *unreliableStorage) Delete(ctx context.Context, key string) error {
	if ofPlugin(key) && isOutage(remote.begin(key)) {
		return errDown
	}
	return s.Storage.Delete(ctx, key)
}

func (s *unreliableStorage) Lock(ctx context.Context, name string) error {
	if !ofPlugin(name) {
		return s.Storage.Lock(ctx, name)
	}
	switch habit := remote.begin("the lock " + name); {
	case isOutage(habit):
		return errDown
	case habit == "lock-never-waits":
		return errLocked
	case habit == "locks-late":
		time.Sleep(lockDelay)
	case habit == "lock-spins":
		time.Sleep(lockDelay)
		if ctx.Err() != nil {
			remote.spin(ctx, name)
		}
	}
	for {
		released := remote.tryLock(name)
		if released == nil {
			return nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Unlock frees the lock also when it fails, as if the lock had gone stale at once.
func (s *unreliableStorage) Unlock(ctx context.Context, name string) error {
	if !ofPlugin(name) {
		return s.Storage.Unlock(ctx, name)
	}
	habit := remote.begin("the unlock of " + name)
	remote.unlock(name)
	if isOutage(habit) {
		return errDown
	}
	return nil
}

// unreliableRoute sets the habit on POST. It answers with the number of held locks
// and the misuses so far.
type unreliableRoute struct{}

func (unreliableRoute) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.test_storage", New: func() caddy.Module { return new(unreliableRoute) }}
}

func (unreliableRoute) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: "/test/storage", Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method == http.MethodPost {
			remote.setHabit(r.FormValue("habit"))
		}
		remote.mu.Lock()
		defer remote.mu.Unlock()
		return json.NewEncoder(w).Encode(map[string]any{"locks": len(remote.locks), "misuses": remote.misuses})
	})}}
}

// Interface guard
var _ caddy.StorageConverter = (*unreliableStorage)(nil)
