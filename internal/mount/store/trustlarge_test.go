package store

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/pem"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

// A watchedShelf records the calls for large CRLs, and can refuse some calls.
type watchedShelf struct {
	shelf
	mu         sync.Mutex
	largeCalls []string
	// refused is the start of the calls that fail, such as "store certmount/v1/crls/".
	refused string
}

const (
	crlsKeys  = "certmount/v1/crls/"
	largeKeys = "certmount/v1/large-crls/"
)

func (s *watchedShelf) allows(action, key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if strings.HasPrefix(key, largeKeys) {
		s.largeCalls = append(s.largeCalls, action)
	}
	return s.refused == "" || !strings.HasPrefix(action+" "+key, s.refused)
}

func (s *watchedShelf) Load(ctx context.Context, key string) ([]byte, error) {
	if !s.allows("load", key) {
		return nil, errDown
	}
	return s.shelf.Load(ctx, key)
}

func (s *watchedShelf) Store(ctx context.Context, key string, value []byte) error {
	if !s.allows("store", key) {
		return errDown
	}
	return s.shelf.Store(ctx, key, value)
}

func (s *watchedShelf) Delete(ctx context.Context, key string) error {
	if !s.allows("delete", key) {
		return errDown
	}
	return s.shelf.Delete(ctx, key)
}

func (s *watchedShelf) refuse(calls string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refused = calls
}

// wantLargeCalls checks the calls for large CRLs since the last check.
func (s *watchedShelf) wantLargeCalls(r *testrig.Rig, when string, want ...string) {
	r.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(s.largeCalls, want) {
		r.Errorf("%s, the calls for large CRLs were %q, want %q", when, s.largeCalls, want)
	}
	s.largeCalls = nil
}

func (s *watchedShelf) keys(prefix string) (keys []string) {
	for key := range s.values.Range {
		if strings.HasPrefix(key.(string), prefix) {
			keys = append(keys, key.(string))
		}
	}
	return keys
}

func (s *watchedShelf) wantLarge(r *testrig.Rig, want ...largeCRL) {
	r.Helper()
	keys := s.keys(largeKeys)
	if len(keys) != len(want) {
		r.Errorf("storage has %d large CRLs, want %d", len(keys), len(want))
	}
	for i, crl := range want {
		if !slices.ContainsFunc(keys, func(key string) bool { return bytes.Equal(pki.Must(s.shelf.Load(r.Context(), key)), crl.der()) }) {
			r.Errorf("storage lacks the large CRL at index %d", i)
		}
	}
}

type largeCRL struct {
	text    []byte
	revoked *pki.Cert
}

func newLargeCRL(ca *pki.Cert, number int64) largeCRL {
	revoked := ca.Leaf()
	dated := pki.Dated(time.Duration(number)*time.Second-time.Minute, 24*time.Hour)
	return largeCRL{ca.List(number, dated, pki.Padded(8000), pki.Revoking(revoked)), revoked}
}

func (l largeCRL) der() []byte {
	block, _ := pem.Decode(l.text)
	return block.Bytes
}

// A replica is a trust mount of the rig's root, with a keeper that runs.
type replica struct {
	*mount.Trust
	rig    *testrig.Rig
	keeper *Keeper
	stop   func()
}

func startReplica(r *testrig.Rig, storage Storage, crls ...[]byte) *replica {
	p := &replica{rig: r, keeper: NewKeeper(storage, func(string, error) {})}
	p.Trust = startTrust(r, p.keeper, crls...)
	p.stop = runKeeper(r, p.keeper)
	return p
}

func (p *replica) deliver(crls ...[]byte) {
	files := pki.Files{"ca.crt": pki.Bundle(p.rig.CA.Parent)}
	if len(crls) > 0 {
		files["ca.crl"] = pki.Join(crls...)
	}
	files.Publish(p.rig.Dir)
	p.Check(p.rig.Context(), watch.Requested)
	p.rig.Pass(0)
}

// reload gives the mount the keeper of a new config.
func (p *replica) reload(storage Storage) {
	p.stop()
	p.keeper = NewKeeper(storage, func(string, error) {})
	p.keeper.FollowTrust(p.Source())
	p.stop = runKeeper(p.rig, p.keeper)
}

func (p *replica) wantRefused(crls ...largeCRL) {
	p.rig.Helper()
	for i, crl := range crls {
		if admits(p.Trust, crl.revoked) {
			p.rig.Errorf("the client that the CRL at index %d revokes is admitted", i)
		}
	}
	if !admits(p.Trust, p.rig.CA.Leaf()) {
		p.rig.Error("a good client is refused")
	}
}

