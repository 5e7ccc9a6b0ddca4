package caddytest

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A hosting is a Caddy with a directory for each host. Each host has a client CA of its
// own, and in ca.crt the root that all of them share.
type hosting struct {
	*Caddy
	base, pair string
	cas        map[string]*pki.Cert
}

func newHosting(t *testing.T, hosts ...string) *hosting {
	h := &hosting{Caddy: New(t), base: t.TempDir() + "/hosts", cas: make(map[string]*pki.Cert)}
	h.pair, _ = mounted(t, "a.test", "b.test", "*.test")
	must(t, os.Mkdir(h.base, 0o755))
	for _, host := range hosts {
		h.add(host)
	}
	return h
}

func (h *hosting) dir(host string) string       { return h.base + "/" + host }
func (h *hosting) pattern() string              { return h.dir("*") }
func (h *hosting) client(host string) *pki.Cert { return h.cas[host].Leaf(named("ann")) }

// add gives a host a new CA. All those CAs have the same name.
func (h *hosting) add(host string) {
	h.cas[host] = pki.NewCA("clients")
	h.files(host).Publish(h.dir(host))
}

func (h *hosting) files(host string) pki.Files {
	return trust(Root).With("client-ca.crt", pki.Bundle(h.cas[host]))
}

// remove takes a host's directory away in one step.
func (h *hosting) remove(host string) { pki.Check(os.Rename(h.dir(host), h.T.TempDir()+"/gone")) }

func (h *hosting) verifier(options ...string) string {
	return onlyVerifier(h.pattern(), append(options, "per_host", "bundle client-ca.crt")...)
}

// config serves its one pair for any name, so that only the verifier refuses a handshake.
func (h *hosting) config(options ...string) string { return site("", h.pair, h.verifier(options...)) }

func (h *hosting) start(options ...string) *hosting {
	h.Start(h.config(options...))
	return h
}

func (h *hosting) wantIn(t *testing.T, who, host string, client *pki.Cert) {
	t.Helper()
	for _, version := range httpVersions {
		if err := requestAs(t, h.Caddy, version, host, host, client); err != nil {
			t.Fatalf("%s is refused at %s over HTTP%s: %v", who, host, version, err)
		}
	}
}

func (h *hosting) wantOut(t *testing.T, who, host string, client *pki.Cert) {
	t.Helper()
	for _, version := range httpVersions {
		if err := requestAs(t, h.Caddy, version, host, host, client); !isAlert(err) {
			t.Fatalf("%s got %v at %s over HTTP%s, want a refused handshake", who, err, host, version)
		}
	}
}

func (h *hosting) awaitGone(host string) {
	Eventually(h.T, host+" has no status", func() bool { return len(h.Statuses(h.dir(host))) == 0 })
}

func TestEachHostHasItsOwnCAs(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]func(*testing.T, *hosting) string{
		"Caddyfile": func(_ *testing.T, h *hosting) string {
			for host := range h.cas {
				leafFor(host).Secret().With("ca.crt", pki.Bundle(Root)).With("client-ca.crt", pki.Bundle(h.cas[host])).Publish(h.dir(host))
			}
			return site("", mount(h.pattern()), h.verifier())
		},
		"JSON": func(t *testing.T, h *hosting) string {
			pair, _ := issued(t, pki.Names("*.test"))
			d := door{Caddy: h.Caddy, module: "verifier", pairDir: pair.dir}
			return d.configInJSON(trustFields(h.pattern(), "per_host", "bundle client-ca.crt"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHosting(t, "a.test", "b.test")
			h.Start(config(t, h))
			for host, other := range map[string]string{"a.test": "b.test", "b.test": "a.test"} {
				t.Run(host, func(t *testing.T) {
					client := h.client(host)
					h.wantIn(t, "the host's client", host, client)
					h.wantOut(t, "a client that another host has just admitted", other, client)
					h.wantOut(t, "a client of the shared ca.crt", host, Root.Leaf())
					h.wantOut(t, "a client with no certificate", host, nil)
					wantState(t, trustRow(h.Caddy, h.dir(host)), "current", "")
				})
			}
			h.wantIn(t, "a client that asks in capitals", "A.Test", h.client("a.test"))
		})
	}
}

