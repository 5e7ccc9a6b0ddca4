package site

import (
	"crypto/x509"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// Where a row shows that a step decides, the later steps would choose the other pair.
func TestWhichPairANameGets(t *testing.T) {
	otherName := pki.Names("other.test")
	for name, test := range map[string]struct {
		// pairs are delivered in order. The site has the mounts a and b, and then the glob t/*.
		pairs       []pair
		option      option
		limits      keyLimits
		clientLacks x509.PublicKeyAlgorithm
		want        string
	}{
		"1 the client supports the key": {pairs: []pair{in("a"), in("b", withRSA, wrongUsage)}, clientLacks: x509.ECDSA, want: "b"},
		"1 the site supports the key":   {pairs: []pair{in("a", withRSA), in("b", wrongUsage)}, limits: keyLimits{noRSA: true}, want: "b"},
		"1 no key is supported":         {pairs: []pair{in("a", wrongUsage), in("b")}, clientLacks: x509.ECDSA, want: "b"},

		"2 no fault":                 {pairs: []pair{in("a", wrongUsage), in("b", wildcard)}, want: "b"},
		"2 a doubt before a fault":   {pairs: []pair{in("a", wrongUsage), in("b", otherName), in("b").private().as("doubted")}, want: "doubted"},
		"2 unverified before faulty": {pairs: []pair{in("t/a", wrongUsage), in("t/b").private()}, want: "t/b"},
		"2 within its dates":         {pairs: []pair{in("a", pki.Expired), in("b", wildcard, wrongUsage)}, want: "b"},

		"3 no doubt":                          {pairs: []pair{in("a", otherName), in("a").private(), in("b", wildcard)}, want: "b"},
		"3 an earlier pair before a doubt":    {pairs: []pair{in("a", wildcard).as("earlier"), in("a").private()}, want: "earlier"},
		"3 a verified tenant":                 {pairs: []pair{in("t/a").private(), in("t/b", wildcard)}, want: "t/b"},
		"3 a verified mount before a tenant":  {pairs: []pair{in("t/a").private(), in("b", wildcard)}, want: "b"},
		"3 a verified tenant, both at fault":  {pairs: []pair{in("t/a", wrongUsage).private(), in("t/b", wildcard, wrongUsage)}, want: "t/b"},
		"3 allow untrusted":                   {pairs: []pair{in("t/a").private(), in("t/b", wildcard)}, option: allow(fault.Untrusted), want: "t/a"},
		"3 a listed mount needs no public CA": {pairs: []pair{in("a").private(), in("b")}, want: "a"},
		"3 no way is given to the unverified": {pairs: []pair{in("a", wildcard).private(), in("t/a").private()}, want: "t/a"},

		"4 the newest pair":                {pairs: []pair{in("a").as("earlier"), in("a", otherName), in("b", wildcard)}, want: "b"},
		"4 with no other, the earlier one": {pairs: []pair{in("a").as("earlier"), in("a", otherName)}, want: "earlier"},

		"5 the exact name":           {pairs: []pair{in("a", wildcard), in("b")}, want: "b"},
		"5 the exact name in a glob": {pairs: []pair{in("t/a", wildcard), in("t/b", issuedEarlier)}, want: "t/b"},

		"6 first in the config":   {pairs: []pair{in("b"), in("a", issuedEarlier)}, want: "a"},
		"6 a mount before a glob": {pairs: []pair{in("t/a"), in("b", issuedEarlier)}, want: "b"},

		"7 issued last, and delivered last":  {pairs: []pair{in("t/a", issuedEarlier), in("t/b")}, want: "t/b"},
		"7 issued last, and delivered first": {pairs: []pair{in("t/b"), in("t/a", issuedEarlier)}, want: "t/b"},
		"7 the first unverified pair":        {pairs: []pair{in("t/b", issuedEarlier).private(), in("t/a").private()}, want: "t/b"},
		"7 the first keeps it as it renews":  {pairs: []pair{in("t/b").private(), in("t/a").private(), in("t/b").private().as("renewed")}, want: "renewed"},
		"7 the first with exclusive_names":   {pairs: []pair{in("t/b", issuedEarlier), in("t/a")}, option: exclusive, want: "t/b"},
	} {
		// A long row of the table is shortened before the steps, which must change no choice.
		for row, bystanders := range map[string]int{"short row": 0, "long row": maxShortRow} {
			t.Run(name+"/"+row, func(t *testing.T) {
				onFakeClock(t, func(r *rig) {
					for i := range bystanders {
						r.deliver(in(fmt.Sprint("elsewhere/", i), pki.Names(pki.Name, "*.test")))
					}
					r.open("elsewhere/*", nil)
					r.sources = nil // that glob is in no site
					for _, path := range []string{"a", "b", "t/*"} {
						r.open(path, nil, test.option)
					}
					r.serve()
					r.deliver(test.pairs...)
					if got := r.labelFor(pki.Name, test.limits, test.clientLacks); got != test.want {
						r.Errorf("the name gets the pair %q, want %q", got, test.want)
					}
				})
			})
		}
	}
}

func TestWhenAnEarlierPairIsInUse(t *testing.T) {
	var (
		both      = in("a", pki.Names(pki.Name, "www.test")).as("earlier")
		earlier   = in("a").as("earlier")
		onlyWWW   = in("a", pki.Names("www.test")).as("newest")
		newestRSA = in("a", withRSA).as("newest")
		noRSA     = keyLimits{noRSA: true}
	)
	for name, test := range map[string]struct {
		pairs       []pair
		option      option
		siteHosts   []string
		limits      keyLimits
		clientLacks x509.PublicKeyAlgorithm
		wait        time.Duration
		// want is the label of the pair that pki.Name gets, and reason that of the mount's status.
		want   string
		reason fault.Reason
	}{
		"a renewal":              {pairs: []pair{earlier, in("a").as("newest")}, want: "newest"},
		"the newest has a doubt": {pairs: []pair{earlier, in("a").private()}, want: "earlier", reason: fault.Untrusted},
		"the doubt is allowed":   {pairs: []pair{earlier, in("a").private().as("newest")}, option: allow(fault.Untrusted), want: "newest"},
		"the newest has expired": {pairs: []pair{both, in("a", oneHour)}, wait: 2 * time.Hour, want: "earlier", reason: fault.Expired},

		"the site rules out the newest key": {pairs: []pair{earlier, newestRSA}, limits: noRSA, want: "earlier", reason: fault.WrongKeyType},
		"the site can use the newest key":   {pairs: []pair{earlier, newestRSA}, want: "newest"},
		"only the client lacks the key":     {pairs: []pair{earlier, newestRSA}, clientLacks: x509.RSA, want: "newest"},
		"the key type is allowed":           {pairs: []pair{earlier, newestRSA}, limits: noRSA, option: allow(fault.WrongKeyType), want: "newest"},

		"the lost name is the mount's host":     {pairs: []pair{both, onlyWWW}, option: hosts(pki.Name), want: "earlier", reason: fault.LostName},
		"the lost name matches a wildcard host": {pairs: []pair{both, onlyWWW}, option: hosts("*.test"), want: "earlier", reason: fault.LostName},
		"the lost name is a site's host":        {pairs: []pair{both, onlyWWW}, siteHosts: []string{pki.Name}, want: "earlier", reason: fault.LostName},
		"the lost name matches a wildcard site": {pairs: []pair{both, onlyWWW}, siteHosts: []string{"*.test"}, want: "earlier", reason: fault.LostName},
		"the lost name is no host":              {pairs: []pair{both, onlyWWW}, option: hosts("www.test")},
		"the lost name is allowed":              {pairs: []pair{both, onlyWWW}, siteHosts: []string{pki.Name}, option: allow(fault.LostName)},
		"the earlier pair has expired":          {pairs: []pair{in("a", oneHour), onlyWWW}, wait: 2 * time.Hour},

		"no hosts, and no name in common": {pairs: []pair{earlier, onlyWWW}, want: "earlier", reason: fault.LostName},
		"no hosts, and a name in common":  {pairs: []pair{both, onlyWWW}},
		"hosts, and no name in common":    {pairs: []pair{earlier, onlyWWW}, option: hosts("www.test")},

		"the most recent of two": {
			pairs: []pair{in("a", pki.Names(pki.Name, "b.test")), in("a", issuedEarlier).as("recent"), onlyWWW},
			want:  "recent", reason: fault.LostName,
		},
		"the most recent of two types of key": {
			pairs: []pair{in("a", withRSA), in("a", issuedEarlier).as("recent"), onlyWWW},
			want:  "recent", reason: fault.LostName,
		},
		"the most recent that the client supports": {
			pairs: []pair{in("a", withRSA).as("RSA"), in("a"), onlyWWW}, clientLacks: x509.ECDSA,
			want: "RSA", reason: fault.LostName,
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				r.open("a", nil, test.option)
				r.serve(test.siteHosts...)
				r.server.policies = map[string]orderedPolicy{"": {keyLimits: test.limits}}
				r.deliver(test.pairs...)
				r.Pass(test.wait)
				if got := r.labelFor(pki.Name, test.limits, test.clientLacks); got != test.want {
					r.Errorf("the name gets the pair %q, want %q", got, test.want)
				}
				wantState := status.Stale
				if test.reason == "" {
					wantState = status.Current
				}
				if s := r.wantReason("a", test.reason); s.State != wantState {
					r.Errorf("the mount is %s, want %s", s.State, wantState)
				}
			})
		})
	}
}

func TestEarlierPairIsServedOnlyForTheLostName(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.open("a", nil, hosts(pki.Name, "www.test"))
		r.serve()
		r.deliver(in("a", pki.Names(pki.Name, "www.test", "unused.test")).as("earlier"), in("a", pki.Names("www.test")).as("newest"))
		r.wantServed(pki.Name, "earlier")
		r.wantServed("www.test", "newest")
		r.wantServed("unused.test", "")

		message := r.wantReason("a", fault.LostName).Error
		expiry := r.mount("a").State().Earlier[0].NotAfter.UTC().Format(time.RFC3339)
		for _, part := range []string{"is served for app.test until", expiry, "accept --path", "allow lost_name"} {
			if !strings.Contains(message, part) {
				r.Errorf("the message lacks %q: %s", part, message)
			}
		}
	})
}
