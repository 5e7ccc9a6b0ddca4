package certmount

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/status/panics"
)

// diskTimeout limits how long a config load waits for a look at the disk, since a volume may hang.
const diskTimeout = time.Second

// merged returns the mounts to open. Of the entries that can be one mount (see [Mount.Merge]),
// only the first is returned, and it gains the hosts and tags of the rest.
func (l Loader) merged() (mounts []*Mount) {
	first := make(map[string]*Mount)
	severalPairs := make(map[string]bool) // by path
	for i := range l {
		m := &l[i]
		if m.Merge == "" {
			mounts = append(mounts, m)
			continue
		}
		if _, known := severalPairs[m.Path]; !known {
			severalPairs[m.Path] = holdsSeveralPairs(m.Path)
		}
		kind := *m
		kind.Tags = nil
		if !severalPairs[m.Path] {
			kind.Hosts = nil
		}
		options := kind.optionsJSON()
		if into := first[options]; into != nil {
			into.Hosts, into.Tags = append(into.Hosts, m.Hosts...), append(into.Tags, m.Tags...)
		} else {
			first[options], mounts = m, append(mounts, m)
		}
	}
	for _, m := range first {
		slices.Sort(m.Tags)
		m.Tags = slices.Compact(m.Tags)
	}
	return mounts
}

func holdsSeveralPairs(path string) bool {
	if resolve.Path(&path) != nil {
		return false // the mount reports the error
	}
	several, answered := inTime(func() bool { return layout.HasSeveralPairs(path) })
	return several || !answered // separate mounts are correct in either case
}

// inTime returns the result of look. If look takes longer than diskTimeout, answered is false.
func inTime[T any](look func() T) (result T, answered bool) {
	answer := make(chan T, 1)
	panics.Go(func() { answer <- look() })
	select {
	case result = <-answer:
		return result, true
	case <-time.After(diskTimeout):
		return result, false
	}
}

// optionsJSON is equal for mounts with equal options.
func (m Mount) optionsJSON() string {
	text, _ := json.Marshal(m) // plain data always encodes
	return string(text)
}