func TestPerHostRequestNamesNoCAs(t *testing.T) {
	t.Parallel()
	if names := namedCAs(t, newHosting(t, pki.Name).start().Caddy); len(names) > 0 {
		t.Errorf("the certificate request names %q", names)
	}
}

func TestBrokenHostFailsAlone(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "damaged.test", "missing.test")
	h.files("damaged.test").With("client-ca.crt", []byte("junk")).Publish(h.dir("damaged.test"))
	trust(Root).Publish(h.dir("missing.test"))
	h.start()
	h.wantIn(t, "the sound host's client", "a.test", h.client("a.test"))
	h.wantOut(t, "a client that asks for no tenant", "unknown.test", h.client("a.test"))
	for host, reason := range map[string]string{"damaged.test": "malformed", "missing.test": "missing"} {
		t.Run(host, func(t *testing.T) {
			if row := trustRow(h.Caddy, h.dir(host)); row.Reason != reason {
				t.Errorf("the host's row has the reason %q, want %q", row.Reason, reason)
			}
			h.wantOut(t, "the host's client", host, h.client(host))
			h.wantOut(t, "another host's client", host, h.client("a.test"))
			h.wantOut(t, "a client of the shared ca.crt", host, Root.Leaf())
			h.add(host)
			h.AwaitState(h.dir(host), "current", "")
			h.wantIn(t, "the mended host's client", host, h.client(host))
		})
	}
}

func TestMatchThatIsNoHostNameIsIgnored(t *testing.T) {
	t.Parallel()
	names := []string{"Shop.test", "bücher.test", "two words", "a..test"}
	h := newHosting(t, append(names, "a.test")...).start()
	h.wantIn(t, "the sound host's client", "a.test", h.client("a.test"))
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			if len(h.Logged(`"level":"warn"`, "ignoring", name)) == 0 {
				t.Error("no warning is logged")
			}
			if rows := h.Statuses(h.dir(name)); len(rows) > 0 {
				t.Errorf("it has a status: %+v", rows)
			}
			if body, err := askHost(t, h.Caddy, "1", TLS(name, h.client(name)), "a.test"); !isAlert(err) {
				t.Errorf("its client got %q and %v, want a refused handshake", body, err)
			}
		})
	}
	h.wantOut(t, "the client of Shop.test", "shop.test", h.client("Shop.test"))
}

func TestHostsComeAndGoWithNoReload(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test").start("keep_removed_cas 1h", eventsOnly)
	h.add("b.test")
	h.AwaitState(h.dir("b.test"), "current", "")
	first := h.client("b.test")
	h.wantIn(t, "the new host's client", "b.test", first)

	h.add("b.test")
	h.Recheck()
	second := h.client("b.test")
	h.wantIn(t, "a client of the kept CA", "b.test", first)
	h.wantOut(t, "a client of another host's kept CA", "a.test", first)
	awaitValue(h.Caddy, "kept", []byte("CERTIFICATE"))

	h.remove("b.test")
	h.awaitGone("b.test")
	h.wantOut(t, "the removed host's client", "b.test", second)

	h.add("b.test")
	h.AwaitState(h.dir("b.test"), "current", "")
	wantOnlyTheNewOwner := func(t *testing.T) {
		h.wantIn(t, "the new owner's client", "b.test", h.client("b.test"))
		h.wantOut(t, "the last owner's client", "b.test", second)
		h.wantOut(t, "a client of the last owner's kept CA", "b.test", first)
	}
	t.Run("made again", wantOnlyTheNewOwner)
	h.Load(h.config("keep_removed_cas 1h"))
	t.Run("after a reload", wantOnlyTheNewOwner)
	h.Stop()
	h.start("keep_removed_cas 1h")
	t.Run("after a restart", wantOnlyTheNewOwner)
}

func TestHostsKeptCAOutlastsARestartUntilAccept(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test", "b.test").start("keep_removed_cas 1h")
	old := map[string]*pki.Cert{"a.test": h.cas["a.test"], "b.test": h.cas["b.test"]}
	for host, ca := range old {
		h.add(host)
		awaitValue(h.Caddy, "kept", pki.Bundle(ca))
	}
	h.Kill()
	h.start("keep_removed_cas 1h")
	h.wantIn(t, "a client of the kept CA", "a.test", old["a.test"].Leaf())
	h.wantOut(t, "a client of another host's kept CA", "b.test", old["a.test"].Leaf())

	acceptTrust(t, h.Caddy, h.dir("a.test"))
	h.wantOut(t, "after accept, a client of the old CA", "a.test", old["a.test"].Leaf())
	h.wantIn(t, "a client of the other host's kept CA", "b.test", old["b.test"].Leaf())
}

