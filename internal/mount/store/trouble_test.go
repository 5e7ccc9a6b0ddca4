package store

import (
	"context"
	"crypto/x509"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	"github.com/certmount/caddy-certmount/internal/status/panics"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

// A shelf is a storage for any number of values.
type shelf struct {
	values sync.Map
	isDown atomic.Bool
	// onLock, if not nil, runs before a lock is granted.
	onLock func()
}

func (s *shelf) Load(_ context.Context, key string) ([]byte, error) {
	if s.isDown.Load() {
		return nil, errDown
	}
	if value, ok := s.values.Load(key); ok {
		return value.([]byte), nil
	}
	return nil, fs.ErrNotExist
}

func (s *shelf) Store(_ context.Context, key string, value []byte) error {
	s.values.Store(key, value)
	return nil
}

func (s *shelf) Delete(_ context.Context, key string) error {
	s.values.Delete(key)
	return nil
}

func (s *shelf) Lock(context.Context, string) error {
	if s.onLock != nil {
		s.onLock()
	}
	return nil
}

func (*shelf) Unlock(context.Context, string) error { return nil }

var polling = mount.Timing{PollInterval: time.Hour, PollOnly: true}

// runKeeper runs a keeper until stop is called, or the test ends.
func runKeeper(r *testrig.Rig, k *Keeper) (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	var running sync.WaitGroup
	running.Go(func() { k.Run(ctx, func() bool { return false }) })
	stop = func() {
		cancel()
		running.Wait()
	}
	r.Cleanup(stop)
	r.Pass(0)
	return stop
}

// startBootstrap starts a mount that has no files. The keeper is yet to run.
func startBootstrap(r *testrig.Rig, k *Keeper, host string) (*PairRecord, error) {
	o := mount.PairOptions{Rules: policy.Rules{Role: status.RoleServer, Hosts: []string{host}}, Path: r.Dir, Timing: polling, Bootstrap: true}
	source, record := mount.NewSource(mount.Env{Hub: r.Hub, Report: r.Report}, &o, nil), k.Pair(&o)
	r.Cleanup(source.Close)
	pki.Check(source.Read())
	if err := record.Prepare(r.Context(), source.Single()); err != nil {
		return nil, err
	}
	source.Start(nil)
	record.Follow(source.Single())
	return record, nil
}

func noWarnings(r *testrig.Rig) func(string, error) {
	return func(_ string, err error) { r.Errorf("storage warned: %v", err) }
}

func TestBootstrapPairThatWasStoredDuringTheWaitForTheLockWins(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage := new(shelf)
		keeper := NewKeeper(storage, noWarnings(r))
		record := pki.Must(startBootstrap(r, keeper, pki.Name))
		key, theirs := record.value("bootstrap").key(), pki.Must(selfSigned([]string{pki.Name}))
		storage.onLock = func() { storage.values.Store(key, pki.Must(theirs.PEM())) }
		runKeeper(r, keeper)

		if !served(record.mount).Equal(theirs) {
			r.Error("the other replica's pair is not served")
		}
		if !pki.Must(record.loadBootstrap(r.Context())).Equal(theirs) {
			r.Error("the other replica's pair was overwritten")
		}
	})
}

func TestBootstrapFailsForANameThatNoCertificateCanHave(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		_, err := startBootstrap(r, NewKeeper(new(shelf), noWarnings(r)), "josé@app.test")
		if !strings.Contains(fmt.Sprint(err), "making a bootstrap certificate") {
			r.Errorf("got %v, want an error about the bootstrap certificate", err)
		}
	})
}

