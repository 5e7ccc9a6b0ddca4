// Package mount follows a directory or a file, and keeps its last good content.
//
// A [Source] is one configured path. It has one [Mount], or for a glob one for each match.
// A [Trust] is a mount of CAs and CRLs.
//
// To follow a rotation, start at [reader.Run], which reads the files. [Mount.decide] then
// asks package policy what to serve, and [Mount.publish] stores the new [State], files it
// in the [Table], and tells the subscribers and the log.
//
// A mount looks only at its own files, options and history. The layers above can hand it
// a staple, a stored value, or an operator's accept, and can drop a departed tenant.
//
// A mount never changes its options. After a reload, a new mount inherits from the old
// one that has the same [Key].
//
// # Lock order
//
// Locks are taken in the order glob, mount, table. A mount holds its lock while it decides and
// notifies subscribers, and never while it reads or parses. So a subscriber may call only those
// methods of the mount that take no lock.
package mount
