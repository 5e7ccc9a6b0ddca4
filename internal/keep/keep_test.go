package keep

import (
	"context"
	"errors"
	"io/fs"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certmount/caddy-certmount/internal/certfile"
	"github.com/certmount/caddy-certmount/internal/reload"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/watch"
)

// memory is a storage for one value, on the fake clock.
type memory struct {
	lock chan struct{}

	mu       sync.Mutex
	value    []byte
	stores   int
	failing  bool // to store
	lockErr  error
	warnings []string
}

func (m *memory) Load(context.Context, string) ([]byte, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.value == nil {
		return nil, fs.ErrNotExist
	}
	return m.value, nil
}

func (m *memory) Store(_ context.Context, _ string, value []byte) error {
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
func (r rig) start(purpose string) (mount *reload.Pair, follow func(), err error) {
	o := reload.PairOptions{
		PairIdentity: reload.PairIdentity{Role: reload.RoleServer, Path: r.dir, Names: []string{pki.Name}},
		Timing:       reload.Timing{PollInterval: 10 * time.Minute, PollOnly: true},
	}
	mount = reload.NewPair(reload.Env{Hub: watch.NewHub(nil), Report: func(reload.Change) {}}, o, nil)
	r.Cleanup(mount.Close)
	keeper := New(r.memory, purpose, o.PairIdentity, func(err error) { r.with(func() { r.warnings = append(r.warnings, err.Error()) }) })
	stores := map[string]Stores{Persist: {LastGood: keeper}, Bootstrap: {StandIn: keeper}}[purpose]
	return mount, func() { stores.Follow(r.Context(), mount) }, stores.Start(r.Context(), mount)
}

func (r rig) replica(purpose string) *reload.Pair {
	r.Helper()
	mount, follow, err := r.start(purpose)
	if err != nil {
		r.Fatal(err)
	}
	follow()
	return mount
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

func served(mount *reload.Pair) *certfile.Pair {
	pair, _ := mount.Served()
	return pair
}

func TestReplicasShareAndRenewOneStandIn(t *testing.T) {
	onFakeClock(t, func(r rig) {
		replicas := []*reload.Pair{r.replica(Bootstrap), r.replica(Bootstrap), r.replica(Bootstrap)}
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
		late, follow, _ := r.start(Bootstrap)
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

func TestStandInLivesInMemoryWhenStorageFails(t *testing.T) {
	for _, lockErr := range []error{nil, errors.New("read-only")} {
		onFakeClock(t, func(r rig) {
			r.failing, r.lockErr = true, lockErr
			mount := r.replica(Bootstrap)
			r.after(30*time.Hour+time.Second/2, 0, 1)
			if !certfile.InDate(served(mount).Leaf(), time.Now()) {
				r.Fatal("it has expired")
			}
			r.with(func() { r.failing, r.lockErr = false, nil })
			r.after(time.Minute, 1, 1)
		})
	}
}

func TestStandInIsOnlyForAbsentFiles(t *testing.T) {
	onFakeClock(t, func(r rig) {
		good := pki.NewCA("ca").Leaf().Secret()
		good.With("tls.crt", []byte("junk")).Publish(r.dir)
		if _, _, err := r.start(Bootstrap); err == nil {
			r.Fatal("it started on a broken mount")
		}
		good.Publish(r.dir)
		r.replica(Bootstrap)
		r.after(time.Hour, 0, 0)
	})
}

func TestPersistStoresEachPairOnce(t *testing.T) {
	onFakeClock(t, func(r rig) {
		ca := pki.NewCA("ca")
		ca.Leaf().Secret().Publish(r.dir)
		r.replica(Persist)
		r.after(time.Hour, 1, 0)
		r.replica(Persist)
		r.after(time.Hour, 1, 0)
	})
}

func TestPersistTriesAgain(t *testing.T) {
	onFakeClock(t, func(r rig) {
		pki.NewCA("ca").Leaf().Secret().Publish(r.dir)
		r.failing = true
		r.replica(Persist)
		r.after(time.Hour, 0, 1)
		r.with(func() { r.failing = false })
		r.after(time.Minute, 1, 1)
	})
}

// The value and its key are spelled out here, since later releases must open them.
func TestFormatVersion1(t *testing.T) {
	identity := reload.PairIdentity{Path: "/etc/tls", Key: "k.pem", Names: []string{"b.test", "a.test"}}
	const key = "certmount/v1/persist/ff786f54b36f1f4f57f08bcdb48b82b99573a12cbd52df9616b2c6eeff1ad786.pem"
	if got := New(nil, Persist, identity, nil).key; got != key {
		t.Fatalf("got %s, want %s", got, key)
	}

	onFakeClock(t, func(r rig) {
		ca := pki.NewCA("root").Intermediate("issuer")
		value := func(cert *pki.Cert) []byte { return pki.Join(cert.ChainPEM(), cert.KeyPEM()) }
		good := ca.Leaf()
		r.value = value(good)
		if mount, _, err := r.start(Persist); err != nil || string(pki.Must(served(mount).PEM())) != string(r.value) {
			r.Fatalf("the value did not open whole: %v", err)
		}

		for name, bad := range map[string][]byte{
			"cut": value(good)[:len(r.value)-40], "no key": good.ChainPEM(), "no chain": good.KeyPEM(), "empty": {},
			"expired": value(ca.Leaf(pki.Expired)), "other name": value(ca.Leaf(pki.Names("other.test"))),
		} {
			r.value, r.warnings = bad, nil
			if _, _, err := r.start(Persist); err == nil || len(r.warnings) != 1 || !strings.HasPrefix(r.warnings[0], "ignoring certmount/v1/") {
				r.Errorf("%s: got %v and %q", name, err, r.warnings)
			}
		}
	})
}
