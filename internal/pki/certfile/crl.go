package certfile

import (
	"slices"

	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// maxCRLs bounds the CRLs in one file, since each is compared with all the others.
const maxCRLs = 1000

// SplitCRLs returns the DER of each CRL in a file, and the repairs.
func SplitCRLs(file File) (lists [][]byte, repairs []string, f *fault.Fault) {
	doc, f := decode(file)
	if f != nil {
		return nil, nil, f
	}
	for _, b := range doc.blocks {
		if b.kind != kindCRL {
			continue
		}
		if err := checkFIPSCRL(b.der); err != nil {
			return nil, nil, Malformed(file.Name, err)
		}
		lists = append(lists, b.der)
	}
	switch {
	case len(lists) == 0:
		return nil, nil, doc.lacks(file.Name, kindCRL)
	case len(lists) > maxCRLs:
		return nil, nil, fault.New(fault.TooLarge, file.Name, "holds more than %d CRLs", maxCRLs)
	}
	return lists, repairNotes(file.Name, doc.repairs), nil
}

// HoldsNoCRL reports whether a file is undamaged and holds no CRL.
func HoldsNoCRL(file File) bool { return holdsOnly(file, func(k kind) bool { return k != kindCRL }) }

// HoldsNoCA reports whether a file is undamaged and holds only CRLs, keys or requests.
func HoldsNoCA(file File) bool {
	return holdsOnly(file, func(k kind) bool {
		return slices.Contains([]kind{kindCRL, kindKey, kindEncryptedKey, kindParameters, kindPublicKey, kindRequest}, k)
	})
}

func holdsOnly(file File, wanted func(kind) bool) bool {
	doc, f := decode(file)
	return f == nil && !slices.ContainsFunc(doc.blocks, func(b block) bool { return !wanted(b.kind) })
}