func TestHostsConnectionsEndWithIt(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		reloads bool
		end     func(*hosting)
	}{
		"removed":                {false, func(h *hosting) { h.remove(pki.Name) }},
		"deleted file by file":   {false, func(h *hosting) { pki.Check(os.RemoveAll(h.dir(pki.Name))) }},
		"removed after a reload": {true, func(h *hosting) { h.remove(pki.Name) }},
		"given another CA":       {false, func(h *hosting) { h.add(pki.Name) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHosting(t, pki.Name, "leaving.test", "staying.test")
			s := clientSide(t, trust(Root), func(_ string, options ...string) string { return h.verifier(options...) })
			h.Caddy = s.Start(s.config(eventsOnly))
			if test.reloads { // at a reload Caddy itself closes the others
				s.uses = streamUses
			}
			open := s.openAll(t, 0, h.client(pki.Name))
			if test.reloads {
				s.Load(s.config(eventsOnly, "settle 10ms"))
			}
			h.remove("leaving.test")
			h.awaitGone("leaving.test")
			open.only(streamUses).wantAlive(t, "another host has gone")

			start := time.Now()
			test.end(h)
			open.wantEnded(t, "its host has gone")
			// The promise is a second. The rest is for a busy machine.
			if took := time.Since(start); took > 5*time.Second {
				t.Errorf("the connections ended after %v", took)
			}
		})
	}
}

func TestLostVolumeEndsNoHost(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"vanished", "replaced by an empty directory"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHosting(t, pki.Name)
			s := clientSide(t, trust(Root), func(string, ...string) string { return h.verifier() })
			s.uses = streamUses
			s.Start(s.config())
			open := s.openAll(t, 0, h.client(pki.Name))
			must(t, os.Rename(h.base, h.base+".lost"))
			if name != "vanished" {
				must(t, os.Mkdir(h.base, 0o755))
			}
			s.Recheck()
			s.Await(h.pattern(), "shows the fault", func(s Status) bool { return s.Path == h.pattern() && s.Reason != "" })
			s.wantAdmitted(t, h.client(pki.Name))
			open.wantAlive(t, "the volume is lost")
		})
	}
}

func TestPatternFilesUnderPerHost(t *testing.T) {
	t.Parallel()
	for option, verdict := range listOptions {
		want := func(t *testing.T, h *hosting, who, host, reason string) {
			t.Helper()
			if reason == admitted {
				h.wantIn(t, who, host, h.client(host))
			} else {
				h.wantOut(t, who, host, h.client(host))
			}
		}
		t.Run("a relative "+option+" is each host's own", func(t *testing.T) {
			t.Parallel()
			h := newHosting(t, "a.test", "b.test", "c.test")
			h.files("a.test").With("list", []byte("cn:ann")).Publish(h.dir("a.test"))
			h.files("b.test").With("list", []byte("cn:bob")).Publish(h.dir("b.test"))
			h.start(option + " list")
			want(t, h, "a client that its host lists", "a.test", verdict.ofListed)
			want(t, h, "a client that another host lists", "b.test", verdict.ofOther)
			h.wantOut(t, "a client of a host that lacks the file", "c.test", h.client("c.test"))
		})
		t.Run("an absolute "+option+" is for all hosts", func(t *testing.T) {
			t.Parallel()
			h, shared := newHosting(t, "a.test"), newVolume(t, withList(badLine))
			wantError(t, h.TryStart(h.config(option+" "+shared.dir+"/list")), "line 1")
			shared.put(withList("cn:bob"))
			h.start(option + " " + shared.dir + "/list")
			want(t, h, "a client that is not listed", "a.test", verdict.ofOther)
			shared.put(withList("cn:ann"))
			h.Recheck()
			want(t, h, "a client that was added", "a.test", verdict.ofListed)

			shared.put(trust(Root))
			h.add("b.test")
			h.AwaitState(h.dir("b.test"), "current", "")
			if row := trustRow(h.Caddy, h.pattern()); row.Reason != "missing" {
				t.Errorf("the glob's row has the reason %q, want missing", row.Reason)
			}
			want(t, h, "a listed client while the file is missing", "a.test", verdict.ofListed)
			want(t, h, "a listed client of a host that came then", "b.test", verdict.ofListed)
		})
	}
}

