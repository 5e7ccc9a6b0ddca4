package site

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// UncoveredWarning is that of a host which no certificate covers.
func UncoveredWarning(host string) string {
	return "no certificate of the site covers its host " + fault.Printable(host) + "; issue one for that name, or take the name out of the site"
}

func (x *index) warnings(s status.Status) (warnings []string) {
	row := s.Row()
	if s.Glob != "" {
		row.Path = s.Glob
	}
	if s.Served == nil || s.Role != status.RoleServer {
		return nil
	}
	mounts := x.byRow[row]
	if len(mounts) == 0 { // the file was picked by its names, and is no option
		mounts = x.byRow[status.Row{Path: row.Path, Role: row.Role}]
	}
	for _, m := range mounts {
		if pair, ok := m.Pairs.(*mount.Pair); ok && !isSummarized(pair.Current().Pair.Leaf(), s.Served) {
			continue
		}
		names := s.Served.Names
		if !m.isGlob() && len(m.Options.Hosts) > 0 {
			names = nil
			for _, host := range m.Options.Hosts {
				if len((&site{[]*Source{m}}).covering(host)) > 0 {
					names = append(names, host)
				} else if all := x.byHost[host]; !slices.ContainsFunc(all, (*Source).isGlob) && len((&site{all}).covering(host)) == 0 {
					warnings = append(warnings, UncoveredWarning(host))
				}
			}
		}
		for _, name := range names {
			if shadowing := x.shadowing(m, name, s.Served); shadowing != nil {
				warnings = append(warnings, fmt.Sprintf("another certificate, with serial %x, is served for %s; remove one of the two, or put this one first", shadowing.SerialNumber, name))
				break
			}
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}

// shadowing returns the certificate that is served for a name in place of a mount's
// own, to the clients that support its type of key. It returns nil if none is.
func (x *index) shadowing(m *Source, name string, own *status.Summary) (shadowing *x509.Certificate) {
	var choices [][]*x509.Certificate
	if len(m.Tags) == 0 { // with tags, only the connection policies know
		choices = append(choices, x.cache.Leaves(name))
	}
	for _, server := range x.servers {
		sites := append(server.sitesFor(nil, name), server.byHost[""])
		if !slices.ContainsFunc(sites, func(s *site) bool { return s != nil && slices.Contains(s.mounts, m) }) {
			continue
		}
		var leaves []*x509.Certificate
		for _, served := range sites[0].covering(name) {
			leaves = append(leaves, served.Pair.Leaf())
		}
		if len(sites[0].mounts) == 0 {
			leaves = x.cache.Leaves(name)
		}
		choices = append(choices, leaves)
	}

	for _, leaves := range choices {
		i := slices.IndexFunc(leaves, func(leaf *x509.Certificate) bool {
			return strings.HasPrefix(own.KeyType, leaf.PublicKeyAlgorithm.String()) && certfile.InDate(leaf, time.Now())
		})
		if i < 0 {
			continue
		}
		if isSummarized(leaves[i], own) {
			return nil
		}
		shadowing = leaves[i]
	}
	return shadowing
}

// isSummarized compares no fingerprint, which would cost a hash of the whole
// certificate for each of its names.
func isSummarized(leaf *x509.Certificate, s *status.Summary) bool {
	return leaf.SerialNumber.Text(16) == s.Serial && leaf.NotAfter.Equal(s.NotAfter)
}
