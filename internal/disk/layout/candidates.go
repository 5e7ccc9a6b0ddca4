package layout

import (
	"regexp"
	"slices"
	"strings"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Limits on searching a directory by the content of its files.
const (
	maxEntries    = 20_000
	maxCandidates = 64
	maxSearched   = 8 << 20
)

// backupName matches what editors, package managers, certbot and people leave
// beside the real files.
var backupName = regexp.MustCompile(`(?i)~$|^#|\.(dpkg-\w+|rpm\w+|sw[op]|part|save|new|te?mp\w*)$` +
	`|^(old|previous|prev|backup|bak)[_-]|^(old|previous|backup)\.\w+$|^copy of ` +
	`|[._-](bak|backup|old|orig|prev|previous)([._-]?\d[\d._-]*)?(\.\w{1,4})?$|[ _-]copy( \(?\d+\)?)?(\.\w{1,4})?$` +
	`|\.(pem|crt|cer|key|p12|pfx)[._-]\d[\d._T:-]*$`)

// candidates reads the wanted files of the directory, and returns their names. If there are too
// many, it narrows them to files with a certificate's extension, and then to files named after one
// of the hosts.
func candidates(s *snapshot.Snapshot, hosts []string, wanted func(name string) bool) ([]string, *fault.Fault) {
	crowded := fault.New(fault.Ambiguous, "", "holds too many files to search").
		Fix("name the pair with the certificate and key options, or serve them all with a glob of files")
	names, complete, f := s.List(maxEntries)
	if f != nil {
		return nil, f
	}
	if len(names) > maxCandidates {
		names = slices.DeleteFunc(names, func(name string) bool { return !certfile.HasCertificateName(name) })
	}
	names = slices.DeleteFunc(names, func(name string) bool { return !wanted(name) })
	if len(names) > maxCandidates {
		if named := namedAfter(hosts, names); len(named) > 0 {
			names = named
		}
	}
	if !complete || len(names) > maxCandidates {
		return nil, crowded
	}

	var (
		read  []string
		total int64
	)
	for _, name := range names {
		kind, size, err := s.Stat(name)
		small := err == nil && kind.IsRegular() && size <= certfile.MaxPairFile
		if small {
			total += size
		} else if kind.IsDir() || !certfile.HasCertificateName(name) {
			continue
		}
		if total > maxSearched {
			if !certfile.HasCertificateName(name) {
				continue
			}
			if size > maxSearched/maxCandidates {
				return nil, crowded
			}
		}
		s.Read(name, certfile.MaxPairFile)
		read = append(read, name)
	}
	return read, nil
}

// namedAfter returns the names that consist of a host and an extension. lego writes an underscore
// for a wildcard.
func namedAfter(hosts, names []string) []string {
	stems := make(map[string]bool, len(hosts))
	for _, host := range hosts {
		stems[strings.Replace(host, "*", "_", 1)] = true
	}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		return !stems[strings.TrimSuffix(stem(name), ".issuer")]
	})
}

// namedAfterTheirHost returns the files that look like backups only because of the host in their
// name, such as old-shop.example.com.crt holding a certificate for that host.
func namedAfterTheirHost(s *snapshot.Snapshot, names []string) []string {
	prefixes := make(map[string]bool)
	for _, name := range names {
		for _, host := range s.File(name).Survey().DNSNames {
			label, _, _ := strings.Cut(host, ".")
			prefixes[host], prefixes[label] = true, true
		}
	}
	return slices.DeleteFunc(names, func(name string) bool {
		for i, c := range name {
			if c == '.' && prefixes[name[:i]] && !backupName.MatchString("site"+name[i:]) {
				return false
			}
		}
		return true
	})
}