func TestPerHostThatCannotWorkFailsTheConfig(t *testing.T) {
	t.Parallel()
	h := newHosting(t, "a.test").start()
	const bundle = "bundle client-ca.crt"
	verifier := func(path string, options ...string) string {
		return site("", h.pair, onlyVerifier(path, append(options, "per_host")...))
	}
	inJSON := func(module string) string {
		d := newDoor(t, module, trust(Root))
		d.Caddy = h.Caddy
		return d.configInJSON(trustFields(h.pattern(), "per_host", bundle))
	}
	for name, test := range map[string]struct{ globals, config, want string }{
		"no star":                    {"", verifier(h.dir("a.test"), bundle), "one *"},
		"two stars":                  {"", verifier(h.dir("*/*"), bundle), "one *"},
		"another wildcard":           {"", verifier(h.dir("?*"), bundle), "one *"},
		"two paths":                  {"", verifier(h.pattern(), bundle, "pem_file "+h.dir("a.test/ca.crt")), "one path"},
		"directories with no bundle": {"", verifier(h.pattern()), "needs bundle"},
		"no certificate extension":   {"", verifier(h.dir("*.test")), "needs bundle"},
		"a bundle that all share":    {"", verifier(h.pattern(), "bundle ../a.test/ca.crt"), "within each host"},
		"a glob without per_host":    {"", site("", h.pair, onlyVerifier(h.pattern(), bundle)), "per_host"},
		"the handler":                {"", site("", h.pair, block("tls_mount_verify", h.pattern(), "per_host", bundle)), "per_host"},
		"the handler in JSON":        {"", inJSON("handler"), "per_host"},
		"the transport in JSON":      {"", inJSON("transport"), "per_host"},
		"strict_sni_host off":        {"servers {\nstrict_sni_host insecure_off\n}", h.config(), "strict_sni_host"},
	} {
		t.Run(name, func(t *testing.T) {
			h.Globals = test.globals
			wantError(t, h.TryLoad(test.config), test.want)
		})
	}
	h.wantIn(t, "after the failed loads, the host's client", "a.test", h.client("a.test"))
}

func TestPerHostPatternOfFiles(t *testing.T) {
	t.Parallel()
	// The hosts share a CA, so that only the place of a CRL decides where it applies.
	ca, other := pki.NewCA("clients"), pki.NewCA("others")
	inBundle, besideBundle, inDefault := ca.Leaf(), ca.Leaf(), ca.Leaf()
	files := pki.Files{
		"a.test.pem": pki.Join(pki.Bundle(ca), ca.CRL(1, inBundle)),
		"b.test.pem": pki.Bundle(ca), "b.test.crl": ca.CRL(2, besideBundle),
		"c.test.pem": pki.Bundle(ca), "ca.crl": ca.CRL(3, inDefault),
		"d.test.pem": pki.Bundle(other),
	}
	h, cas := newHosting(t), newVolume(t, files)
	h.Start(site("", h.pair, onlyVerifier(cas.dir+"/*.pem", "per_host")))
	clients := []*pki.Cert{inBundle, besideBundle, inDefault}
	for host, refused := range map[string][]*pki.Cert{"a.test": {inBundle}, "b.test": {besideBundle}, "c.test": nil, "d.test": clients} {
		for i, client := range clients {
			t.Run(fmt.Sprint(host, " client ", i), func(t *testing.T) {
				if slices.Contains(refused, client) {
					h.wantOut(t, "the client", host, client)
				} else {
					h.wantIn(t, "the client", host, client)
				}
			})
		}
	}

	files = files.With("c.test.crl", ca.CRL(4, inDefault)).With("e.test.pem", pki.Bundle(other))
	delete(files, "d.test.pem")
	cas.put(files)
	h.AwaitState(cas.dir+"/e.test.pem", "current", "")
	h.Recheck()
	h.wantOut(t, "a client that a new CRL revokes", "c.test", inDefault)
	h.wantIn(t, "the new host's client", "e.test", other.Leaf())
	Eventually(t, "the removed host refuses its client", func() bool {
		return isAlert(requestAs(t, h.Caddy, "1", "d.test", "d.test", other.Leaf()))
	})
}

