package snapshot

import (
	"io/fs"
	"slices"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

// metadata shows a change of a file without reading it. The zero value stands
// for a file that could not be found.
type metadata struct {
	id                watch.FileID
	size              int64
	modified, changed int64 // Unix nanoseconds
	kind              fs.FileMode
}

// A record is the result of a stat.
type record struct {
	path     string
	metadata metadata
	gate     *watch.Gate
}

// Records hold the metadata of every file that a snapshot depended on.
type Records []record

// Changed reports whether the metadata of any file has changed since the snapshot. The task may be nil.
func (records Records) Changed(task *watch.Task) bool {
	return slices.ContainsFunc(records, func(r record) bool { return r.changed(task) })
}

func (r record) changed(task *watch.Task) bool {
	var now metadata
	_ = task.Call(r.gate, func() (err error) { // any error leaves the zero value
		now, err = stat(r.path)
		return err
	})
	return now != r.metadata
}
