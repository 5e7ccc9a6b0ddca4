package mount

import (
	"strings"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Env is what mounts need of their process.
type Env struct {
	Hub *watch.Hub
	// Table gets the names of server mounts. It may be nil.
	Table *Table
	// Report is called with each change, in order. It must not call the mount.
	Report func(status.Change)
	// Trust is the running mount for PairOptions.Trust.
	Trust *Trust
}

// A Key holds the options that identify a mount across reloads. The mount keeps its last good content
// when any other option changes.
type Key struct {
	Role status.Role
	// File is the certificate or bundle option.
	Path, File string
	// rest joins the options that only some roles have.
	rest string
}

// rereadInterval is how often files are read even if their metadata is unchanged, since some file
// systems cache metadata.
const rereadInterval = 10 * time.Minute

// Timing says when a mount reads its files.
type Timing struct {
	PollInterval time.Duration
	PollOnly     bool
	Settle       time.Duration
}

// Period returns the time between two polls.
func (t Timing) Period() time.Duration { return min(t.PollInterval, rereadInterval) }

// PairOptions configure a Mount, or a glob of them.
type PairOptions struct {
	policy.Rules
	Path                                  string
	Certificate, Key, Chain, PasswordFile string
	// GivenNames are the names as written in the config. Storage keys are derived from them.
	GivenNames []string

	Timing
	// Trust and SystemRoots are what each chain must verify against, if either is set.
	Trust              *TrustOptions
	SystemRoots        bool
	Bootstrap, Persist bool

	// Literal is set if the path is not a glob, even if it contains wildcard characters.
	Literal bool
	// Glob is set if the path is a glob. The options below apply only to globs.
	Glob           bool
	RemoveAfter    time.Duration
	ExclusiveNames bool
}

// MountKey returns the key of the mount.
func (o PairOptions) MountKey() Key {
	return Key{o.Role, o.Path, o.Certificate, strings.Join([]string{o.Key, o.Chain, o.PasswordFile}, "\x00")}
}

// layout returns the options that say which files to read.
func (o *PairOptions) layout() *layout.PairConfig {
	names := o.Names
	if len(names) == 0 && !o.Glob {
		names = o.Hosts
	}
	return &layout.PairConfig{
		Named: layout.PairFiles{Certificate: o.Certificate, Key: o.Key}, Chain: o.Chain, Password: o.PasswordFile,
		Names: names, OnlyDirectories: o.Glob && !layout.NamesCertificate(o.Path),
	}
}

// Status returns a status with only the fields that identify the mount or the glob.
func (k Key) Status() status.Status {
	return status.Status{Path: fault.Printable(k.Path), Role: k.Role, File: fault.Printable(k.File)}
}
