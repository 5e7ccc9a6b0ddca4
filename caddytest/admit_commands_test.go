package caddytest

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestExplainPeerKnowsTheLists(t *testing.T) {
	t.Parallel()
	files := trust(Root).With("peers", []byte("cn:ann\ncn:bob\ncn:cat")).With("deny", []byte("cn:bob"))
	atEachDoor(t, files, func(t *testing.T, d *door) {
		d.Start(d.config("peers_file peers", "deny_file deny", "deny cn:cat"))
		for name, reason := range map[string]string{"ann": admitted, "bob": "denied", "cat": "denied", "dan": "wrong_name"} {
			t.Run(name, func(t *testing.T) {
				want := []peerVerdict{{d.module, d.cas.dir, reason}}
				if got := explainedPeer(d.Caddy, member(Root, name).ChainPEM()); !slices.Equal(got, want) {
					t.Errorf("got %v, want %v", got, want)
				}
			})
		}
	})
}

func TestExplainPeerPrintsPatternsThatMatch(t *testing.T) {
	t.Parallel()
	ann := Root.Leaf(named("Ann Lee"), inUnits("ops", "staff"), pki.Names("ann.test", "spiffe://prod/ann"))
	patterns := []string{"ann.test", "spiffe://prod/ann", "cn:Ann Lee", "ou:ops", "ou:staff", "serial:" + serialOf(ann), spkiPattern(ann)}
	d := newDoor(t, "verifier", withList("# no one"))
	d.Start(d.config("deny_file list"))

	pki.Files{"peer.pem": ann.ChainPEM()}.Write(d.Dir)
	wantOutput(t, d.Caddy, true, []string{"explain", "--peer", "peer.pem"}, patterns...)

	var answer struct{ Patterns []string }
	_, body := d.Call(http.MethodPost, "/certmount/explain", string(ann.ChainPEM()))
	must(t, json.Unmarshal([]byte(body), &answer))
	if !slices.Equal(slices.Sorted(slices.Values(answer.Patterns)), slices.Sorted(slices.Values(patterns))) {
		t.Fatalf("the patterns are %q, want %q", answer.Patterns, patterns)
	}
	for _, pattern := range answer.Patterns {
		t.Run(pattern, func(t *testing.T) {
			d.deliver(withList(pattern))
			d.want(t, "the client", ann, "denied")
		})
	}
}

func TestExplainPeerKnowsKeptCAs(t *testing.T) {
	t.Parallel()
	old := pki.NewCA("old")
	d := newDoor(t, "verifier", trust(old))
	d.Start(d.config("keep_removed_cas 1h"))
	d.deliver(trust(Root))
	if got := explainedPeer(d.Caddy, old.Leaf().ChainPEM()); got[0].Reason != admitted {
		t.Errorf("a client of the kept CA gets %v", got)
	}
}

func TestExplainPeerNamesTheHostThatAdmits(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "b.test").start()
	var admitting []string
	for _, verdict := range explainedPeer(h.Caddy, h.client("b.test").ChainPEM()) {
		if verdict.Reason == admitted {
			admitting = append(admitting, verdict.Path)
		}
	}
	if want := []string{h.dir("b.test")}; !slices.Equal(admitting, want) {
		t.Errorf("the client is admitted by %q, want %q", admitting, want)
	}
}

func TestCheckReadsPatternFiles(t *testing.T) {
	t.Parallel()
	for flag, count := range map[string]string{"--peers-file": `"peer_patterns":2`, "--deny-file": `"deny_patterns":2`} {
		check := func(t *testing.T, files pki.Files, wantSuccess bool) string {
			return wantExit(t, New(t), wantSuccess, "check", "--role", "trust", "--json", flag, "list", published(t, files))
		}
		t.Run(flag+" sound", func(t *testing.T) {
			out := check(t, withList("# staff\ncn:ann\nou:ops\n"), true)
			wantText(t, strings.Join(strings.Fields(out), ""), count)
		})
		for reason, files := range brokenLists() {
			t.Run(flag+" "+reason, func(t *testing.T) {
				out := check(t, files, false)
				wantText(t, out, reason, "list")
				if strings.Contains(out, badLine) {
					t.Errorf("the output quotes the bad line: %s", out)
				}
			})
		}
	}
}

func TestCheckPerHost(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "b.test")
	args := []string{"check", "--role", "trust", "--per-host", "--bundle", "client-ca.crt", h.pattern()}
	t.Run("sound hosts", func(t *testing.T) { wantOutput(t, h.Caddy, true, args, h.dir("a.test"), h.dir("b.test")) })
	t.Run("no bundle", func(t *testing.T) {
		wantOutput(t, h.Caddy, false, []string{"check", "--role", "trust", "--per-host", h.pattern()}, "needs bundle")
	})
	t.Run("a broken host", func(t *testing.T) {
		pki.Files{"client-ca.crt": []byte("junk")}.Publish(h.dir("c.test"))
		wantOutput(t, h.Caddy, false, args, h.dir("a.test"), h.dir("c.test"), "malformed")
	})
}
