package certmount

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A siteIndex knows how one config uses its server mounts. It gives the warnings
// that no mount can give by itself, since they depend on the other mounts.
type siteIndex struct {
	cache         *cache
	sources       []*source
	byTag, byHost map[string][]*source
	byRow         map[status.Row][]*source // a glob is under its pattern
	servers       map[*caddyhttp.Server]*serverSites
}

func newSiteIndex(sources []*source, cache *cache) *siteIndex {
	x := &siteIndex{
		cache: cache, sources: sources, byTag: make(map[string][]*source), byHost: make(map[string][]*source),
		byRow: make(map[status.Row][]*source), servers: make(map[*caddyhttp.Server]*serverSites),
	}
	for _, m := range sources {
		for _, tag := range m.tags {
			x.byTag[tag] = append(x.byTag[tag], m)
		}
		for _, host := range m.options.Hosts {
			x.byHost[host] = append(x.byHost[host], m)
		}
		row := m.options.MountKey().Status().Row()
		x.byRow[row] = append(x.byRow[row], m)
	}
	return x
}

// withSiteWarnings adds to the statuses of a scope, which may be nil.
func (s *scope) withSiteWarnings(statuses []status.Status) []status.Status {
	for i := 0; s != nil && s.sites != nil && i < len(statuses); i++ {
		statuses[i].Warnings = append(statuses[i].Warnings, s.sites.warnings(statuses[i])...)
	}
	return statuses
}

func (s *scope) logSiteWarnings(of status.Status) {
	if !s.IsCommitted() || s.sites == nil {
		return
	}
	for _, warning := range s.sites.warnings(of) {
		logChange(s.logger, status.Change{Kind: status.Warned, Status: of, Warning: warning})
	}
}

// logAllSiteWarnings leaves out globs, so that a reload does no work for each tenant.
func (s *scope) logAllSiteWarnings() {
	for _, mounts := range s.sites.byRow {
		if pair, ok := mounts[0].pairs.(*mount.Pair); ok {
			s.logSiteWarnings(pair.Statuses()[0])
		}
	}
}

func uncoveredWarning(host string) string {
	return "no certificate of the site covers its host " + fault.Printable(host) + "; issue one for that name, or take the name out of the site"
}

func (x *siteIndex) warnings(s status.Status) (warnings []string) {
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
		if pair, ok := m.pairs.(*mount.Pair); ok && !isSummarized(pair.Current().Pair.Leaf(), s.Served) {
			continue
		}
		names := s.Served.Names
		if !m.isGlob() && len(m.options.Hosts) > 0 {
			names = nil
			for _, host := range m.options.Hosts {
				if len((&site{[]*source{m}}).covering(host)) > 0 {
					names = append(names, host)
				} else if all := x.byHost[host]; !slices.ContainsFunc(all, (*source).isGlob) && len((&site{all}).covering(host)) == 0 {
					warnings = append(warnings, uncoveredWarning(host))
				}
			}
		}
		for _, name := range names {
			if rival := x.rival(m, name, s.Served); rival != nil {
				warnings = append(warnings, fmt.Sprintf("another certificate, with serial %x, is served for %s; remove one of the two, or put this one first", rival.SerialNumber, name))
				break
			}
		}
	}
	slices.Sort(warnings)
	return slices.Compact(warnings)
}

// rival returns the certificate that is served for a name in place of a mount's
// own, to the clients that support its type of key. It returns nil if none is.
func (x *siteIndex) rival(m *source, name string, own *status.Summary) (rival *x509.Certificate) {
	var choices [][]*x509.Certificate
	if len(m.tags) == 0 { // with tags, only the connection policies know
		choices = append(choices, x.cache.leaves(name))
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
			leaves = x.cache.leaves(name)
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
		rival = leaves[i]
	}
	return rival
}

// isSummarized compares no fingerprint, which would cost a hash of the whole
// certificate for each of its names.
func isSummarized(leaf *x509.Certificate, s *status.Summary) bool {
	return leaf.SerialNumber.Text(16) == s.Serial && leaf.NotAfter.Equal(s.NotAfter)
}
