package caddytest

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// withList returns the test root's bundle, and a file of patterns that is named list.
func withList(text string) pki.Files { return trust(Root).With("list", []byte(text)) }

// listOptions have the verdicts on a peer that the file lists, and on one that it does not.
var listOptions = map[string]struct{ ofListed, ofOther string }{
	"peers_file": {admitted, "wrong_name"},
	"deny_file":  {"denied", admitted},
}

// A badLine must not show in a message, since the wrong file may hold a secret.
const badLine = "hunter2 is no pattern"

// brokenLists would list bob, if anyone.
func brokenLists() map[string]pki.Files {
	return map[string]pki.Files{
		"missing":   trust(Root),
		"empty":     withList("\ufeff \r\n\t\n"),
		"malformed": withList("# staff\n\n" + badLine + "\ncn:bob\n"),
	}
}

func TestPatternFileIsFollowed(t *testing.T) {
	t.Parallel()
	ann, bob := member(Root, "ann"), member(Root, "bob #2")
	for option, verdict := range listOptions {
		for _, place := range []string{"relative", "absolute"} {
			t.Run(option+" "+place, func(t *testing.T) {
				t.Parallel()
				atEachDoor(t, withList("\ufeff# staff\r\n\r\n  cn:ann  # on call\r\n#serial:"+serialOf(bob)), func(t *testing.T, d *door) {
					home, name := d.cas, "list"
					if place == "absolute" {
						home = newVolume(t, pki.Files{"list": []byte(read(d.cas.dir + "/list"))})
						name = home.dir + "/list"
					}
					d.Start(d.config(option+" "+name, eventsOnly))
					d.want(t, "the listed peer", ann, verdict.ofListed)
					d.want(t, "the peer in a comment", bob, verdict.ofOther)

					home.put(withList("serial:" + serialOf(bob)))
					Eventually(t, "the change is in force", func() bool {
						return explainedPeer(d.Caddy, bob.ChainPEM())[0].Reason == verdict.ofListed
					})
					d.want(t, "the peer that was added", bob, verdict.ofListed)
					d.want(t, "the peer that was taken out", ann, verdict.ofOther)

					home.put(withList("# no one\n"))
					wantState(t, trustRow(d.Caddy, d.cas.dir), "current", "")
					d.want(t, "a peer when only a comment is left", bob, verdict.ofOther)
				})
			})
		}
	}
}

func TestPeersFileWithNoPatternLeavesPeersInForce(t *testing.T) {
	t.Parallel()
	d := newDoor(t, "verifier", withList("# no one\n"))
	d.Start(d.config("peers cn:ann", "peers_file list"))
	d.want(t, "the client in peers", member(Root, "ann"), admitted)
	d.want(t, "another client", member(Root, "bob"), "wrong_name")
}

func TestPeersFileIsEnoughToAllowWrongUsage(t *testing.T) {
	t.Parallel()
	d, forServers := newDoor(t, "verifier", withList("cn:ann")), pki.Usage(x509.ExtKeyUsageServerAuth)
	d.Start(d.config("peers_file list", "allow wrong_usage"))
	d.want(t, "the listed server", member(Root, "ann", forServers), admitted)
	d.want(t, "another server", member(Root, "bob", forServers), "wrong_name")
}

func TestPatternFileIsBesideABundleThatIsNamedByItsPath(t *testing.T) {
	t.Parallel()
	c := verifying(t, filepath.Join(published(t, withList("cn:ann")), "ca.crt"), "deny_file list")
	c.wantTurnedAway(t, member(Root, "ann"))
	c.wantAdmitted(t, member(Root, "bob"))
}

func TestBrokenPatternFileFailsANewMount(t *testing.T) {
	t.Parallel()
	for option := range listOptions {
		t.Run(option, func(t *testing.T) {
			t.Parallel()
			atEachDoor(t, trust(Root), func(t *testing.T, d *door) {
				wantError(t, d.TryStart(d.config(option+" list")), "list", "missing")
				d.Start(d.config())
				for reason, files := range brokenLists() {
					t.Run(reason, func(t *testing.T) {
						d.cas.put(files)
						err := d.TryLoad(d.config(option + " list"))
						wantError(t, err, "list", reason)
						if strings.Contains(err.Error(), badLine) {
							t.Errorf("the error quotes the line: %v", err)
						}
					})
				}
			})
		})
	}
}

