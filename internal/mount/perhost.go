package mount

import (
	"errors"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/status"
)

// This file has what a glob of trust mounts adds for per_host.

var hostSyntax = regexp.MustCompile(`^[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*$`)

// ValidatePerHost checks the options of a trust mount with per_host.
func ValidatePerHost(o TrustOptions) error {
	switch {
	case len(o.MorePaths) > 0 || strings.Count(o.Path, "*") != 1 || strings.ContainsAny(o.Path, "?["):
		return errors.New("per_host takes one path with one *, which stands for the host")
	case o.Bundle == "" && !layout.NamesCertificate(o.Path):
		return errors.New("per_host needs bundle for a pattern of directories, since a tenant's ca.crt is often an issuer that all tenants share; " +
			"a pattern of files ends in an extension such as .pem")
	case o.Bundle != "" && !filepath.IsLocal(o.Bundle):
		return errors.New("with per_host, bundle must name a file within each host's directory")
	case o.sharesDirectory() && o.CRL != "":
		return errors.New("with per_host, a pattern of files takes no crl; put each host's CRLs in its own file, or in <host>.crl")
	}
	return nil
}

// sharesDirectory reports whether the hosts' bundles are files in one directory.
func (o *TrustOptions) sharesDirectory() bool {
	return o.PerHost && o.Bundle == "" && hasWildcard(filepath.Base(o.Path))
}

// starOf returns the part of match that the pattern's single * stands for.
func starOf(pattern, match string) string {
	before, after, _ := strings.Cut(pattern, "*")
	return strings.TrimSuffix(strings.TrimPrefix(match, before), after)
}

// Host returns the host that the mount is for, or "" without per_host.
func (m *Trust) Host() string {
	if !m.source.options.PerHost {
		return ""
	}
	return starOf(m.source.options.Path, m.path)
}

// checkEntry has the glob make a new mount for a host whose directory was removed and made
// again. The host may have a new owner, who must not inherit the last owner's CAs.
func (m *Trust) checkEntry() {
	if !m.source.options.PerHost {
		return
	}
	l := m.place.listing
	entry, exists := snapshot.IdentifyEntry(m.files[bundles].reader.task, filepath.Clean(strings.TrimSuffix(m.path, l.rest)))
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case !exists:
	case m.place.entry != nil && entry.Replaces(*m.place.entry):
		m.place.replaced = true
		l.task.Poll()
	default:
		m.place.entry = &entry
	}
}

// ForHost returns the mount that verifies the clients of a server name, or nil. It takes no lock.
// The client chooses the name, so the name is never used to build a path.
func (s *TrustSource) ForHost(serverName string) *Trust {
	if !s.options.PerHost {
		return s.Single()
	}
	// strings.ToLower would also turn the Kelvin sign into a k.
	host := strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			return r + 'a' - 'A'
		}
		return r
	}, serverName)
	value, _ := s.hosts.Load(host)
	m, _ := value.(*Trust)
	return m
}

// Statuses implements registry.Source.
func (s *TrustSource) Statuses() []status.Status { return s.withCommon(s.members.Statuses()) }

// Probe implements registry.Source.
func (s *TrustSource) Probe() []status.Status { return s.withCommon(s.members.Probe()) }

// withCommon adds the glob's row if a file that all hosts share has a fault.
func (s *TrustSource) withCommon(statuses []status.Status) []status.Status {
	if row, hasFault := s.common.status(); hasFault {
		return append(statuses, row)
	}
	return statuses
}
