package caddytest

import (
	"fmt"
	"slices"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// This file has the peers and the trust directories of a case whose modules change.

// A party is a client or an upstream.
type party struct {
	*pki.Cert
	// name is what a peers option calls it. Parties of different CAs share names.
	name string
	// url is set for an upstream.
	url string
}

func newParty(ca *pki.Cert, name string) *party {
	return &party{Cert: ca.Leaf(pki.Names(name, "127.0.0.1")), name: name}
}

func (p *party) String() string {
	if p.url != "" {
		return fmt.Sprintf("upstream %s of %s", p.name, p.Parent.Subject.CommonName)
	}
	return fmt.Sprintf("client %s of %s", p.name, p.Parent.Subject.CommonName)
}

// A trustDir is the directory of a trust mount. It only ever comes to trust fewer
// parties, so that a test never has to wait for a party to be let in.
type trustDir struct {
	label, path string
	cas         []*pki.Cert
	revoked     []*party
}

func (d *trustDir) String() string {
	var names []string
	for _, ca := range d.cas {
		names = append(names, ca.Subject.CommonName)
	}
	return fmt.Sprintf("%s has the CAs %v and revokes %v", d.label, names, d.revoked)
}

func (d *trustDir) publish() {
	files := trust(d.cas...)
	for _, ca := range d.cas {
		var revoked []*pki.Cert
		for _, p := range d.revoked {
			if p.Parent == ca {
				revoked = append(revoked, p.Cert)
			}
		}
		if len(revoked) > 0 {
			files[ca.Subject.CommonName+".crl"] = ca.CRL(int64(len(revoked)), revoked...)
		}
	}
	files.Publish(d.path)
}

func (m *moduleHistory) newDir(cas []*pki.Cert, revoked []*party) *trustDir {
	label := fmt.Sprint("dir", len(m.dirs))
	d := &trustDir{label: label, path: m.dir + "/" + label, cas: slices.Clone(cas), revoked: slices.Clone(revoked)}
	d.publish()
	m.dirs = append(m.dirs, d)
	m.note("%v", d)
	return d
}

// distrust revokes the peer of an open stream or removes its CA, in memory only.
// It returns the directory to publish, or nil if nothing has changed.
func (m *moduleHistory) distrust() *trustDir {
	var all, vacated []*checkpoint
	for _, s := range m.streams {
		for _, c := range s.checkpoints {
			if len(c.rules) > 0 {
				all = append(all, c)
			}
			if len(c.rules) > 0 && c.vacated {
				vacated = append(vacated, c)
			}
		}
	}
	if len(all) == 0 {
		return nil
	}
	target := oneOf(m.Rand, all)
	if len(vacated) > 0 && m.IntN(3) > 0 {
		target = oneOf(m.Rand, vacated)
	}

	d := oneOf(m.Rand, target.rules).dir
	if m.IntN(4) == 0 {
		d = oneOf(m.Rand, m.dirs) // most likely one that has no say over this stream
	}
	switch {
	case len(d.cas) > 1 && m.IntN(4) == 0:
		d.cas = slices.DeleteFunc(d.cas, func(ca *pki.Cert) bool { return ca == target.peer.Parent })
	case !slices.Contains(d.revoked, target.peer):
		d.revoked = append(d.revoked, target.peer)
	}
	m.note("%v", d)
	return d
}