// A new owner of a host must not inherit the last owner's clients.
func TestHostThatIsMadeAgainKeepsNoCA(t *testing.T) {
	t.Parallel()
	const host, keep = "b.test", "keep_removed_cas 1h"
	for name, handOver := range map[string]func(*hosting){
		"before Caddy looks": func(h *hosting) {
			h.Load(h.config(keep, "poll_only", "poll_interval 1h"))
			h.remove(host)
			h.add(host)
		},
		"just before a reload": func(h *hosting) {
			h.Load(h.config(keep, "poll_only", "poll_interval 1h"))
			h.remove(host)
			h.add(host)
			h.Load(h.config(keep))
		},
		"with an inode that may be the old one": func(h *hosting) {
			h.Load(h.config(keep, "poll_only", "poll_interval 1h"))
			pki.Check(os.RemoveAll(h.dir(host)))
			h.add(host)
		},
		"at once": func(h *hosting) {
			h.remove(host)
			h.add(host)
		},
		"after a start without it": func(h *hosting) {
			h.Kill()
			h.remove(host)
			h.start(keep)
			h.add(host)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHosting(t, "a.test", host).start(keep)
			kept := h.cas[host]
			h.add(host)
			awaitValue(h.Caddy, "kept", pki.Bundle(kept))
			last := h.client(host)

			handOver(h)
			h.Recheck()
			Eventually(t, "the new owner's client gets in", func() bool { return Request(h.Addr, TLS(host, h.client(host))) == nil })
			h.Recheck()
			t.Run("its CA", func(t *testing.T) { h.wantOut(t, "the last owner's client", host, last) })
			t.Run("its kept CA", func(t *testing.T) { h.wantOut(t, "the last owner's older client", host, kept.Leaf()) })
		})
	}
}

func TestHostThatIsMadeAgainWithNoBundleAdmitsNobody(t *testing.T) {
	t.Parallel()
	const host = "b.test"
	h := newHosting(t, host).start("poll_only", "poll_interval 1h")
	last := h.client(host)
	h.wantIn(t, "the first owner's client", host, last)
	h.remove(host)
	trust(Root).Publish(h.dir(host))
	h.Recheck()
	Eventually(t, "the last owner's client is refused", func() bool { return isAlert(requestAs(t, h.Caddy, "1", host, host, last)) })
}

func TestHostThatStaysKeepsItsRemovedCA(t *testing.T) {
	t.Parallel()
	const host = "b.test"
	for name, deliver := range map[string]func(*hosting){
		"files are written in place": func(h *hosting) { h.files(host).Write(h.dir(host)) },
		"kubelet updates the host":   func(h *hosting) { h.files(host).Publish(h.dir(host)) },
		"kubelet updates all hosts": func(h *hosting) {
			pki.Files{host + "/client-ca.crt": pki.Bundle(h.cas[host])}.Publish(h.base)
		},
		"a link above all hosts is swapped": func(h *hosting) {
			tree, link := h.T.TempDir(), h.T.TempDir()+"/link"
			h.files(host).Write(tree + "/" + host)
			pki.Check(os.Symlink(tree, link))
			if info, err := os.Lstat(h.base); err == nil && info.IsDir() {
				h.base += "/current"
			}
			pki.Check(os.Rename(link, h.base))
		},
		"a link is swapped": func(h *hosting) {
			target, link := h.T.TempDir(), h.T.TempDir()+"/link"
			h.files(host).Write(target)
			pki.Check(os.Symlink(target, link))
			pki.Check(os.Rename(link, h.dir(host)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHosting(t)
			h.cas[host] = pki.NewCA("clients")
			deliver(h)
			h.start("keep_removed_cas 1h")
			earlier := h.client(host)

			h.cas[host] = pki.NewCA("clients")
			deliver(h)
			h.Recheck()
			Eventually(t, "the new CA's client gets in", func() bool { return Request(h.Addr, TLS(host, h.client(host))) == nil })
			h.wantIn(t, "the removed CA's client", host, earlier)
		})
	}
}
