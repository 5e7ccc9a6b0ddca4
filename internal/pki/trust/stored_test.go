package trust

import (
	"bytes"
	"slices"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// restart returns a rig that knows only some files and a stored value.
func (r *rig) restart(t *testing.T, files pki.Files, text []byte) *rig {
	t.Helper()
	stored, err := Decode(text, nil)
	if err != nil {
		t.Fatal(err)
	}
	next := *r
	next.Decision = Decide(candidate(files), nil, News{Stored: stored}, r.options, r.now)
	return &next
}

// everyKindOfList has a signer that is bundled, one presented, one departed and one unknown.
func everyKindOfList() *rig {
	old := pki.NewCA("old")
	files := secret(cas(root, old), root.List(1), old.List(1), pki.NewCA("unknown").List(1)).
		With("a \"name\"\n.crl", pki.Join(issuer.List(1, pki.Revoking(leaf)), issuer.List(2, pki.DeltaOf(1))))
	return newRig().deliver(files).note(files.With("ca.crt", pki.Bundle(root)), upper, issuer)
}

func TestStoredListsComeBackAsTheyWere(t *testing.T) {
	r := everyKindOfList()
	text := r.Serve.ToStore(Stored{}, nil, r.now).Encode()
	next := r.restart(t, secret(cas(root)), text)
	next.wantLists(t, 5)
	for _, want := range r.Serve.lists {
		cameBack := func(got list) bool {
			got.onDisk, got.stray = want.onDisk, want.stray // these follow from the files, and are not stored
			return got.equal(want) && got.file == want.file
		}
		if !slices.ContainsFunc(next.Serve.lists, cameBack) {
			t.Errorf("list %d of %s did not come back as it was", want.Number, want.Issuer)
		}
	}
	next.wantPeer(t, leaf, Revoked)
	if again := next.Serve.ToStore(pki.Must(Decode(text, nil)), nil, r.now).Encode(); !bytes.Equal(again, text) {
		t.Errorf("a restart would store\n%s\nin place of\n%s", again, text)
	}
}

func TestListThatStorageDamagedLiftsNothing(t *testing.T) {
	later := issuer.List(2)
	r := newRig().deliver(secret(cas(issuer), later))
	text := bytes.Replace(r.Serve.ToStore(Stored{}, nil, r.now).Encode(), later, pki.Damaged(later), 1)
	r.restart(t, secret(cas(issuer), issuer.List(1, pki.Revoking(leaf))), text).wantPeer(t, leaf, Revoked)
}

func FuzzDecode(f *testing.F) {
	r := everyKindOfList()
	f.Add(r.Serve.ToStore(Stored{}, nil, r.now).Encode())
	revoked := issuer.Leaf()
	files := secret(cas(root, issuer), issuer.List(5, pki.Revoking(revoked)))
	f.Fuzz(func(t *testing.T, text []byte) {
		if _, err := Decode(text, nil); err != nil {
			return
		}
		next := r.restart(t, files, text)
		next.wantPeer(t, revoked, Revoked)
		next.restart(t, secret(cas(root, issuer)), next.Serve.ToStore(Stored{}, nil, r.now).Encode()).wantPeer(t, revoked, Revoked)
	})
}

func TestStoredListThatLostItsSignerStillRevokes(t *testing.T) {
	for _, origin := range []origin{bundled, presented, departed} {
		namesake := pki.NewCA(issuer.Subject.CommonName)
		text := append([]byte(`list "ca.crl" "`+origin+"\" false\n"), issuer.List(1, pki.Revoking(leaf))...)
		r := newRig().restart(t, secret(cas(root, namesake)), text)
		r.note(secret(cas(root, namesake)), upper, issuer).wantPeer(t, leaf, Revoked)
	}
}
