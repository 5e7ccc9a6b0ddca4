package trust

import (
	"slices"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestStart(t *testing.T) {
	bundle := secret(cas(root))
	for name, c := range map[string]struct {
		files   pki.Files
		options Options
		starts  bool
		fault   fault.Reason
	}{
		"no bundle":                    {nil, Options{}, false, fault.Missing},
		"no optional bundle":           {nil, Options{OptionalBundle: true}, true, ""},
		"a damaged optional bundle":    {pki.Files{"ca.crt": []byte("junk")}, Options{OptionalBundle: true}, false, fault.Malformed},
		"one damaged bundle of two":    {bundle.With("b.crt", []byte("junk")), Options{}, true, fault.Malformed},
		"only expired CAs":             {secret(cas(pki.NewCA("old", pki.Expired))), Options{}, true, ""},
		"a list cut short":             {bundle.With("ca.crl", root.CRL(1)[:90]), Options{}, false, fault.Malformed},
		"a list with a bad signature":  {bundle.With("ca.crl", pki.Damaged(root.CRL(1))), Options{}, false, fault.Malformed},
		"one damaged list file of two": {bundle.With("a.crl", root.CRL(1)).With("b.crl", []byte("junk")), Options{}, false, fault.Malformed},
	} {
		t.Run(name, func(t *testing.T) {
			r := &rig{options: c.options, now: time.Now()}
			r.deliver(c.files).wantFault(t, c.fault)
			if started := r.Serve != nil; started != c.starts {
				t.Errorf("started is %t, want %t", started, c.starts)
			}
		})
	}
}

func TestEachBundleFileIsJudgedAlone(t *testing.T) {
	a, b, c := pki.NewCA("a"), pki.NewCA("b"), pki.NewCA("c")
	old, early := pki.NewCA("old", pki.Expired), pki.NewCA("early", pki.Valid(time.Hour, 2*time.Hour))
	for name, next := range map[string]struct {
		files   pki.Files
		trusted []*pki.Cert
		fault   fault.Reason
	}{
		"one is removed":                  {pki.Files{"a.crt": pki.Bundle(a)}, cas(a), ""},
		"all are removed":                 {nil, cas(a, b), fault.Missing},
		"one is damaged, one changes":     {pki.Files{"a.crt": []byte("junk"), "b.crt": pki.Bundle(c)}, cas(a, c), fault.Malformed},
		"one is emptied, one is removed":  {pki.Files{"a.crt": nil}, cas(a), fault.Empty},
		"one goes back to an expired CA":  {pki.Files{"a.crt": pki.Bundle(old), "b.crt": pki.Bundle(c)}, cas(a, c), fault.Expired},
		"one has a CA that is yet to be":  {pki.Files{"a.crt": pki.Bundle(early), "b.crt": pki.Bundle(b)}, cas(a, b), fault.NotYetValid},
		"a damaged list holds no CA back": {pki.Files{"a.crt": pki.Bundle(c), "ca.crl": []byte("junk")}, cas(c), fault.Malformed},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig().deliver(pki.Files{"a.crt": pki.Bundle(a), "b.crt": pki.Bundle(b)}).deliver(next.files)
			r.wantFault(t, next.fault)
			for _, ca := range cas(a, b, c) {
				r.wantPeer(t, ca.Leaf(), map[bool]Reason{false: Untrusted}[slices.Contains(next.trusted, ca)])
			}
		})
	}
}

func TestEachListFileIsJudgedAlone(t *testing.T) {
	second := root.Leaf()
	files := secret(cas(root)).With("a.crl", issuer.CRL(1, leaf)).With("b.crl", root.CRL(1))
	r := newRig().deliver(files).deliver(files.With("a.crl", []byte("junk")).With("b.crl", root.CRL(2, second)))
	r.wantFault(t, fault.Malformed)
	r.wantPeer(t, leaf, Revoked)
	r.wantPeer(t, second, Revoked)
}

func TestSameContentKeepsTheValue(t *testing.T) {
	a, b := root.CRL(1), issuer.CRL(1, leaf)
	r := newRig().deliver(secret(cas(root, upper, root), a, b))
	if served := r.Serve; r.deliver(secret(cas(upper, root), b, a)).Serve != served {
		t.Error("another order of the same CAs and lists made a new value")
	}
}

func TestEarlierListsStayInForceAndFailNoStart(t *testing.T) {
	earlier := newRig().deliver(secret(cas(root, issuer), issuer.List(5, pki.Revoking(leaf)))).Serve
	for want, files := range map[fault.Reason]pki.Files{fault.OlderCRL: secret(cas(root, issuer), issuer.List(4)), "": secret(cas(root, issuer))} {
		t.Run(string(want), func(t *testing.T) {
			r := newRig()
			r.Decision = Decide(candidate(files), nil, News{Stored: earlier.Adopted()}, r.options, r.now)
			r.wantWarning(t, "under earlier options")
			r.wantFault(t, want)
			r.wantPeer(t, leaf, Revoked)
		})
	}
}

func TestEarlierListWithNoKnownSignerStaysInForce(t *testing.T) {
	files := secret(cas(root), issuer.List(4))
	earlier := newRig().deliver(secret(cas(root), issuer.List(5, pki.Revoking(leaf)))).Serve
	r := newRig()
	r.Decision = Decide(candidate(files), nil, News{Stored: earlier.Adopted()}, r.options, r.now)
	r.wantPeer(t, leaf, Revoked)
	r.note(files, upper, issuer).wantFault(t, fault.OlderCRL)
	r.wantWarning(t, "under earlier options")
}

func TestWarnings(t *testing.T) {
	for want, files := range map[string]pki.Files{
		"and is still enforced":       secret(cas(root), root.List(1, pki.Dated(-2*time.Hour, -time.Hour))),
		"is not enforced for CN=root": secret(cas(root), root.List(1, pki.IssuedAs("rot"))),
	} {
		t.Run(want, func(t *testing.T) {
			r := newRig()
			r.deliver(files).wantWarning(t, want)
		})
	}
}

func TestCAThatItsFileRejectsForClients(t *testing.T) {
	const rejectClients = "\x30\x0c\xa0\x0a\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x02"
	plain, rejected := pki.Bundle(root), pki.PEM("TRUSTED CERTIFICATE", pki.Join(root.Raw, []byte(rejectClients)))
	lenient := Rules{Peers: pki.Must(ParsePeers([]string{pki.Name})), AllowServerUsage: true}
	for name, files := range map[string]pki.Files{
		"in place of the plain one": {"a.crt": rejected},
		"after a plain copy":        {"a.crt": plain, "b.crt": rejected},
		"before a plain copy":       {"a.crt": rejected, "b.crt": plain},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig().deliver(pki.Files{"a.crt": plain}).deliver(files)
			r.wantPeer(t, leaf, WrongUsage)
			if err := NewVerifier(r.Serve, lenient).verifyDER(leaf.Chain(), r.now); reason(err) != WrongUsage {
				t.Errorf("with wrong_usage allowed, got %v", err)
			}
			if err := NewVerifier(r.Serve, Rules{Upstream: true}).verifyDER(upper.Leaf().Chain(), r.now); err != nil {
				t.Errorf("a server is refused: %v", err)
			}
		})
	}
}