func TestSharingTheBootstrapPairGoesOnAfterAPanic(t *testing.T) {
	t.Cleanup(panics.SetLogger(func(error, []byte) {}))
	for name, configStops := range map[string]bool{"the config runs on": false, "the config stops": true} {
		t.Run(name, func(t *testing.T) {
			testrig.Run(t, func(r *testrig.Rig) {
				// A panic in storage is only an error to the keeper, so the warning is what panics.
				storage := new(shelf)
				keeper := NewKeeper(storage, func(string, error) { panic("a bug") })
				record := pki.Must(startBootstrap(r, keeper, pki.Name))
				key := record.value("bootstrap").key()
				storage.values.Store(key, []byte("junk"))
				r.Pass(0) // a mount with a fault reads again as it starts, which would clear the panic
				stop := runKeeper(r, keeper)
				if s, _ := record.mount.Status(); s.Reason != fault.InternalError {
					r.Errorf("after the panic the reason is %q, want %s", s.Reason, fault.InternalError)
				}

				if configStops {
					stop()
				}
				r.Pass(retryInterval)
				isShared := served(record.mount).Equal(pki.Must(record.loadBootstrap(r.Context())))
				if isShared == configStops {
					r.Errorf("the pair is in storage: %v, want %v", isShared, !configStops)
				}
			})
		})
	}
}

// startTrust starts a mount of the rig's root and some CRLs. The keeper is yet to run.
func startTrust(r *testrig.Rig, k *Keeper, crls ...[]byte) *mount.Trust {
	files := pki.Files{"ca.crt": pki.Bundle(r.CA.Parent)}
	if len(crls) > 0 {
		files["ca.crl"] = pki.Join(crls...)
	}
	files.Publish(r.Dir)
	o := mount.TrustOptions{Path: r.Dir, Timing: polling}
	source := mount.NewTrustSource(mount.Env{Hub: r.Hub, Report: r.Report}, o, nil)
	r.Cleanup(source.Close)
	pki.Check(source.Read())
	k.PrepareTrust(r.Context(), source)
	source.Start()
	k.FollowTrust(source)
	return source.Single()
}

func admits(m *mount.Trust, client *pki.Cert) bool {
	chain := pki.Must(x509.ParseCertificates(slices.Concat(client.Chain()...)))
	_, err := trust.NewVerifier(m.State().ForPeers, trust.Rules{}).Verify(chain, time.Now())
	return err == nil
}

func TestDamagedCRLsInStorageAreIgnoredAndReplaced(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, warnings := new(shelf), make(chan error, 8)
		keeper := NewKeeper(storage, func(_ string, err error) { warnings <- err })
		// The checksum is right, so only decoding finds the damage.
		pki.Check(keeper.value("crls", r.Dir, "", "").storePublic(r.Context(), pki.PEM("X509 CRL", []byte("junk"))))
		revoked := r.CA.Parent.Leaf()
		m := startTrust(r, keeper, r.CA.Parent.CRL(1, revoked))
		runKeeper(r, keeper)()

		if !admits(m, r.CA.Leaf()) {
			r.Error("a good client is refused")
		}
		if admits(startTrust(r, NewKeeper(storage, noWarnings(r))), revoked) {
			r.Error("the CRL did not replace the damaged value, so a restart lost it")
		}
		if len(warnings) != 1 {
			r.Fatalf("got %d warnings, want 1", len(warnings))
		}
		if err := <-warnings; !strings.HasPrefix(err.Error(), "ignoring certmount/v1/crls/") {
			r.Errorf("the warning %q does not name the value", err)
		}
	})
}

func TestCRLsComeIntoForceWhenStorageAnswersLate(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, revoked := new(shelf), r.CA.Parent.Leaf()
		first := NewKeeper(storage, noWarnings(r))
		startTrust(r, first, r.CA.Parent.CRL(1, revoked))
		runKeeper(r, first)()

		storage.isDown.Store(true)
		second := NewKeeper(storage, func(string, error) {})
		m := startTrust(r, second)
		runKeeper(r, second)
		if !admits(m, revoked) {
			r.Fatal("the client is refused before storage has answered")
		}
		storage.isDown.Store(false)
		r.Pass(retryInterval)
		if admits(m, revoked) {
			r.Error("storage has answered, and its CRL is not in force")
		}
	})
}
