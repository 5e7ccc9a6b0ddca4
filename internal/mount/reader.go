package mount

import (
	"crypto/sha256"
	"sync/atomic"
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
	// update is given a snapshot whose files have stopped changing. It returns whether the mount has a
	// fault.
	update(selection S, snap *snapshot.Snapshot, result readResult) (faulty bool)
	// stalled says that a read is hanging.
	stalled()
	// Panicked says that a read has panicked.
	Panicked(error)
	// watched is called after the watches are set. An error means that some files can only be polled.
	watched(error)
}

// A readResult is what a read found out, apart from the content.
type readResult struct {
	digest [sha256.Size]byte
	// changed is set if the content has changed since the last read.
	changed  bool
	warnings []string
}

// A reader takes stable snapshots of one path, and watches what they depend on.
// Once it has a task, only Run uses digest and settler.
type reader[S any] struct {
	owner  owner[S]
	path   string
	timing *Timing
	task   *watch.Task

	digest  [sha256.Size]byte
	settler snapshot.Settler
	last    atomic.Pointer[lastRead] // nil until the first read
	// quickPolls lets most polls of a kubelet volume look at only one file.
	quickPolls bool
}

// lastRead is what a poll compares the files with.
type lastRead struct {
	records snapshot.Records
	at      time.Time
	// oneGeneration is set if a swap of ..data changes all of the records.
	oneGeneration bool
}

// Every thoroughEvery polls, a poll checks all files of a ..data generation instead of only the first.
// Kubelet never edits those files, but other tools might.
const thoroughEvery = 6

// IsIdle implements watch.Idler.
func (r *reader[S]) IsIdle(now time.Time, round uint64) bool {
	return r.isUnchanged(now, r.quickPolls && round%thoroughEvery != 0)
}

func (r *reader[S]) isUnchanged(now time.Time, quick bool) bool {
	last := r.last.Load()
	if r.owner.poll(now) || last == nil {
		return false
	}
	if isLastPollBeforeReread := now.Sub(last.at) > rereadInterval-r.timing.Period(); isLastPollBeforeReread {
		return false
	}
	records := last.records
	if quick && last.oneGeneration {
		records = records[:1]
	}
	return !records.Changed(r.task)
}

// Run implements watch.Job.
func (r *reader[S]) Run(cause watch.Cause) (done bool) {
	if cause == watch.Polled && r.isUnchanged(time.Now(), false) {
		return true
	}

	var selection S
	renamed := r.task.Renamed()
	snap := snapshot.Take(r.task, r.path, func(s *snapshot.Snapshot) { selection = r.owner.selectFiles(s) })
	now, digest := time.Now(), snap.Digest()
	if until := snap.OpenUntil(); digest != r.digest && !until.IsZero() {
		r.settler.Pause(now)
		r.task.WakeAt(until) // a fallback: the event for closing the file normally wakes the task sooner
		r.follow(snap, false)
		return false
	}
	renamedIntoPlace := renamed != "" && !snap.Atomic()
	if digest == r.digest || renamedIntoPlace && r.owner.isWhole(selection, snap, renamed) {
		r.settler = snapshot.Settler{}
	} else if wait, gaveUp := r.settler.Wait(snap, r.timing.Settle, now, r.last.Load() == nil); wait > 0 {
		r.task.WakeAt(now.Add(wait))
		if !gaveUp {
			r.follow(snap, false)
			return false
		}
		digest = snap.Digest() // the files that kept changing are now faults
	}

	result := readResult{digest: digest, changed: digest != r.digest, warnings: snap.BindWarnings()}
	r.follow(snap, r.owner.update(selection, snap, result))
	r.digest = digest
	r.last.Store(&lastRead{records: snap.Records(), at: now, oneGeneration: snap.OneGeneration()})
	return true
}

// Stalled implements watch.Job.
func (r *reader[S]) Stalled() { r.owner.stalled() }

// Panicked implements watch.Job.
func (r *reader[S]) Panicked(err error) { r.owner.Panicked(err) }

func (r *reader[S]) follow(snap *snapshot.Snapshot, faulty bool) {
	if !r.timing.PollOnly {
		r.owner.watched(r.task.Follow(snap.Targets(faulty)))
	}
}