func (p *replica) wantStorageWarning(want bool) {
	p.rig.Helper()
	s, _ := p.Status()
	if got := slices.ContainsFunc(s.Warnings, func(w string) bool { return strings.Contains(w, "storage") }); got != want {
		p.rig.Errorf("the status warns of storage: %v, want %v: %q", got, want, s.Warnings)
	}
}

func TestLargeCRLIsStoredOnceAndNotReadBack(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, first, second := new(watchedShelf), newLargeCRL(r.CA.Parent, 1), newLargeCRL(r.CA.Parent, 2)
		p := startReplica(r, storage, first.text)
		storage.wantLargeCalls(r, "at the start", "store")
		p.deliver(second.text)
		storage.wantLargeCalls(r, "for a later edition", "store", "delete")
		storage.wantLarge(r, second)

		storage.refuse("store ") // so that any write shows as a warning
		p.reload(storage)
		r.Pass(100 * retryInterval)
		storage.wantLargeCalls(r, "after a reload and some rereads")
		p.wantStorageWarning(false)
		p.stop()

		p = startReplica(r, storage, second.text)
		storage.wantLargeCalls(r, "after a restart", "load")
		p.wantStorageWarning(false)
	})
}

func TestOnlyTheLargeCRLOnDiskKeepsItsDER(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		// The signer is not in the bundle, so all editions stay in force.
		storage, editions := new(watchedShelf), []largeCRL{newLargeCRL(r.CA, 1), newLargeCRL(r.CA, 2), newLargeCRL(r.CA, 3)}
		wantDER := func(p *replica, when string, numbers ...int64) {
			var got []int64
			for _, crl := range p.State().Noted.AllCRLs() {
				if crl.DER() != nil {
					got = append(got, crl.Number.Int64())
				}
			}
			if slices.Sort(got); !slices.Equal(got, numbers) {
				r.Errorf("%s, the CRLs %d have their DER, want %d", when, got, numbers)
			}
		}
		p := startReplica(r, storage, editions[0].text)
		storage.refuse("store ")
		p.deliver(editions[1].text)
		p.deliver(editions[2].text)
		wantDER(p, "while storage fails", 2, 3)
		storage.refuse("")
		r.Pass(retryInterval)
		wantDER(p, "once storage works", 3)
		storage.wantLarge(r, editions...)
		p.deliver(editions[0].text)
		wantDER(p, "after a rollback", 1)
		p.stop()

		p = startReplica(r, storage, editions[1].text)
		wantDER(p, "after a restart", 2)
		if got := len(p.State().Noted.AllCRLs()); got != len(editions) {
			r.Errorf("after a restart %d CRLs are in force, want %d", got, len(editions))
		}
	})
}

func TestInterruptedWriteLosesNoLargeCRL(t *testing.T) {
	for refused, isSecondStored := range map[string]bool{"store " + largeKeys: false, "store " + crlsKeys: false, "delete " + largeKeys: true} {
		for _, then := range []string{"the process dies", "storage recovers"} {
			t.Run(refused+" fails and "+then, func(t *testing.T) {
				testrig.Run(t, func(r *testrig.Rig) {
					storage, first, second := new(watchedShelf), newLargeCRL(r.CA.Parent, 1), newLargeCRL(r.CA.Parent, 2)
					p := startReplica(r, storage, first.text)
					storage.refuse(refused)
					p.deliver(second.text)
					p.wantStorageWarning(true)
					want := first
					if isSecondStored {
						want = second
					}
					storage.refuse("")
					if then == "storage recovers" {
						r.Pass(retryInterval)
						p.wantStorageWarning(false)
						storage.wantLarge(r, second)
						want = second
					}
					p.stop()
					startReplica(r, storage).wantRefused(want)
				})
			})
		}
	}
}

func TestLargeCRLThatCannotBeLoadedComesIntoForceLater(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, large, other := new(watchedShelf), newLargeCRL(r.CA.Parent, 5), r.CA.Leaf()
		startReplica(r, storage, large.text, r.CA.CRL(1, other)).stop()

		storage.refuse("load " + largeKeys)
		p := startReplica(r, storage, newLargeCRL(r.CA.Parent, 4).text)
		p.wantStorageWarning(true)
		if admits(p.Trust, other) {
			r.Error("the small CRL of the same value is not in force")
		}
		storage.refuse("")
		r.Pass(retryInterval)
		p.wantRefused(large)
		p.wantStorageWarning(false)
	})
}

