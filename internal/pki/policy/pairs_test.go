package policy

import (
	"crypto/ed25519"
	"crypto/rand"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// pairs are what the tables below name. Unless its label says otherwise, each is public,
// valid for 90 days, and for just the mount's host. The label "" is no pair.
var pairs = func() map[string]*certfile.Pair {
	const host = "a.app.test"
	own, oneHour := pki.Names(host), pki.Valid(-time.Hour, time.Hour)
	_, otherKey, err := ed25519.GenerateKey(rand.Reader)
	pki.Check(err)
	all := map[string]*certfile.Pair{"bare": bare(issuer.Leaf(own))}
	for label, cert := range map[string]*pki.Cert{
		"good":             issuer.Leaf(own),
		"renewed":          issuer.Leaf(own),
		"wildcard":         issuer.Leaf(pki.Names("*.app.test")),
		"two names":        issuer.Leaf(pki.Names(host, "b.test")),
		"other host":       issuer.Leaf(pki.Names("b.test")),
		"third host":       issuer.Leaf(pki.Names("c.test")),
		"host as CN":       issuer.Leaf(func(c *pki.Cert) { c.Subject.CommonName = host }),
		"other key":        issuer.Leaf(own, pki.Key(otherKey)),
		"one hour":         issuer.Leaf(own, oneHour),
		"other host, 1h":   issuer.Leaf(pki.Names("b.test"), oneHour),
		"staging":          private.Leaf(own),
		"staging again":    private.Leaf(own),
		"expired":          issuer.Leaf(own, pki.Expired),
		"early":            issuer.Leaf(own, early),
		"for clients":      issuer.Leaf(own, clientOnly),
		"also for clients": issuer.Leaf(own, clientOnly),
		"placeholder":      pki.NewCA("cert-manager.local").Leaf(own),
	} {
		all[label] = pairOf(cert)
	}
	for _, n := range []string{"1", "2", "3", "4", "5"} {
		all["host and "+n] = pairOf(issuer.Leaf(pki.Names(host, n+".test")))
	}
	return all
}()

type labels = []string

func labelled(label string) *certfile.Pair {
	pair, known := pairs[label]
	if !known && label != "" {
		panic("no pair has the label " + label)
	}
	return pair
}

func labelOf(pair *certfile.Pair) string {
	for label, known := range pairs {
		if known == pair {
			return label
		}
	}
	return ""
}

// labelsOf leaves out entries that are nil.
func labelsOf(entries ...*Entry) (all labels) {
	for _, e := range entries {
		if e != nil {
			all = append(all, labelOf(e.Pair))
		}
	}
	return all
}

func (m *mount) decide(onDisk string, now time.Time) {
	m.Pairs = Decide(m.Pairs, labelled(onDisk), m.rules, m.roots, now)
}

// A result describes Pairs by their labels.
type result struct {
	// served is the newest pair and then the earlier ones.
	served         labels
	held, lastGood string
	// problem is the fault or the doubt of the newest pair.
	problem fault.Reason
}

func (want result) check(t *testing.T, p Pairs) {
	t.Helper()
	if got := labelsOf(p.Served()...); !slices.Equal(got, want.served) {
		t.Errorf("the newest and the earlier pairs are %q, want %q", got, want.served)
	}
	if got := strings.Join(labelsOf(p.Held), ""); got != want.held {
		t.Errorf("the pair that is held back is %q, want %q", got, want.held)
	}
	if got := labelOf(p.LastGood.Pair); got != want.lastGood {
		t.Errorf("the last good chain is %q, want %q", got, want.lastGood)
	}
	if p.Newest == nil {
		return
	}
	if got := reasonOf(p.Newest.Problem()); got != want.problem {
		t.Errorf("the newest pair has the problem %q, want %q", got, want.problem)
	}
}

func TestKeep(t *testing.T) {
	for name, test := range map[string]struct {
		newest        string
		earlier, want labels
		edit          func(*mount)
	}{
		"a renewal keeps nothing":           {newest: "renewed", earlier: labels{"good"}},
		"an added name keeps nothing":       {newest: "two names", earlier: labels{"good"}},
		"a wildcard for the name":           {newest: "wildcard", earlier: labels{"good"}},
		"a dropped name":                    {newest: "good", earlier: labels{"two names"}, want: labels{"two names"}},
		"a dropped wildcard":                {newest: "good", earlier: labels{"wildcard"}, want: labels{"wildcard"}},
		"a name that is only a common name": {newest: "host as CN", earlier: labels{"good"}, want: labels{"good"}},
		"another key type":                  {newest: "other key", earlier: labels{"good"}, want: labels{"good"}},
		"a doubt":                           {newest: "staging", earlier: labels{"good"}, want: labels{"good"}},
		"the newest has come to a fault":    {newest: "expired", earlier: labels{"good"}, want: labels{"good"}},
		"an earlier pair with a fault":      {newest: "other host", earlier: labels{"expired"}},
		"an earlier pair with a doubt":      {newest: "other host", earlier: labels{"staging"}},
		"each earlier pair is judged alone": {newest: "renewed", earlier: labels{"other host", "good"}, want: labels{"other host"}},

		"allow lost_name":                   {newest: "other host", earlier: labels{"good"}, edit: allowing(fault.LostName)},
		"allow wrong_key_type":              {newest: "other key", earlier: labels{"good"}, edit: allowing(fault.WrongKeyType)},
		"allow lost_name, another key type": {newest: "other key", earlier: labels{"two names"}, edit: allowing(fault.LostName), want: labels{"two names"}},

		"an identity with other names":      {newest: "other host", earlier: labels{"good"}, edit: asIdentity},
		"an identity with another key type": {newest: "other key", earlier: labels{"good"}, edit: asIdentity},
		"an identity with a doubt":          {newest: "bare", earlier: labels{"good"}, edit: asIdentity, want: labels{"good"}},

		"of five, the oldest goes": {
			newest: "good", earlier: labels{"host and 5", "host and 4", "host and 3", "host and 2", "host and 1"},
			want: labels{"host and 5", "host and 4", "host and 3", "host and 2"},
		},
		"of five, the oldest that covers no host goes": {
			newest: "good", earlier: labels{"other host", "host and 3", "third host", "host and 2", "host and 1"},
			want: labels{"other host", "host and 3", "host and 2", "host and 1"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMount(test.edit)
			m.decide("good", time.Now()) // the chain that doubts come from
			var earlier []*Entry
			for _, label := range test.earlier {
				earlier = append(earlier, m.check(labelled(label)))
			}
			if got := labelsOf(Keep(m.check(labelled(test.newest)), earlier, m.rules)...); !slices.Equal(got, test.want) {
				t.Errorf("kept %q, want %q", got, test.want)
			}
		})
	}
}

func TestDecide(t *testing.T) {
	// later is a step of its own: two hours pass, and the files stay.
	const later = "two hours later"
	for name, test := range map[string]struct {
		deliveries labels
		want       result
	}{
		"unusable files at the start": {labels{""}, result{}},
		"unusable files later":        {labels{"good", ""}, result{served: labels{"good"}, lastGood: "good"}},
		"a renewal":                   {labels{"good", "renewed"}, result{served: labels{"renewed"}, lastGood: "renewed"}},

		"a fault is served at the start":      {labels{"expired"}, result{served: labels{"expired"}, problem: fault.Expired}},
		"a fault is held back":                {labels{"good", "expired"}, result{served: labels{"good"}, held: "expired", lastGood: "good"}},
		"a held pair goes with its files":     {labels{"good", "expired", ""}, result{served: labels{"good"}, lastGood: "good"}},
		"a held pair goes live at its date":   {labels{"good", "early", later}, result{served: labels{"early"}, lastGood: "early"}},
		"a valid fault replaces an expired":   {labels{"one hour", "for clients", later}, result{served: labels{"for clients"}, lastGood: "one hour", problem: fault.WrongUsage}},
		"an expired fault replaces no valid":  {labels{"for clients", "expired"}, result{served: labels{"for clients"}, held: "expired", problem: fault.WrongUsage}},
		"the same fault replaces":             {labels{"for clients", "also for clients"}, result{served: labels{"also for clients"}, problem: fault.WrongUsage}},
		"another fault does not replace":      {labels{"for clients", "placeholder"}, result{served: labels{"for clients"}, held: "placeholder", problem: fault.WrongUsage}},
		"any valid pair replaces a temporary": {labels{"placeholder", "for clients"}, result{served: labels{"for clients"}, problem: fault.WrongUsage}},

		"a doubt is the newest at once":      {labels{"good", "staging"}, result{served: labels{"staging", "good"}, lastGood: "good", problem: fault.Untrusted}},
		"a doubt outlasts a second delivery": {labels{"good", "staging", "staging again"}, result{served: labels{"staging again", "good"}, lastGood: "good", problem: fault.Untrusted}},
		"a doubt outlasts the old pair":      {labels{"one hour", "bare", later}, result{served: labels{"bare"}, lastGood: "one hour", problem: fault.LostIntermediate}},
		"a doubt ends with the right files":  {labels{"good", "staging", "renewed"}, result{served: labels{"renewed"}, lastGood: "renewed"}},
		"a doubt holds back a fault": {
			labels{"good", "staging", "for clients"},
			result{served: labels{"staging", "good"}, held: "for clients", lastGood: "good", problem: fault.Untrusted},
		},

		"a lost name is the newest at once":  {labels{"good", "other host"}, result{served: labels{"other host", "good"}, lastGood: "other host"}},
		"earlier pairs, most recent first":   {labels{"good", "other host", "third host"}, result{served: labels{"third host", "other host", "good"}, lastGood: "third host"}},
		"an earlier pair goes at its expiry": {labels{"one hour", "other host", later}, result{served: labels{"other host"}, lastGood: "other host"}},
		"an earlier pair goes when covered":  {labels{"good", "other host", "two names"}, result{served: labels{"two names"}, lastGood: "two names"}},
		"an earlier pair comes back":         {labels{"good", "other host", "good"}, result{served: labels{"good", "other host"}, lastGood: "good"}},
		"an earlier pair outlives the newest": {
			labels{"good", "other host, 1h", later},
			result{served: labels{"other host, 1h", "good"}, lastGood: "other host, 1h", problem: fault.Expired},
		},
	} {
		t.Run(name, func(t *testing.T) {
			m, now, onDisk := newMount(), time.Now(), ""
			for _, step := range test.deliveries {
				if step == later {
					now = now.Add(2 * time.Hour)
				} else {
					onDisk = step
				}
				m.decide(onDisk, now)
			}
			test.want.check(t, m.Pairs)

			before := m.Pairs
			m.decide(onDisk, now)
			if !m.SameAs(before) {
				t.Error("deciding again on the same files changed the pairs")
			}
		})
	}
}

func TestRestore(t *testing.T) {
	for name, test := range map[string]struct {
		chain, persisted, onDisk string
		want                     result
	}{
		"nothing is stored":              {"", "", "staging", result{served: labels{"staging"}, lastGood: "staging"}},
		"a chain serves nothing":         {"good", "", "", result{lastGood: "good"}},
		"a chain holds back no fault":    {"good", "", "expired", result{served: labels{"expired"}, lastGood: "good", problem: fault.Expired}},
		"a chain brings back a doubt":    {"good", "", "staging", result{served: labels{"staging"}, lastGood: "good", problem: fault.Untrusted}},
		"the files are unusable":         {"good", "good", "", result{served: labels{"good"}, lastGood: "good"}},
		"the files have a fault":         {"good", "good", "for clients", result{served: labels{"good"}, held: "for clients", lastGood: "good"}},
		"the files have a doubt":         {"good", "good", "staging", result{served: labels{"staging", "good"}, lastGood: "good", problem: fault.Untrusted}},
		"a doubt, and no chain is left":  {"", "good", "staging", result{served: labels{"staging", "good"}, lastGood: "good", problem: fault.Untrusted}},
		"the files have lost a name":     {"good", "good", "other host", result{served: labels{"other host", "good"}, lastGood: "other host"}},
		"the files are a renewal":        {"good", "good", "renewed", result{served: labels{"renewed"}, lastGood: "renewed"}},
		"the files are the stored pair":  {"good", "good", "good", result{served: labels{"good"}, lastGood: "good"}},
		"the stored pair is now a fault": {"", "for clients", "other host", result{served: labels{"other host"}, lastGood: "other host"}},
	} {
		// Storage may answer before or after the mount has first decided on its files.
		for when, isLate := range map[string]bool{"storage first": false, "files first": true} {
			t.Run(name+"/"+when, func(t *testing.T) {
				m, now := newMount(), time.Now()
				if isLate {
					m.decide(test.onDisk, now)
				}
				m.Pairs = m.Restore(Chain{Pair: labelled(test.chain), Public: test.chain != ""}, labelled(test.persisted), m.rules, m.roots, now)
				m.decide(test.onDisk, now)
				test.want.check(t, m.Pairs)
			})
		}
	}
}

func TestInherit(t *testing.T) {
	for name, test := range map[string]struct {
		deliveries labels
		// names is the option of the new mount.
		names Coverage
		want  result
	}{
		"earlier pairs stay": {labels{"good", "other host"}, nil, result{served: labels{"other host", "good"}, lastGood: "other host"}},
		"a doubt stays":      {labels{"good", "staging"}, nil, result{served: labels{"staging", "good"}, lastGood: "good", problem: fault.Untrusted}},
		"a held pair stays":  {labels{"good", "expired"}, nil, result{served: labels{"good"}, held: "expired", lastGood: "good"}},

		"only the newest has the names":      {labels{"good", "other host"}, Coverage{"b.test"}, result{served: labels{"other host"}, lastGood: "other host"}},
		"only an earlier pair has the names": {labels{"good", "other host"}, Coverage{"a.app.test"}, result{served: labels{"good"}, lastGood: "other host"}},
		"no pair has the names":              {labels{"good", "other host"}, Coverage{"c.test"}, result{}},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMount()
			for _, label := range test.deliveries {
				m.decide(label, time.Now())
			}
			before := labelsOf(m.Served()...)
			m.rules.Names = test.names
			test.want.check(t, m.Inherit(m.rules))
			if after := labelsOf(m.Served()...); !slices.Equal(after, before) {
				t.Errorf("the old mount's pairs went from %q to %q", before, after)
			}
		})
	}
}

