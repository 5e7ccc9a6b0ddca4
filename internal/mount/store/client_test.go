package store

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

var errDown = errors.New("storage is down")

// A stub is a storage that answers every call but Unlock with one function.
type stub struct {
	answer         func() ([]byte, error)
	calls, unlocks atomic.Int32
}

// String keeps the calls of one stub apart from those of any other.
func (s *stub) String() string { return fmt.Sprintf("%p", s) }

func (s *stub) Load(context.Context, string) ([]byte, error) {
	s.calls.Add(1)
	return s.answer()
}

func (s *stub) Store(ctx context.Context, key string, _ []byte) error { return s.Delete(ctx, key) }
func (s *stub) Lock(ctx context.Context, name string) error           { return s.Delete(ctx, name) }

func (s *stub) Delete(ctx context.Context, key string) error {
	_, err := s.Load(ctx, key)
	return err
}

func (s *stub) Unlock(context.Context, string) error {
	s.unlocks.Add(1)
	return nil
}

func answering(value []byte, err error) *stub {
	return &stub{answer: func() ([]byte, error) { return value, err }}
}

// hanging returns a storage whose calls succeed once release has been called.
func hanging() (storage *stub, release func()) {
	released := make(chan struct{})
	storage = &stub{answer: func() ([]byte, error) {
		<-released
		return nil, nil
	}}
	return storage, sync.OnceFunc(func() {
		close(released)
		synctest.Wait()
	})
}

func TestLoadTellsAnEmptyValueFromAnAbsentOne(t *testing.T) {
	for name, test := range map[string]struct {
		storage   *stub
		wantValue bool
		wantErr   error
	}{
		"nil with no error":       {storage: answering(nil, nil), wantValue: true},
		"empty":                   {storage: answering([]byte{}, nil), wantValue: true},
		"absent":                  {storage: answering(nil, fs.ErrNotExist)},
		"absent with empty bytes": {storage: answering([]byte{}, fs.ErrNotExist)},
		"failed with some bytes":  {storage: answering([]byte("half"), errDown), wantErr: errDown},
	} {
		t.Run(name, func(t *testing.T) {
			value, err := NewClient(test.storage).Load(t.Context(), "key")
			if !errors.Is(err, test.wantErr) {
				t.Errorf("got the error %v, want %v", err, test.wantErr)
			}
			if got := value != nil; got != test.wantValue {
				t.Errorf("there is a value: %v, want %v", got, test.wantValue)
			}
		})
	}
}

func TestDeleteOfAnAbsentKeySucceeds(t *testing.T) {
	for name, test := range map[string]struct{ answer, want error }{
		"absent":               {answer: fmt.Errorf("remove: %w", fs.ErrNotExist)},
		"its parent is a file": {answer: syscall.ENOTDIR},
		"another error":        {answer: errDown, want: errDown},
	} {
		t.Run(name, func(t *testing.T) {
			if err := NewClient(answering(nil, test.answer)).Delete(t.Context(), "key"); !errors.Is(err, test.want) {
				t.Errorf("got %v, want %v", err, test.want)
			}
		})
	}
}

func TestHangingCallsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		storage, release := hanging()
		defer release()
		client := NewClient(storage)
		for i := range maxHanging {
			if _, err := client.Load(t.Context(), fmt.Sprint(i)); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("call %d got %v, want a timeout", i, err)
			}
		}
		if _, err := client.Load(t.Context(), "one more"); !errors.Is(err, errStorageHangs) {
			t.Errorf("a call over the bound got %v, want %v", err, errStorageHangs)
		}
		if calls := storage.calls.Load(); calls != maxHanging {
			t.Errorf("storage got %d calls, want %d", calls, maxHanging)
		}
		release()
		if _, err := client.Load(t.Context(), "one more"); err != nil {
			t.Errorf("storage answers again, and a call got %v", err)
		}
	})
}

func TestLockThatIsGrantedTooLateIsGivenBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		storage, grant := hanging()
		defer grant()
		client, began := NewClient(storage), time.Now()
		update := func() error {
			return client.withLock(t.Context(), "key", func() { t.Error("the update ran without the lock") })
		}
		if err := update(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the first update got %v, want a timeout", err)
		}
		if err := update(); !errors.Is(err, errKeyHangs) {
			t.Errorf("the second update got %v, want %v", err, errKeyHangs)
		}
		if waited := time.Since(began); waited != lockTimeout {
			t.Errorf("the two updates waited %v, want %v", waited, lockTimeout)
		}
		grant()
		if unlocks := storage.unlocks.Load(); unlocks != 1 {
			t.Errorf("the late lock was given back %d times, want once", unlocks)
		}
		if err := client.withLock(t.Context(), "key", func() {}); err != nil {
			t.Errorf("the lock is free again, and an update got %v", err)
		}
	})
}

func TestLockIsAskedForAFewTimes(t *testing.T) {
	for name, test := range map[string]struct {
		failures, wantUpdates int32
		wantErr               error
	}{
		"the last try succeeds": {failures: lockTries - 1, wantUpdates: 1},
		"every try fails":       {failures: lockTries, wantErr: errDown},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				storage := new(stub)
				storage.answer = func() ([]byte, error) {
					if storage.calls.Load() <= test.failures {
						return nil, errDown
					}
					return nil, nil
				}
				var updates int32
				if err := NewClient(storage).withLock(t.Context(), "key", func() { updates++ }); !errors.Is(err, test.wantErr) {
					t.Errorf("got %v, want %v", err, test.wantErr)
				}
				if calls := storage.calls.Load(); calls != lockTries {
					t.Errorf("the lock was asked for %d times, want %d", calls, lockTries)
				}
				if updates != test.wantUpdates {
					t.Errorf("the update ran %d times, want %d", updates, test.wantUpdates)
				}
				if unlocks := storage.unlocks.Load(); unlocks != test.wantUpdates {
					t.Errorf("the lock was given back %d times, want %d", unlocks, test.wantUpdates)
				}
			})
		})
	}
}
