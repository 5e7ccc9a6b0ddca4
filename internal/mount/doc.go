// Package mount follows one directory, and keeps its last good content.
//
// Every change takes one path: wake, read, parse, decide, publish, report.
//
// # Terms
//
//   - A mount is a directory or file that is followed: a [Pair] or a [Trust].
//   - A candidate is what its files last parsed into, or the fault that they have.
//   - What is served is the last candidate that a decision accepted.
//   - A candidate is rejected if it is unusable, and held back if it is usable
//     but clients would be worse off with it than with what is served.
//   - A [Key] is the options that make a mount the same mount. A mount never
//     changes its options: a new one inherits from the old one with its key.
//   - A [Group] is the pair mounts that one glob has found.
//   - A subscriber is told of each new value before it counts as served.
//
// # Lock order
//
// A mount's lock is held while it decides, publishes and queues its report, and
// never while it reads or parses. It comes after a glob's lock. It comes before
// those of subscribers, of its group, of the registry and of package watch, so
// none of those may call the mount while holding its own.
package mount
