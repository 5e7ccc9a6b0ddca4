package store

import (
	"context"
	"errors"
	"io/fs"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// memory is a storage for one pair, on the fake clock. It drops all other values.
type memory struct {
	lock chan struct{}

	mu       sync.Mutex
	value    []byte
	stores   int
	failing  bool // to store
	lockErr  error
	warnings []string
}

func (m *memory) Load(_ context.Context, key string) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.value == nil || strings.Contains(key, "/chain/") {
		return nil, fs.ErrNotExist
	}
	return m.value, nil
}

func (m *memory) Store(_ context.Context, key string, value []byte) error {
	if strings.Contains(key, "/chain/") {
		return nil
	}
	time.Sleep(time.Second) // so that replicas overlap
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.failing {
		return errors.New("read-only")
	}
	m.value = value
	m.stores++
	return nil
}

func (m *memory) Delete(context.Context, string) error {
	m.with(func() { m.value = nil })
	return nil
}

func (m *memory) Lock(context.Context, string) (err error) {
	if m.with(func() { err = m.lockErr }); err == nil {
		m.lock <- struct{}{}
	}
	return err
}

func (m *memory) Unlock(context.Context, string) error {
	<-m.lock
	return nil
}

func (m *memory) with(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

type rig struct {
	*testing.T
	*memory
	dir string
}

func onFakeClock(t *testing.T, test func(rig)) {
	synctest.Test(t, func(t *testing.T) { test(rig{t, &memory{lock: make(chan struct{}, 1)}, t.TempDir()}) })
}

// start starts a replica, and follow has it use storage.
func (r rig) start(purpose string) (m *mount.Mount, follow func(), err error) {
	o := mount.PairOptions{
		Rules: policy.Rules{Role: status.RoleServer, Names: []string{pki.Name}}, Path: r.dir,
		Timing:  mount.Timing{PollInterval: 10 * time.Minute, PollOnly: true},
		Persist: purpose == persist, Bootstrap: purpose == bootstrap,
	}
	source := mount.NewSource(mount.Env{Hub: watch.NewHub(nil), Report: func(status.Change) {}}, &o, nil)
	r.Cleanup(source.Close)
	pki.Check(source.Read())
	m = source.Single()
	keeper := NewKeeper(r.memory, func(_ string, err error) { r.with(func() { r.warnings = append(r.warnings, err.Error()) }) })
	stored := keeper.Pair(&o)
	follow = func() {
		var group sync.WaitGroup
		stored.Follow(m)
		group.Go(func() { keeper.Run(r.Context(), func() bool { return false }) })
		r.Cleanup(group.Wait)
	}
	if err = stored.Prepare(r.Context(), m); err == nil {
		source.Start(nil)
	}
	return m, follow, err
}

const persist, bootstrap = "persist", "bootstrap"

func (r rig) replica(purpose string) *mount.Mount {
	r.Helper()
	m, follow, err := r.start(purpose)
	if err != nil {
		r.Fatal(err)
	}
	follow()
	return m
}

func (r rig) after(d time.Duration, stores, warnings int) {
	r.Helper()
	time.Sleep(d)
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stores != stores || len(r.warnings) != warnings {
		r.Fatalf("stored %d times with the warnings %q, want %d and %d", r.stores, r.warnings, stores, warnings)
	}
}

func served(m *mount.Mount) *certfile.Pair { return m.State().Main().Pair }

func TestReplicasShareAndRenewOneBootstrapPair(t *testing.T) {
	onFakeClock(t, func(r rig) {
		replicas := []*mount.Mount{r.replica(bootstrap), r.replica(bootstrap), r.replica(bootstrap)}
		agreed := func() *certfile.Pair {
			r.Helper()
			for _, replica := range replicas {
				if !served(replica).Equal(served(replicas[0])) {
					r.Fatal("the replicas differ")
				}
			}
			return served(replicas[0])
		}
		r.after(5*time.Second, 1, 0)
		first := agreed()
		if life := first.Leaf().NotAfter.Sub(first.Leaf().NotBefore); life != 24*time.Hour {
			r.Fatalf("it lasts %v", life)
		}

		r.after(time.Until(first.Leaf().NotAfter)-time.Hour-time.Second, 1, 0)
		late, follow, _ := r.start(bootstrap)
		if replicas = append(replicas, late); !agreed().Equal(first) {
			r.Fatal("it was renewed before its last hour")
		}
		follow()
		r.after(5*time.Second, 2, 0)
		if agreed().Equal(first) {
			r.Fatal("it was not renewed")
		}

		issued := pki.NewCA("ca").Leaf()
		issued.Secret().Publish(r.dir)
		r.after(time.Hour, 2, 0)
		pki.Files{}.Publish(r.dir)
		r.after(48*time.Hour, 2, 0)
		if !agreed().Leaf().Equal(issued.Certificate) {
			r.Fatal("the real pair did not replace it for good")
		}
	})
}

func TestBootstrapPairLivesInMemoryWhenStorageFails(t *testing.T) {
	for _, lockErr := range []error{nil, errors.New("read-only")} {
		onFakeClock(t, func(r rig) {
			r.failing, r.lockErr = true, lockErr
			m := r.replica(bootstrap)
			r.after(30*time.Hour+time.Second/2, 0, 1)
			if !certfile.InDate(served(m).Leaf(), time.Now()) {
				r.Fatal("it has expired")
			}
			r.with(func() { r.failing, r.lockErr = false, nil })
			r.after(time.Minute, 1, 1)
		})
	}
}

func TestBootstrapPairIsOnlyForAbsentFiles(t *testing.T) {
	onFakeClock(t, func(r rig) {
		good := pki.NewCA("ca").Leaf().Secret()
		good.With("tls.crt", []byte("junk")).Publish(r.dir)
		if _, _, err := r.start(bootstrap); err == nil {
			r.Fatal("it started on a broken mount")
		}
		good.Publish(r.dir)
		r.replica(bootstrap)
		r.after(time.Hour, 0, 0)
	})
}

func TestPersistStoresEachPairOnce(t *testing.T) {
	onFakeClock(t, func(r rig) {
		ca := pki.NewCA("ca")
		ca.Leaf().Secret().Publish(r.dir)
		r.replica(persist)
		r.after(time.Hour, 1, 0)
		r.replica(persist)
		r.after(time.Hour, 1, 0)
	})
}

func TestPersistTriesAgain(t *testing.T) {
	onFakeClock(t, func(r rig) {
		pki.NewCA("ca").Leaf().Secret().Publish(r.dir)
		r.failing = true
		r.replica(persist)
		r.after(time.Hour, 0, 1)
		r.with(func() { r.failing = false })
		r.after(time.Minute, 1, 1)
	})
}

// The value and its key are spelled out here, since later releases must open them.
func TestFormatVersion1(t *testing.T) {
	identity := mount.PairOptions{Path: "/etc/tls", Key: "k.pem", GivenNames: []string{"b.test", "a.test"}}
	const key = "certmount/v1/persist/ff786f54b36f1f4f57f08bcdb48b82b99573a12cbd52df9616b2c6eeff1ad786.pem"
	if got := NewKeeper(nil, nil).Pair(&identity).value(persist).key(); got != key {
		t.Fatalf("got %s, want %s", got, key)
	}

	onFakeClock(t, func(r rig) {
		ca := pki.NewCA("root").Intermediate("issuer")
		value := func(cert *pki.Cert) []byte { return pki.Join(cert.ChainPEM(), cert.KeyPEM()) }
		good := ca.Leaf()
		r.value = value(good)
		if m, _, err := r.start(persist); err != nil || string(pki.Must(served(m).PEM())) != string(r.value) {
			r.Fatalf("the value did not open whole: %v", err)
		}

		for name, bad := range map[string][]byte{
			"cut": value(good)[:len(r.value)-40], "no key": good.ChainPEM(), "no chain": good.KeyPEM(), "empty": {},
			"expired": value(ca.Leaf(pki.Expired)), "other name": value(ca.Leaf(pki.Names("other.test"))),
		} {
			r.value, r.warnings = bad, nil
			if _, _, err := r.start(persist); err == nil || len(r.warnings) != 1 || !strings.HasPrefix(r.warnings[0], "ignoring certmount/v1/") {
				r.Errorf("%s: got %v and %q", name, err, r.warnings)
			}
		}
	})
}

func TestFollowWaitsForACallToStorage(t *testing.T) {
	onFakeClock(t, func(r rig) {
		pki.NewCA("ca").Leaf().Secret().Publish(r.dir)
		m, _, _ := r.start(persist)
		ctx, cancel := context.WithCancel(r.Context())
		time.AfterFunc(time.Second/2, cancel) // a write takes a second
		keeper := NewKeeper(r.memory, nil)
		keeper.Pair(m.Source().Options()).Follow(m)
		keeper.Run(ctx, func() bool { return false })
		r.after(0, 1, 0)
	})
}
