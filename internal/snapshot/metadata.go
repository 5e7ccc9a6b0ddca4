package snapshot

import (
	"io/fs"
	"slices"

	"github.com/certmount/caddy-certmount/internal/watch"
)

// metadata shows a change of a file without reading it. The zero value stands
// for a file that could not be found.
type metadata struct {
	id                watch.DirID
	size              int64
	modified, changed int64 // Unix nanoseconds
	kind              fs.FileMode
}

// A record is the result of a stat.
type record struct {
	path     string
	metadata metadata
}

// Records cover all the files that a snapshot depended on.
type Records []record

// Changed reports whether any metadata differs by now.
func (m Records) Changed() bool {
	return slices.ContainsFunc(m, record.changed)
}

func (m record) changed() bool {
	now, _ := stat(m.path)
	return now != m.metadata
}
