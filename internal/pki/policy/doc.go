// Package policy holds the rules for the pairs of one mount. It does no I/O, is given the
// time, and knows nothing of sites or of other mounts.
//
// Start with [Check], which finds the faults and the doubt of one pair. [Keep] says which
// earlier pairs may still be needed, and [Decide] applies both to a delivery.
package policy
