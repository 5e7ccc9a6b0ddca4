package status

import "crypto/sha256"

// A Kind is a kind of change.
type Kind int

// The kinds of change.
const (
	Loaded    Kind = iota // a configured mount has started to serve
	Rotated               // something new is served
	Rejected              // the files have a new fault
	Recovered             // the files on disk are served again
	Warned                // there is a new warning
	Expired               // what is served has expired
	Removed               // the mount is gone
	Following             // a glob has started to be watched
)

// A Change is reported once, when it happens.
type Change struct {
	Kind        Kind
	Status      Status
	Warning     string // for Warned and Expired
	Directories int    // for Following
	// Added and Removed are the subjects of CAs, for a trust mount that has Rotated.
	Added, Removed []string
	// Gone is set if the mount belongs to a glob, and its directory has been removed.
	Gone bool
	// Digest identifies the files. It shows when two mounts of one directory
	// report the same change.
	Digest [sha256.Size]byte
}
