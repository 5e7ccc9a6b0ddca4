package trust

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// An authority is one key of a CA, in the model of what must be refused.
type authority struct {
	ca, leaf *pki.Cert
	// family has the keys that share the CA's name, whose leaves its lists may name.
	family  []*authority
	trusted bool
	// bundled is set for an intermediate that is in the bundle too.
	bundled bool
	// left is set once it has left the bundle.
	left bool

	number  int64
	history [][]byte
	onDisk  []byte
	// newest is the number of the newest good list that the mount has seen,
	// and revoked is what that names.
	newest  int64
	revoked []*pki.Cert
	// named has every leaf that any of its lists has named.
	named map[*pki.Cert]bool
	// clean is set while only good lists have come, in order.
	clean bool
}

// Whatever happens to the lists, the CAs and the config, no certificate gets
// in that the newest good list names, and no other is refused without cause.
// A failure prints the seed that repeats it.
func TestRevocationHasNoGap(t *testing.T) {
	stable := pki.NewCA("stable")
	families := [][]*pki.Cert{
		{pki.NewCA("rolled"), pki.NewCA("rolled")},
		{stable.Intermediate("outside"), stable.Intermediate("outside")},
		{stable.Intermediate("policy").Intermediate("deep")},
		{pki.NewCA("plain")},
	}
	leaves := make(map[*pki.Cert]*pki.Cert)
	for _, ca := range slices.Concat(families...) {
		leaves[ca] = ca.Leaf()
	}
	rapid.Check(t, func(t *rapid.T) {
		var all []*authority
		for _, keys := range families {
			family := make([]*authority, len(keys))
			for i, ca := range keys {
				family[i] = &authority{ca: ca, leaf: leaves[ca], family: family, trusted: true, clean: true, named: map[*pki.Cert]bool{}}
			}
			all = append(all, family...)
		}
		pick := func(t *rapid.T) *authority { return all[rapid.IntRange(0, len(all)-1).Draw(t, "CA")] }
		issue := func(t *rapid.T, a *authority) (list []byte, revoked []*pki.Cert) {
			for _, key := range a.family {
				if rapid.Bool().Draw(t, "revoked") {
					revoked, a.named[key.leaf] = append(revoked, key.leaf), true
				}
			}
			a.number++
			return a.ca.List(a.number, pki.Revoking(revoked...)), revoked
		}
		files := func() pki.Files {
			files := pki.Files{"stable.crt": pki.Bundle(stable)}
			for i, a := range all {
				if a.trusted && a.ca.Parent == nil || a.bundled {
					files[fmt.Sprint(i, ".crt")] = pki.Bundle(a.ca)
				}
				if a.onDisk != nil {
					files[fmt.Sprint(i, ".crl")] = a.onDisk
				}
			}
			return files
		}
		r := newRig().deliver(files())
		t.Repeat(map[string]func(*rapid.T){
			"good": func(t *rapid.T) {
				a := pick(t)
				if !a.trusted {
					t.Skip()
				}
				a.onDisk, a.revoked = issue(t, a)
				a.newest, a.history = a.number, append(a.history, a.onDisk)
			},
			"bad signature": func(t *rapid.T) {
				a := pick(t)
				if !a.trusted || a.number-a.newest >= maxUnproven-1 {
					t.Skip()
				}
				list, _ := issue(t, a)
				a.onDisk, a.clean = pki.Damaged(list), false
			},
			"cut short": func(t *rapid.T) { pick(t).onDisk = stable.List(1)[:90] },
			"vanished":  func(t *rapid.T) { pick(t).onDisk = nil },
			"older": func(t *rapid.T) {
				a := pick(t)
				if len(a.history) == 0 {
					t.Skip()
				}
				a.onDisk = rapid.SampledFrom(a.history).Draw(t, "list")
			},
			"retire or restore": func(t *rapid.T) {
				a := pick(t)
				if a.ca.Parent != nil {
					t.Skip()
				}
				a.trusted, a.onDisk, a.left = !a.trusted, nil, true
			},
			"an intermediate joins or leaves": func(t *rapid.T) {
				a := pick(t)
				if a.ca.Parent == nil {
					t.Skip()
				}
				a.bundled, a.left = !a.bundled, a.left || a.bundled
			},
			"a peer presents its CAs": func(t *rapid.T) {
				var presented []*pki.Cert
				for ca := pick(t).ca; ca.Parent != nil; ca = ca.Parent {
					presented = append(presented, ca)
				}
				r.note(files(), presented...)
			},
			"config reload": func(*rapid.T) {
				// A load that fails leaves the running mount as it is.
				if d := Decide(candidate(files()), nil, News{Stored: r.Serve.Adopted()}, r.options, r.now); d.Serve != nil {
					r.Decision = d
				}
			},
			"": func(t *rapid.T) {
				served := r.deliver(files()).Serve
				if r.deliver(files()).Serve != served {
					t.Fatal("the same files made another value")
				}
				for _, a := range all {
					a.check(t, r)
				}
			},
		})
	})
}

func (a *authority) check(t *rapid.T, r *rig) {
	leaf := a.leaf
	got := r.verify(leaf.Chain())
	listed := slices.ContainsFunc(a.family, func(key *authority) bool {
		// Another key's list counts until that key leaves, and a root's only for want of the issuer's own.
		counts := !key.left && (key.ca.Parent != nil || a.newest == 0)
		// Once it has left the disk, it counts only if the bundle proves it under the leaf's own root.
		applies := key.bundled || key.newest > 0 && bytes.Equal(key.onDisk, key.history[len(key.history)-1])
		return slices.Contains(key.revoked, leaf) && (key == a || counts && applies)
	})
	doubtful := slices.ContainsFunc(a.family, func(key *authority) bool {
		// Only a leaf's own issuer can prove that an outside list was replaced.
		return (!key.clean || key != a && (key.ca.Parent != nil || key.left)) && key.named[leaf]
	})
	switch {
	case (listed || !a.trusted) && got == accepted:
		t.Fatalf("serial %d of %s got in", leaf.SerialNumber, a.ca.Subject)
	case !listed && a.trusted && !doubtful && got != accepted && (got != NoCRL || a.clean):
		t.Fatalf("serial %d of %s is refused for %q", leaf.SerialNumber, a.ca.Subject, got)
	}
}
