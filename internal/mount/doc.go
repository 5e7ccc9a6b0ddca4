// Package mount follows a directory or a file, and keeps its last good content.
//
// A [Source] is one configured path. It has one [Mount], or for a glob one for each match.
// A [Trust] is a mount of CAs and CRLs.
//
// Start at [reader.Run], which reads the files, and follow a rotation from there. [Mount.decide] asks
// package policy what to serve. [Mount.publish] stores the new [State], adds it to the [Table], and
// calls the subscribers. [Mount.announce] then reports the change. For a trust mount, continue at
// [Trust.decide]. For a glob, start at [listing.Run].
//
// A mount looks only at its own files, options and history. Higher layers can give it an OCSP response,
// a stored value, or an operator's accept command. They can also drop a tenant whose directory was
// deleted.
//
// A mount never changes its options. After a reload, a new mount inherits from the old mount that has
// the same [Key].
//
// # Lock order
//
// Locks are taken in the order glob, mount, table. A mount holds its lock while it decides and
// notifies subscribers, and never while it reads or parses. So a subscriber may call only those
// methods of the mount that take no lock.
package mount
