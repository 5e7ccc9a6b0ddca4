// Package policy decides which of a mount's pairs are served. A pair is a certificate chain with
// its private key. The package does no I/O, takes the time as an argument, and knows nothing of
// sites or of other mounts.
//
// Start with [Check], which finds what is wrong with one pair. [Keep] says which earlier pairs may
// still be needed, and [Decide] applies both to the pair on disk.
package policy
