// Package mount follows a directory or a file, and keeps its last good content.
//
// A rotation is four steps. [reader.Run] reads the files. [Pair.decide] asks
// package policy what to serve, stores that for the next handshake, and tells the
// subscribers and the log. No subscriber can undo it.
//
// # Terms
//
//   - A mount is a directory or file that is followed: a [Pair] or a [Trust]. A
//     [Glob] has a Pair for each match.
//   - A candidate is what its files last parsed into, or the fault that they have.
//   - What is served is the last candidate that a decision accepted.
//   - A candidate is rejected if it is unusable, and held back if it is usable
//     but clients would be worse off with it than with what is served.
//   - A [Key] is the options that make a mount the same mount. A mount never
//     changes its options: a new one inherits from the old one with its key.
//
// # Lock order
//
// A mount's lock is held while it decides, stores and tells, and never while it
// reads or parses. It comes after a glob's lock. It comes before those of
// subscribers, of the registry and of package watch, so none of those may call
// the mount while holding its own.
package mount