func TestLargeCRLThatStorageSpoiled(t *testing.T) {
	for name, spoil := range map[string]func(s *watchedShelf, key string){
		"missing": func(s *watchedShelf, key string) { s.values.Delete(key) },
		"damaged": func(s *watchedShelf, key string) { s.values.Store(key, []byte("junk")) },
	} {
		spoiled := func(r *testrig.Rig) (*watchedShelf, largeCRL) {
			storage, large := new(watchedShelf), newLargeCRL(r.CA.Parent, 5)
			startReplica(r, storage, large.text).stop()
			spoil(storage, storage.keys(largeKeys)[0])
			return storage, large
		}
		t.Run(name+", is stored again from disk", func(t *testing.T) {
			testrig.Run(t, func(r *testrig.Rig) {
				storage, large := spoiled(r)
				startReplica(r, storage, large.text).stop()
				startReplica(r, storage).wantRefused(large)
			})
		})
		t.Run(name+", is a warning and blocks no other CRL", func(t *testing.T) {
			testrig.Run(t, func(r *testrig.Rig) {
				storage, _ := spoiled(r)
				other, warnings := newLargeCRL(r.CA.Parent, 4), make(chan error, 8)
				keeper := NewKeeper(storage, func(_ string, err error) { warnings <- err })
				startTrust(r, keeper, other.text)
				runKeeper(r, keeper)()
				if len(warnings) != 1 {
					r.Fatalf("got %d warnings, want 1", len(warnings))
				}
				if err := <-warnings; !strings.HasPrefix(err.Error(), "ignoring "+largeKeys) {
					r.Errorf("the warning %q does not name the key", err)
				}
				storage.wantLarge(r, other)
				startReplica(r, storage).wantRefused(other)
			})
		})
	}
}

func TestReplicasShareLargeCRLs(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, first, second := new(watchedShelf), newLargeCRL(r.CA.Parent, 1), newLargeCRL(r.CA.Parent, 2)
		ahead, behind := startReplica(r, storage, first.text), startReplica(r, storage, first.text)
		ahead.deliver(second.text) // the other replica does not poll within this test
		r.Pass(4 * retryInterval)
		behind.wantRefused(second)
		behind.wantStorageWarning(false)
		storage.wantLarge(r, second)
		storage.wantLargeCalls(r, "for two editions", "store", "load", "store", "delete", "load")
	})
}

func TestLargeCRLsMoveToOtherStorage(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		vanished, onDisk := newLargeCRL(r.CA, 1), newLargeCRL(r.CA.Parent, 1)
		p := startReplica(r, new(watchedShelf), vanished.text, onDisk.text)
		p.deliver(onDisk.text)
		other := new(watchedShelf)
		p.reload(other)
		other.wantLarge(r, onDisk)
		p.wantRefused(vanished, onDisk)
		p.wantStorageWarning(true) // the DER of the vanished CRL is only in the first storage

		pki.Check(p.keeper.AcceptTrust(r.Context(), p.Trust))
		p.wantStorageWarning(false)
	})
}

func TestAcceptDeletesALargeCRL(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, large := new(watchedShelf), newLargeCRL(r.CA.Parent, 1)
		p := startReplica(r, storage, large.text)
		p.deliver()
		pki.Check(p.keeper.AcceptTrust(r.Context(), p.Trust))
		storage.wantLarge(r)
		p.stop()
		if !admits(startReplica(r, storage).Trust, large.revoked) {
			r.Error("the CRL came back after a restart")
		}
	})
}

// The keys and values are spelled out here, since later releases must open them.
func TestInlineLargeCRLMovesToAKeyOfItsOwn(t *testing.T) {
	testrig.Run(t, func(r *testrig.Rig) {
		storage, large, signer := new(watchedShelf), newLargeCRL(r.CA.Parent, 1), string(pki.Bundle(r.CA.Parent))
		id, digest := sha256.Sum256([]byte(`["`+r.Dir+`","",""]`)), sha256.Sum256(large.der())
		key := fmt.Sprintf("%s%x.pem", crlsKeys, id)
		inline := `list "ca.crl" "bundled" false` + "\n" + string(large.text) + signer
		storage.values.Store(key, fmt.Appendf(nil, "certmount 1 %x\n%s", sha256.Sum256([]byte(key+inline)), inline))

		p := startReplica(r, storage)
		p.wantRefused(large)
		body := fmt.Sprintf("large %x \"ca.crl\" \"bundled\" false\n%s", digest, signer)
		want := fmt.Sprintf("certmount 2 large-crls %x\n%s", sha256.Sum256([]byte(key+body)), body)
		if got := pki.Must(storage.Load(r.Context(), key)); string(got) != want {
			r.Errorf("the value is\n%.600s\nwant\n%s", got, want)
		}
		if got, _ := storage.Load(r.Context(), fmt.Sprintf("%s%x-%x.crl", largeKeys, id, digest)); !bytes.Equal(got, large.der()) {
			r.Errorf("the CRL is not under its key; storage has %q", storage.keys(""))
		}
		p.stop()
		startReplica(r, storage).wantRefused(large)
	})
}
