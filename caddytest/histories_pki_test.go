package caddytest

import (
	"fmt"
	"math/big"
	"math/rand/v2"
	"slices"
	"strings"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file draws the PKI of a case, and what is delivered of it.

// An authority is one key of a CA. Several may have the same name.
type authority struct {
	label, name string
	certs       []*credential
	// issued have the serials 1, 2 and so on, so that namesakes share them.
	issued []*credential
	// file holds its list, which is onDisk, or nil.
	file   string
	onDisk []byte
	// editions are its sound lists, oldest first. Each has been delivered.
	editions []edition
	// damaged is its one list with a bad signature, which names no one.
	damaged []byte
	// everBundled and proven are set once the bundle has had it, and has had it beside a sound list.
	everBundled, proven bool
}

type edition struct {
	text    []byte
	revokes []*credential
}

// A credential is a certificate of an authority or, with no subject, of a client.
type credential struct {
	*pki.Cert
	subject, issuer *authority
	bundled         bool
	// presents are the CAs that a client sends.
	presents []*credential
}

func (c *credential) isRoot() bool { return c.subject == c.issuer }

func (c *credential) String() string { return fmt.Sprintf("%s#%d", c.issuer.label, c.SerialNumber) }

// A history is one case: a PKI, and a mount that gets its files.
type history struct {
	*rand.Rand
	seed         uint64
	dir          string
	requireCRL   bool
	authorities  []*authority
	cas, clients []*credential
	// sound is set if lists only go forward, and no file is damaged or goes.
	sound   bool
	streams map[*credential]duplex
	story   strings.Builder
}

func (h *history) note(format string, args ...any) { fmt.Fprintf(&h.story, format+"\n", args...) }

func drawHistory(seed uint64, dir string) *history {
	h := &history{Rand: rand.New(rand.NewPCG(seed, 2)), seed: seed, dir: fmt.Sprint(dir, "/", seed), streams: make(map[*credential]duplex)}
	h.requireCRL, h.sound = h.IntN(2) == 0, h.IntN(2) == 0
	h.note("require_crl is %t", h.requireCRL)
	roots := 1 + h.IntN(3)
	for i := range roots + 1 + h.IntN(4) {
		a := &authority{label: string(rune('A' + i)), name: fmt.Sprint("CA ", i)}
		a.file = oneOf(h.Rand, []string{a.label + ".crl", a.label + ".crl", "crl.pem", "ca.crt"})
		if i > 0 && h.IntN(3) == 0 {
			a.name = oneOf(h.Rand, h.authorities).name
		}
		if i < roots {
			h.certify(a, a).bundled = i == 0 || h.IntN(4) > 0
		} else {
			h.certify(a, oneOf(h.Rand, h.authorities)).bundled = h.IntN(3) == 0
		}
		if i > 0 && h.IntN(3) == 0 { // cross-signed, or issued again
			h.certify(a, oneOf(h.Rand, h.authorities)).bundled = h.IntN(3) == 0
		}
		h.authorities = append(h.authorities, a)
		h.note("%s is named %q, has the certificates %v, and its list in %s", a.label, a.name, a.certs, a.file)
	}
	for range 6 {
		h.drawClient(oneOf(h.Rand, h.authorities))
	}
	for _, a := range h.authorities {
		if h.IntN(3) > 0 || h.requireCRL && h.IntN(3) > 0 {
			h.publishList(a)
		}
	}
	h.write()
	return h
}

// next returns the option that makes a certificate the next one of its issuer.
func (a *authority) next(c *credential) pki.Option {
	a.issued = append(a.issued, c)
	return func(cert *pki.Cert) {
		cert.SerialNumber = big.NewInt(int64(len(a.issued)))
		if cert.Parent != nil { // crypto/x509 leaves it out where the names are the same
			cert.AuthorityKeyId = cert.Parent.SubjectKeyId
		}
	}
}

func (h *history) certify(subject, issuer *authority) *credential {
	c := &credential{subject: subject, issuer: issuer}
	options := []pki.Option{issuer.next(c)}
	if len(subject.certs) > 0 {
		options = append(options, pki.Key(subject.certs[0].Key))
	}
	if c.isRoot() {
		c.Cert = pki.NewCA(subject.name, options...)
	} else {
		c.Cert = issuer.certs[0].Intermediate(subject.name, options...)
	}
	subject.certs, h.cas = append(subject.certs, c), append(h.cas, c)
	return c
}

func (h *history) drawClient(issuer *authority) {
	c := &credential{issuer: issuer}
	c.Cert = issuer.certs[0].Leaf(issuer.next(c))
	for above := []*authority{issuer}; len(above) > 0; above = above[1:] {
		for _, ca := range above[0].certs {
			if !ca.isRoot() && !slices.Contains(c.presents, ca) && h.IntN(6) > 0 {
				c.presents, above = append(c.presents, ca), append(above, ca.issuer)
			}
		}
	}
	h.clients = append(h.clients, c)
	h.note("the client %v presents %v", c, c.presents)
}

// publishList draws each list anew, so that revocations are also lifted.
func (h *history) publishList(a *authority) {
	var e edition
	var options []pki.ListOption
	for _, c := range a.issued {
		if !c.isRoot() && h.IntN(4) == 0 {
			e.revokes, options = append(e.revokes, c), append(options, pki.Revoking(c.Cert))
		}
	}
	e.text = a.certs[0].List(int64(2*len(a.editions)+2), options...)
	a.editions, a.onDisk = append(a.editions, e), e.text
	h.note("%s revokes %v", a.label, e.revokes)
}

// change delivers one change of the bundle or of a list.
func (h *history) change() {
	a, ca := oneOf(h.Rand, h.authorities), oneOf(h.Rand, h.cas)
	switch kind := h.IntN(10); {
	case kind < 3 && (!ca.bundled || len(h.bundle()) > 1):
		ca.bundled = !ca.bundled
		if !ca.bundled && !h.sound && h.IntN(2) == 0 {
			ca.subject.onDisk = nil
			h.note("the list of %s goes with its certificate", ca.subject.label)
		}
	case kind < 6 || h.sound:
		h.publishList(a)
	case kind == 6 && len(a.editions) > 0:
		i := h.IntN(len(a.editions))
		a.onDisk = a.editions[i].text
		h.note("the list of %s goes back to edition %d", a.label, i+1)
	case kind == 7 && a.damaged == nil:
		a.damaged = pki.Damaged(a.certs[0].List(int64(2*len(a.editions) + 1)))
		a.onDisk = a.damaged
		h.note("the next list of %s has a bad signature", a.label)
	case kind == 8 && strings.HasSuffix(a.file, ".crl"):
		a.onDisk = a.certs[0].List(999)[:90]
		h.note("the next list of %s is cut short", a.label)
	default:
		a.onDisk = nil
		h.note("the list of %s vanishes", a.label)
	}
	h.write()
}

func (h *history) bundle() []*credential {
	return slices.DeleteFunc(slices.Clone(h.cas), func(ca *credential) bool { return !ca.bundled })
}

func (h *history) write() {
	files := make(pki.Files)
	for _, ca := range h.bundle() {
		files["ca.crt"] = append(files["ca.crt"], pki.Bundle(ca.Cert)...)
		ca.subject.everBundled = true
		ca.subject.proven = len(ca.subject.editions) > 0
	}
	for _, a := range h.authorities {
		if a.onDisk != nil {
			files[a.file] = append(files[a.file], a.onDisk...)
		}
	}
	files.Publish(h.dir)
	h.note("  the bundle is %v", h.bundle())
}
