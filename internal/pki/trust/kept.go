package trust

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
)

// A keptCA has left a file of the bundle, and stays trusted for keep_removed_cas.
type keptCA struct {
	ca        *x509.Certificate
	file      bundleKey
	removedAt time.Time
}

func (k keptCA) equal(other keptCA) bool {
	return k.ca.Equal(other.ca) && k.file == other.file && k.removedAt.Equal(other.removedAt)
}

// keep returns the CAs that stay trusted for keep_removed_cas: the CAs that a file has just
// dropped, and the earlier kept CAs whose period has not ended. Deleting a file ends the trust in
// its CAs at once.
func keep(files, before bundles, earlier []keptCA, period time.Duration, now time.Time) (kept []keptCA) {
	if period == 0 {
		return nil
	}
	var dropped []keptCA
	for file, cas := range before {
		for _, ca := range cas {
			if !slices.ContainsFunc(files[file], ca.Equal) {
				dropped = append(dropped, keptCA{ca, file, now.Truncate(time.Millisecond)})
			}
		}
	}
	for _, k := range slices.Concat(dropped, earlier) {
		isRepeat := slices.ContainsFunc(kept, func(other keptCA) bool { return other.file == k.file && other.ca.Equal(k.ca) })
		if files[k.file] != nil && now.Before(k.removedAt.Add(period)) && !isRepeat {
			kept = append(kept, k)
		}
	}
	slices.SortFunc(kept, func(a, b keptCA) int {
		return cmp.Or(bytes.Compare(a.ca.Raw, b.ca.Raw), cmp.Compare(a.file.path, b.file.path), cmp.Compare(a.file.name, b.file.name))
	})
	return kept
}

// with returns the bundles with the kept CAs back in their files.
func (b bundles) with(kept []keptCA) bundles {
	all := maps.Clone(b)
	for _, k := range kept {
		if !slices.ContainsFunc(all[k.file], k.ca.Equal) {
			all[k.file] = append(slices.Clip(all[k.file]), k.ca)
		}
	}
	return all
}

// KeptUntil returns when a kept CA stops being trusted. It returns the zero time for a CA that is
// still in a file, or is not kept.
func (t *Trust) KeptUntil(ca *x509.Certificate, period time.Duration) (until time.Time) {
	for _, k := range t.kept {
		if k.ca.Equal(ca) && k.removedAt.Add(period).After(until) {
			until = k.removedAt.Add(period)
		}
	}
	for _, cas := range t.files {
		if !until.IsZero() && slices.ContainsFunc(cas, ca.Equal) {
			return time.Time{}
		}
	}
	return until
}

// warnOfKept adds a warning for each kept CA. It also has the mount decide again when a CA's period
// ends.
func (d *Decision) warnOfKept(o Options, now time.Time) {
	t := d.Serve
	for _, k := range t.kept {
		d.Next = certfile.Soonest(now, d.Next, k.removedAt.Add(o.KeepRemovedCAs))
	}
	if len(t.kept) == 0 {
		return
	}
	for i, label := range labels(t.CAs, nil) {
		if until := t.KeptUntil(t.CAs[i], o.KeepRemovedCAs); !until.IsZero() {
			d.Warnings = append(d.Warnings, fmt.Sprintf("the CA %s has left the bundle, and stays trusted until %s; to end that now, run %s", label, date(until), acceptCommand(o.Path)))
		}
	}
}

// EncodeKept returns the kept CAs as PEM. The line before each CA has its file, the time of its
// removal, and the only usage that the file allowed, or 0 for no restriction.
func (t *Trust) EncodeKept() (text []byte) {
	for _, k := range t.kept {
		var usage x509.ExtKeyUsage
		if isRestricted(k.ca) {
			usage = k.ca.ExtKeyUsage[0]
		}
		text = fmt.Appendf(text, "kept %d %q %d %d\n%s", k.file.path, k.file.name, k.removedAt.UnixMilli(), usage, certfile.EncodeChain(k.ca, nil))
	}
	return text
}

// DecodeKept undoes EncodeKept.
func DecodeKept(text []byte) (s Stored, err error) {
	for len(text) > 0 {
		var (
			k         keptCA
			removedAt int64
			usage     x509.ExtKeyUsage
		)
		line, _, _ := bytes.Cut(text, []byte("\n"))
		block, rest := pem.Decode(text)
		if _, err := fmt.Sscanf(string(line), "kept %d %q %d %d", &k.file.path, &k.file.name, &removedAt, &usage); err != nil || block == nil {
			return Stored{}, errCutShort
		}
		if k.ca, err = x509.ParseCertificate(block.Bytes); err != nil {
			return Stored{}, err
		}
		if usage != 0 {
			k.ca.ExtKeyUsage, k.ca.UnknownExtKeyUsage = []x509.ExtKeyUsage{usage}, nil
		}
		k.removedAt = time.UnixMilli(removedAt)
		s.kept, text = append(s.kept, k), rest
	}
	return s, nil
}