func TestInheritOfAChainWithNoPair(t *testing.T) {
	for name, want := range map[string]result{"a.app.test": {lastGood: "good"}, "c.test": {}} {
		t.Run(name, func(t *testing.T) {
			want.check(t, Pairs{LastGood: Chain{Pair: labelled("good")}}.Inherit(Rules{Names: Coverage{name}}))
		})
	}
}

func TestWarningOfADroppedNameEnds(t *testing.T) {
	for name, test := range map[string]struct {
		step  func(*mount)
		stays bool
	}{
		"not at a poll":        {func(m *mount) { m.decide("good", time.Now()) }, true},
		"not at a reload":      {func(m *mount) { m.Pairs = m.Inherit(m.rules) }, true},
		"at the next rotation": {func(m *mount) { m.decide("renewed", time.Now()) }, false},
		"with allow lost_name": {func(m *mount) { m.Pairs = m.Inherit(Rules{Allow: []fault.Reason{fault.LostName}}) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMount()
			m.decide("two names", time.Now())
			m.decide("good", time.Now())
			test.step(m)
			if stays := slices.Contains(m.Notes, droppedNames+"b.test"); stays != test.stays {
				t.Errorf("the warning stays: %v, want %v; the warnings are %q", stays, test.stays, m.Notes)
			}
		})
	}
}