func TestBrokenPatternFileIsAFaultOfARunningMount(t *testing.T) {
	t.Parallel()
	ann, bob := member(Root, "ann"), member(Root, "bob")
	for option, verdict := range listOptions {
		t.Run(option, func(t *testing.T) {
			t.Parallel()
			atEachDoor(t, withList("cn:ann"), func(t *testing.T, d *door) {
				config := d.config(option + " list")
				d.Start(config)
				for reason, files := range brokenLists() {
					t.Run(reason, func(t *testing.T) {
						wantState(t, d.deliver(withList("cn:ann")), "current", "")
						d.want(t, "a peer that the sound file lacks", bob, verdict.ofOther)

						row := d.deliver(files)
						wantState(t, row, "stale", reason)
						wantText(t, row.Error, "list")
						ofAnn, ofBob := verdict.ofListed, verdict.ofOther
						if reason == "malformed" {
							wantText(t, row.Error, "line 3")
							ofBob = verdict.ofListed
							if option == "peers_file" { // a denial is not lifted, but an admission is
								ofAnn = verdict.ofOther
							}
						}
						d.want(t, "the peer of the last sound file", ann, ofAnn)
						d.want(t, "the peer that it lacked", bob, ofBob)

						must(t, d.TryLoad(config))
						wantState(t, trustRow(d.Caddy, d.cas.dir), "stale", reason)
						d.want(t, "after a reload, the peer of the last sound file", ann, ofAnn)
						d.want(t, "after a reload, the peer that it lacked", bob, ofBob)
					})
				}
				if strings.Contains(d.Log(), badLine) {
					t.Error("the log quotes the bad line")
				}
			})
		})
	}
}

func TestNoDenialIsLiftedWhileALineIsBad(t *testing.T) {
	t.Parallel()
	d := newDoor(t, "verifier", withList("cn:ann"))
	d.Start(d.config("deny_file list"))
	d.deliver(withList("cn:bob\n4a009f94\n"))
	row := d.deliver(withList("cn:cat\n4a009f94\n"))
	wantText(t, row.Error, "line 2")
	if strings.Contains(row.Error, "4a009f94") {
		t.Errorf("the status quotes the bad line: %s", row.Error)
	}
	for _, name := range []string{"ann", "bob", "cat"} {
		t.Run(name, func(t *testing.T) { d.want(t, name, member(Root, name), "denied") })
	}
	wantState(t, d.deliver(withList("cn:cat\n")), "current", "")
	d.want(t, "a client that the mended file lacks", member(Root, "bob"), admitted)
}

func TestPatternFileAndBundleDoNotHoldEachOtherBack(t *testing.T) {
	t.Parallel()
	next := pki.NewCA("next")
	d := newDoor(t, "verifier", withList("cn:ann"))
	d.Start(d.config("deny_file list"))

	d.deliver(withList("cn:bob").With("ca.crt", []byte("junk")))
	d.want(t, "a client that is denied beside a damaged bundle", member(Root, "bob"), "denied")

	d.deliver(trust(next))
	d.want(t, "a client whose CA went beside a missing file", member(Root, "cat"), "untrusted")
	d.want(t, "a client of the new CA", member(next, "cat"), admitted)
	d.want(t, "a denied client of the new CA", member(next, "bob"), "denied")
}

// serialPatterns returns lines that match no certificate of the tests.
func serialPatterns(count int) (text []byte) {
	for i := range count {
		text = fmt.Appendf(text, "serial:ffff%012x\n", i)
	}
	return text
}

func TestLargePatternFiles(t *testing.T) {
	t.Parallel()
	ann := member(Root, "ann")
	d := newDoor(t, "verifier", withList(string(serialPatterns(99_999))+"cn:ann"))
	d.Start(d.config("deny_file list"))
	d.want(t, "the last of 100,000", ann, "denied")
	d.want(t, "another client", member(Root, "bob"), admitted)

	wantState(t, d.deliver(trust(Root).With("list", bytes.Repeat([]byte("#"), 32<<20+1))), "stale", "too_large")
	d.want(t, "the denied client when the file is too large", ann, "denied")
}
