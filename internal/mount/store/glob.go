package store

import (
	"context"
	"encoding/json"
	"maps"

	"github.com/certmount/caddy-certmount/internal/mount"
)

// A GlobRecord is what is stored for a glob: a JSON object that maps each name that several mounts want
// to the path of the mount that holds the name.
type GlobRecord struct {
	value value
	glob  *mount.Source
	// last is the map that this process last loaded or stored, or nil.
	last map[string]string
}

// Glob returns the record of a glob.
func (k *Keeper) Glob(o *mount.PairOptions) *GlobRecord {
	return &GlobRecord{value: k.value("holders", o.Path, o.Certificate, o.Key, o.PasswordFile, o.Chain)}
}

// Holders returns the stored map from each contested name to the path of its mount.
func (g *GlobRecord) Holders(ctx context.Context) map[string]string {
	_ = g.load(ctx) // any error has been logged
	return g.last
}

func (g *GlobRecord) load(ctx context.Context) error {
	text, err := g.value.loadPublic(ctx)
	if err == nil {
		g.last = make(map[string]string)
		_ = json.Unmarshal(text, &g.last) // a missing value leaves the map empty
	}
	return err
}

// Follow makes the keeper store the changes of a glob.
func (g *GlobRecord) Follow(glob *mount.Source) {
	g.glob = glob
	g.value.keeper.add(g, g.follow)
}

func (g *GlobRecord) follow(_ context.Context, changed func()) (cancel func()) {
	changed()
	return g.glob.OnChange(func(old, next *mount.State) {
		if !mount.SameClaims(old, next) {
			changed()
		}
	})
}

// panicked does nothing. The panic has been logged, and the record belongs to no single mount that could
// report it.
func (*GlobRecord) panicked(error) {}

// sync stores the holders. It keeps stored names that are not contested in this process, as long as
// their mounts exist.
func (g *GlobRecord) sync(ctx context.Context) error {
	holders := g.glob.Holders()
	isStored := func() bool {
		for name, path := range holders {
			if g.last[name] != path {
				return false
			}
		}
		return true
	}
	if isStored() {
		return nil
	}
	if err := g.load(ctx); err != nil || isStored() {
		return err
	}
	next := maps.Clone(g.last)
	maps.DeleteFunc(next, func(_, path string) bool { return g.glob.Mount(path) == nil })
	maps.Copy(next, holders)
	text, _ := json.Marshal(next) // strings always encode
	err := g.value.storePublic(ctx, text)
	if err == nil {
		g.last = next
	}
	return err
}
