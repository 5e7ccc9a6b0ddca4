package site

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestWithheldNames(t *testing.T) {
	type served = map[string]string // from a name to a label
	shop, own := pki.Names("shop.test"), pki.Names("own.test")
	for name, test := range map[string]struct {
		// pairs are delivered in order, to a glob with exclusive_names.
		pairs []pair
		wait  time.Duration
		want  served
		// conflict is the directory that has the reason name_conflict, if any has.
		conflict string
	}{
		"different names": {pairs: []pair{in("b", shop), in("a", own)}, want: served{"shop.test": "b", "own.test": "a"}},
		"only the contested name is withheld": {
			pairs: []pair{in("b", shop), in("a", pki.Names("SHOP.test", "own.test"))},
			want:  served{"shop.test": "b", "own.test": "a"}, conflict: "a",
		},
		"the holder renews": {
			pairs: []pair{in("b", shop), in("a", shop), in("b", shop).as("renewed")},
			want:  served{"shop.test": "renewed"}, conflict: "a",
		},
		"a name under the holder's wildcard": {pairs: []pair{in("b", wildcard), in("a", shop)}, want: served{"shop.test": "b"}, conflict: "a"},
		"the same wildcard":                  {pairs: []pair{in("b", wildcard), in("a", wildcard)}, want: served{"shop.test": "b"}, conflict: "a"},
		"a wildcard over the holder's name":  {pairs: []pair{in("b", shop), in("a", wildcard)}, want: served{"shop.test": "b", "own.test": "a"}},
		"another type of key":                {pairs: []pair{in("b", shop), in("a", shop, withRSA)}, want: served{"shop.test": "b"}, conflict: "a"},

		"an unverified holder keeps out the unverified": {
			pairs: []pair{in("b", shop).private(), in("a", shop).private()},
			want:  served{"shop.test": "b"}, conflict: "a",
		},
		"an unverified holder gives way to the verified": {pairs: []pair{in("b", shop).private(), in("a", shop)}, want: served{"shop.test": "a"}},

		"the holder expires":            {pairs: []pair{in("b", shop, oneHour), in("a", shop)}, wait: 2 * time.Hour, want: served{"shop.test": "a"}},
		"the holder drops the name":     {pairs: []pair{in("b", shop), in("a", shop), in("b", own)}, want: served{"shop.test": "a", "own.test": "b"}},
		"an earlier pair holds no name": {pairs: []pair{in("b", shop), in("b", own), in("a", shop)}, want: served{"shop.test": "a"}},
		"a name that was given up is not taken back": {
			pairs: []pair{in("b", shop), in("b", own), in("a", shop), in("b", shop)},
			want:  served{"shop.test": "a"}, conflict: "b",
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				r.open("*", nil, exclusive)
				r.serve()
				r.deliver(test.pairs...)
				r.Pass(test.wait)
				for name, label := range test.want {
					r.wantServed(name, label)
				}
				for _, dir := range []string{"a", "b"} {
					s, _ := r.server.index.status(r.mount(dir))
					if got, want := s.Reason == fault.NameConflict, dir == test.conflict; got != want {
						r.Errorf("%s has a conflict: %v, want %v: %s", dir, got, want, s.Error)
					}
				}
			})
		})
	}
}

func TestPathOrderGivesAnExclusiveNameOnlyAtTheStart(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.deliver(in("c"), in("b", oneHour))
		first := r.open("*", nil, exclusive)
		r.serve()
		r.wantServed(pki.Name, "b")
		if s := r.wantReason("c", fault.NameConflict); s.Serving {
			r.Error("a tenant whose only name is withheld counts as serving")
		}

		r.deliver(in("a"))
		r.sources = nil
		r.open("*", first.Source, exclusive, func(o *mount.PairOptions) { o.RemoveAfter = time.Hour })
		first.Close()
		r.serve()
		r.wantServed(pki.Name, "b")

		r.Pass(2 * time.Hour)
		r.wantServed(pki.Name, "c")
		r.wantReason("c", "")
		r.wantReason("a", fault.NameConflict)
	})
}

func TestTwinsAreWarnedOfOnce(t *testing.T) {
	for name, test := range map[string]struct {
		second pair
		want   int
	}{
		"the same type of key": {in("b"), 1},
		"another type of key":  {in("b", withRSA), 0},
		"another name":         {in("b", pki.Names("other.test")), 0},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				r.deliver(in("a"), test.second)
				r.open("*", nil)
				r.serve()
				r.audit("b")
				r.audit("b")
				warnings := slices.DeleteFunc(r.Reported(), func(c status.Change) bool {
					return c.Kind != status.Warned || !strings.Contains(c.Warning, "/a also offers app.test")
				})
				if len(warnings) != test.want {
					r.Errorf("got %d warnings of a twin, want %d", len(warnings), test.want)
				}
			})
		})
	}
}

func TestDepartedTenantStaysOnlyForAHostWithNoOtherPair(t *testing.T) {
	for name, test := range map[string]struct {
		siteHost string
		option   option
		// arrives is delivered after the tenant has been gone for remove_after.
		arrives []pair
		// want is the label of the pair that the tenant's name gets in the end.
		want string
	}{
		"its name is a host":            {siteHost: pki.Name, want: "a"},
		"its name is no host":           {siteHost: "other.test"},
		"its name is under a wildcard":  {siteHost: "*.test"},
		"allow lost_name":               {siteHost: pki.Name, option: allow(fault.LostName)},
		"another tenant takes the host": {siteHost: pki.Name, arrives: []pair{in("b", wildcard)}, want: "b"},
		"it holds no exclusive name":    {siteHost: pki.Name, option: exclusive, arrives: []pair{in("b")}, want: "b"},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				r.deliver(in("a"), in("bystander", pki.Names("other.test")))
				r.open("*", nil, test.option)
				r.serve(test.siteHost)
				pki.Check(os.RemoveAll(filepath.Join(r.Dir, "a")))
				r.Pass(10 * time.Minute)
				r.deliver(test.arrives...)
				if r.mount("a") != nil {
					r.audit("a")
				}
				r.wantServed(pki.Name, test.want)
				if stays, want := r.mount("a") != nil, test.want == "a"; stays != want {
					r.Errorf("the tenant stays: %v, want %v", stays, want)
				}
			})
		})
	}
}
