package certfile

import "github.com/certmount/caddy-certmount/internal/fault"

// maxCRLs bounds the lists in one file, which are compared with one another.
const maxCRLs = 1000

// SplitCRLs returns the DER of each revocation list in a file, and the repairs.
func SplitCRLs(file File) (lists [][]byte, repairs []string, f *fault.Fault) {
	doc, f := decode(file)
	if f != nil {
		return nil, nil, f
	}
	for _, b := range doc.blocks {
		if b.kind == kindCRL {
			lists = append(lists, b.der)
		}
	}
	switch {
	case len(lists) == 0:
		return nil, nil, doc.lacks(file.Name, kindCRL)
	case len(lists) > maxCRLs:
		return nil, nil, fault.New(fault.TooLarge, file.Name, "holds more than %d revocation lists", maxCRLs)
	}
	return lists, repairNotes(file.Name, doc.repairs), nil
}
