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
// A goroutine that holds one of these locks takes only later ones:
//
//  1. A glob's, in package discover.
//  2. A mount's. It is held while the mount decides, publishes and reports.
//  3. A subscriber's, such as that of the cache entries, and then CertMagic's.
//  4. A group's, a name index's or the registry's, but never two of them.
//  5. Those of package watch.
//
// None is held while a file is read or parsed, a line is logged or an event
// is emitted.
package mount
