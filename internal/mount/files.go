package mount

import (
	"crypto/sha256"
	"slices"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// pairConfig returns what the options say of the files.
func (o *PairOptions) pairConfig(glob bool) *layout.PairConfig {
	names := o.Names
	if len(names) == 0 && !glob {
		names = o.Hosts
	}
	return &layout.PairConfig{
		Named: layout.PairFiles{Certificate: o.Certificate, Key: o.Key}, Chain: o.Chain, Password: o.PasswordFile,
		Names: names, OnlyDirectories: glob && !layout.NamesCertificate(o.Path),
	}
}

// adoptConfig puts this mount's options into a plan that it has inherited.
func (m *Pair) adoptConfig() {
	if !slices.Equal(m.plan.Names, m.group.files.Names) {
		m.state.lastRead.digest = [sha256.Size]byte{} // the same files may now give another pair
	}
	m.plan.PairConfig = m.group.files
}

// fileNames returns the files that the candidate was made of.
func (m *Pair) fileNames() []string {
	return append(slices.Compact([]string{m.candidate.Certificate, m.candidate.Key}), m.candidate.Chain...)
}

var errDeriving = fault.New(fault.TooLarge, "", "its key derivation, with the wait for other costly ones, takes more than %v", watch.Timeout).
	Fix("wait, or encrypt the keys with fewer iterations")

// stallFault blames the file system only while it is being read.
func (m *Pair) stallFault() *fault.Fault {
	if m.parsing.Load() {
		return errDeriving
	}
	return errHanging
}
