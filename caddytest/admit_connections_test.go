package caddytest

import (
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// closingSides are the modules that end open connections.
var closingSides = map[string]func(*testing.T, pki.Files) side{
	"verifier":  bothSides["client"],
	"transport": bothSides["upstream"],
	"handler": func(t *testing.T, files pki.Files) side {
		s := clientSide(t, files, func(dir string, options ...string) string {
			return clientAuth("mode require") + "\n" + block("tls_mount_verify", dir, append(options, "close_streams")...)
		})
		s.uses = streamUses // it follows only requests in flight
		return s
	},
}

func TestPatternsEndOnlyThatPeersConnections(t *testing.T) {
	t.Parallel()
	doomed, good := member(Root, "doomed"), member(Root, "good")
	for name, row := range map[string]struct {
		// Either the option or the file changes.
		option, list, nextOption, nextList string
	}{
		"added to deny_file":          {option: "deny_file list", list: "# no one", nextList: "serial:" + serialOf(doomed)},
		"denied beside a bad line":    {option: "deny_file list", list: "# no one", nextList: badLine + "\n" + spkiPattern(doomed)},
		"taken out of peers_file":     {option: "peers_file list", list: "cn:doomed\ncn:good", nextList: "cn:good"},
		"denied by a reload":          {nextOption: "deny cn:doomed"},
		"a reload brings a deny_file": {list: "cn:doomed", nextOption: "deny_file list"},
	} {
		for module, newSide := range closingSides {
			t.Run(module+"/"+name, func(t *testing.T) {
				t.Parallel()
				s := newSide(t, withList(row.list))
				if row.nextOption != "" { // at a reload Caddy itself closes the others
					s.uses = streamUses
				}
				s.Start(s.config(row.option))
				ending, staying := s.openAll(t, 0, doomed), s.openAll(t, 1, good)
				if row.nextOption != "" {
					s.Load(s.config(row.nextOption))
				} else {
					s.cas.put(trust(Root))
					s.Recheck()
					ending.only(streamUses).wantAlive(t, "while the file is missing")
					s.cas.put(withList(row.nextList))
				}
				ending.wantEnded(t, "refused")
				staying.wantAlive(t, "another peer")
			})
		}
	}
}

func TestDenyFileIsFollowedForStreamsFromBeforeAReload(t *testing.T) {
	t.Parallel()
	for module, newSide := range closingSides {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			s := newSide(t, withList("# no one"))
			s.uses = streamUses
			s.Start(s.config("deny_file list"))
			ending, staying := s.openAll(t, 0, member(Root, "doomed")), s.openAll(t, 1, member(Root, "good"))
			s.Load(s.config("deny_file list", "settle 10ms"))
			ending.wantAlive(t, "not yet denied")
			s.cas.put(withList("cn:doomed"))
			ending.wantEnded(t, "denied")
			staying.wantAlive(t, "another peer")
		})
	}
}

func TestKeptCAKeepsItsConnectionsUntilAccept(t *testing.T) {
	t.Parallel()
	old := pki.NewCA("old")
	for module, newSide := range closingSides {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			s := newSide(t, trust(old, Root))
			s.Start(s.config("keep_removed_cas 1h"))
			ending, staying := s.openAll(t, 0, backendCert(old)), s.openAll(t, 1, backendCert(Root))
			s.cas.put(trust(Root))
			s.Recheck()
			ending.only(streamUses).wantAlive(t, "kept")
			acceptTrust(t, s.Caddy, s.cas.dir)
			ending.wantEnded(t, "no longer kept")
			staying.only(streamUses).wantAlive(t, "another peer")
		})
	}
}

func TestKeptCAsConnectionsEndWithItsTime(t *testing.T) {
	t.Parallel()
	old := pki.NewCA("old")
	for module, newSide := range closingSides {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			s := newSide(t, trust(old, Root))
			s.Start(s.config("keep_removed_cas 1s", eventsOnly))
			ending, staying := s.openAll(t, 0, backendCert(old)), s.openAll(t, 1, backendCert(Root))
			s.cas.put(trust(Root))
			ending.wantEnded(t, "its time is up")
			staying.only(streamUses).wantAlive(t, "another peer")
		})
	}
}
