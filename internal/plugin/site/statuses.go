package site

import (
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Statuses returns the status of each mount of a config, in order, including the findings about its
// sites. If onlyTroubled is set, it leaves out the healthy mounts of globs.
func Statuses(config *scope.Config, onlyTroubled bool) (statuses []status.Status) {
	if config == nil {
		return []status.Status{}
	}
	x := scope.Value[index](config)
	for _, opened := range config.Sources() {
		pairs, _ := opened.(*mount.Source)
		switch source := x.sources[pairs]; {
		case source != nil:
			statuses = append(statuses, x.statuses(source, onlyTroubled)...)
		case onlyTroubled:
			statuses = append(statuses, opened.Probe()...)
		default:
			statuses = append(statuses, opened.Statuses()...)
		}
	}
	return status.Fold(statuses)
}

func (x *index) statuses(source *Source, onlyTroubled bool) (statuses []status.Status) {
	var mounts []*mount.Mount
	if onlyTroubled && source.Options().Glob {
		// A mount may be in both lists. status.Fold removes the duplicate.
		mounts = slices.DeleteFunc(append(source.Troubled(), x.auditor.watchedMounts()...), func(m *mount.Mount) bool { return m.Source() != source.Source })
	} else {
		mounts = source.Mounts()
	}
	for _, m := range mounts {
		if s, ok := x.status(m); ok {
			statuses = append(statuses, s)
		}
	}

	row, isGlob := source.GlobStatus()
	if !isGlob {
		return statuses
	}
	if f := x.examineGlob(source); f != nil && row.Reason == "" {
		row.Serving, row.Reason, row.Error = false, f.Reason, f.Message(row.Path)
	}
	if onlyTroubled || row.Reason != "" || len(row.Warnings) > 0 {
		statuses = append(statuses, row)
	}
	return statuses
}

func (x *index) status(m *mount.Mount) (status.Status, bool) {
	state := m.State()
	s, ok := m.Status()
	for ok && state != m.State() { // the state and the status must describe the same moment
		state = m.State()
		s, ok = m.Status()
	}
	if !ok {
		return s, false
	}
	record := x.auditor.records.read(m)
	x.examine(state, record.adopted).applyTo(&s)
	for reason, count := range record.rejections {
		if s.Rejections == nil {
			s.Rejections = make(map[fault.Reason]uint64)
		}
		s.Rejections[reason] += count
	}
	return s, true
}

// Inspect returns the statuses of a source that belongs to no config. It treats the source as the only
// source of a site that matches every name.
func Inspect(source *mount.Source) []status.Status {
	if source.Options().Role != status.RoleServer {
		return status.Fold(source.Statuses())
	}
	x := new(index)
	x.init(caddy.Context{}, nil, nil)
	x.config = &scope.Config{Scope: &registry.Scope{Lenient: true}}
	x.add(&Source{Source: source, inSite: true})
	x.auditor.records = new(auditRecords)
	only := &server{index: x, http: new(caddyhttp.Server), byHost: map[string]*site{"": x.all}}
	x.sites = func() *allSites { return &allSites{servers: []*server{only}} }
	return status.Fold(x.statuses(x.sources[source], false))
}
