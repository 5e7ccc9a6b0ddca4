package mount

import (
	"crypto/sha256"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

// An owner is the mount that a reader reads for. S is its selection of files.
type owner[S any] interface {
	// poll is called at each poll, and returns whether to read the files even
	// if their metadata is unchanged.
	poll(now time.Time) bool
	// selectFiles reads what the mount needs. It runs again if files change meanwhile.
	selectFiles(*snapshot.Snapshot) S
	// isWhole reports whether a file that has just been renamed into place is all
	// that the mount needs, so that there is nothing to wait for.
	isWhole(selection S, snap *snapshot.Snapshot, renamed string) bool
	// update takes a snapshot that has settled, and returns whether the mount has a fault.
	update(selection S, snap *snapshot.Snapshot, result readResult) (faulty bool)
	// stalled says that a read is hanging.
	stalled()
	// Panicked says that a read has panicked.
	Panicked(error)
	// watched gives the error that leaves some files to polling, or nil.
	watched(error)
}

// A readResult is what a read found out, apart from the content.
type readResult struct {
	digest [sha256.Size]byte
	// changed is set if the content differs from that of the last read.
	changed  bool
	warnings []string
}

// A reader takes stable snapshots of one path, and watches what they depend on.
// Once it has a task, only Run uses its other fields.
type reader[S any] struct {
	owner  owner[S]
	path   string
	timing *Timing
	task   *watch.Task

	digest  [sha256.Size]byte
	records snapshot.Records
	settler snapshot.Settler
	readAt  time.Time
}

// Run implements watch.Job.
func (r *reader[S]) Run(cause watch.Cause) (done bool) {
	if now := time.Now(); cause == watch.Polled && !r.owner.poll(now) && !r.rereadDue(now) && !r.records.Changed(r.task) {
		return true
	}

	var selection S
	renamed := r.task.Renamed()
	snap := snapshot.Take(r.task, r.path, func(s *snapshot.Snapshot) { selection = r.owner.selectFiles(s) })
	now, digest := time.Now(), snap.Digest()
	if until := snap.OpenUntil(); digest != r.digest && !until.IsZero() {
		r.settler = snapshot.Settler{}
		r.task.WakeAt(until) // closing the file is an event, and comes first
		r.follow(snap, false)
		return false
	}
	if digest == r.digest || renamed != "" && !snap.Atomic() && r.owner.isWhole(selection, snap, renamed) {
		r.settler = snapshot.Settler{}
	} else if wait, gaveUp := r.settler.Wait(snap, r.timing.Settle, now, r.readAt.IsZero()); wait > 0 {
		r.task.WakeAt(now.Add(wait))
		if !gaveUp {
			r.follow(snap, false)
			return false
		}
		digest = snap.Digest() // the files that kept changing are now faults
	}

	result := readResult{digest: digest, changed: digest != r.digest, warnings: snap.BindWarnings()}
	r.follow(snap, r.owner.update(selection, snap, result))
	r.digest, r.records, r.readAt = digest, snap.Records(), now
	return true
}

// Stalled implements watch.Job.
func (r *reader[S]) Stalled() { r.owner.stalled() }

// Panicked implements watch.Job.
func (r *reader[S]) Panicked(err error) { r.owner.Panicked(err) }

// rereadDue reports whether this is the last poll within rereadInterval.
func (r *reader[S]) rereadDue(now time.Time) bool {
	return now.Sub(r.readAt) > rereadInterval-r.timing.Period()
}

func (r *reader[S]) follow(snap *snapshot.Snapshot, faulty bool) {
	if !r.timing.PollOnly {
		r.owner.watched(r.task.Follow(snap.Targets(faulty)))
	}
}
