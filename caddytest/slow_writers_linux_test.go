package caddytest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file tests files that are written in place, by a writer that pauses halfway.

// beginWriting does what a shell's > does, and writes the first part. finish writes
// the rest and closes the file.
func beginWriting(t *testing.T, path string, first []byte) (finish func(rest []byte)) {
	file := pki.Must(os.Create(path))
	t.Cleanup(func() { _ = file.Close() }) // finish may have closed it
	pki.Must(file.Write(first))
	return func(rest []byte) {
		pki.Must(file.Write(rest))
		must(t, file.Close())
	}
}

// A pacemaker is a site whose pair is written in place. Its rotations show that
// Caddy has had the time to let an earlier write to any file settle.
type pacemaker struct{ dir string }

func newPacemaker(t *testing.T) pacemaker {
	p := pacemaker{t.TempDir()}
	leafFor("pace.test").Secret().Write(p.dir)
	return p
}

func (p pacemaker) site() string { return site("pace.test", mount(p.dir)) }

func (p pacemaker) outwaitSettling(c *Caddy) {
	c.T.Helper()
	for range 3 {
		cert := leafFor("pace.test")
		cert.Secret().Write(p.dir)
		c.AwaitServed(cert)
	}
}

func TestSlowWriterOfABundleCutsNoStream(t *testing.T) {
	t.Parallel()
	other, ca, removed := pki.NewCA("other"), pki.NewCA("peers"), pki.NewCA("removed")
	id := pki.Names("127.0.0.1", "spiffe://prod.test/api")
	for name, row := range map[string]struct {
		file, option string
		first        []byte
	}{
		"half of ca.crt":           {"ca.crt", eventsOnly, pki.Bundle(other)},
		"half of ca.crt, polled":   {"ca.crt", "poll_interval 100ms", pki.Bundle(other)},
		"an emptied SPIFFE bundle": {"prod.test.spiffe-trust-bundle.pem", "bundle *.pem", nil},
	} {
		for role, newSide := range bothSides {
			t.Run(role+"/"+name, func(t *testing.T) {
				t.Parallel()
				s, dir, pace := newSide(t, nil), t.TempDir(), newPacemaker(t)
				s.uses = streamUses
				pki.Files{row.file: pki.Bundle(other, ca, removed)}.Write(dir)
				s.Start(strings.ReplaceAll(s.config(row.option), s.cas.dir, dir) + pace.site())
				ending, staying := s.openAll(t, 0, removed.Leaf(id)), s.openAll(t, 1, ca.Leaf(id))

				finish := beginWriting(t, filepath.Join(dir, row.file), row.first)
				pace.outwaitSettling(s.Caddy)
				staying.wantAlive(t, "while the file is open")
				finish(pki.Bundle(ca))
				ending.wantEnded(t, "left out of the finished file")
				staying.wantAlive(t, "after the file is closed")
				if lines := s.Logged("rejected", dir); len(lines) > 0 {
					t.Errorf("the unfinished file was judged: %s", lines[0])
				}
			})
		}
	}
}

func TestSlowWriterOfAPairHasNoHalfChainJudged(t *testing.T) {
	t.Parallel()
	// With the doubts allowed, nothing else would keep a bare leaf from clients.
	for name, option := range map[string]string{"by default": "", "with doubts allowed": "allow lost_intermediate untrusted"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			first, dir, pace := Issuer.Leaf(), t.TempDir(), newPacemaker(t)
			first.Secret().Write(dir)
			c := Start(t, app(dir, option)+pace.site())

			renewed := Issuer.Leaf(pki.Key(first.Key))
			finish := beginWriting(t, filepath.Join(dir, "tls.crt"), pki.Bundle(renewed))
			pace.outwaitSettling(c)
			c.WantServed(first)
			finish(pki.Bundle(Issuer))
			c.AwaitServed(renewed)
			if lines := c.Logged("rejected", dir); len(lines) > 0 {
				t.Errorf("the unfinished file was judged: %s", lines[0])
			}
		})
	}
}

func TestWriterThatNeverClosesDelaysAChangeOnlyForAWhile(t *testing.T) {
	heavy(t)
	t.Parallel()
	first, next, pairDir, casDir := Issuer.Leaf(), pki.NewCA("next"), t.TempDir(), t.TempDir()
	first.Secret().Write(pairDir)
	trust(Root).Write(casDir)
	c := Start(t, site(pki.Name, mount(pairDir, eventsOnly), clientAuth("mode request", block("verifier mount", casDir, eventsOnly))))

	renewed := Issuer.Leaf(pki.Key(first.Key))
	beginWriting(t, filepath.Join(pairDir, "tls.crt"), renewed.ChainPEM())
	beginWriting(t, filepath.Join(casDir, "ca.crt"), pki.Bundle(next))
	c.AwaitServed(renewed)
	c.awaitAdmitted(t, next.Leaf())
	c.wantTurnedAway(t, Root.Leaf())
}
