package mount

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/snapshot"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

// System is the system's CAs at one moment. Nobody may add to its pool.
type System struct {
	Pool  *x509.CertPool
	Roots *policy.Roots
	// files is a digest of the CA files' metadata, taken before they were read.
	files string
}

// system follows the system's CA files, which crypto/x509 reads only once in a process.
var system struct {
	current atomic.Pointer[System]
	load    sync.Once

	mu       sync.Mutex
	polledAt int64 // Unix seconds
}

// SystemRoots returns the system's CAs, which may be none.
func SystemRoots() *System {
	system.load.Do(func() {
		files := describeFiles(systemFiles())
		pool, err := x509.SystemCertPool()
		if err != nil {
			pool = x509.NewCertPool()
		}
		system.current.Store(&System{pool, policy.NewRoots(pool, nil), files})
	})
	return system.current.Load()
}

// pollSystemRoots looks at the files at most once a second, however many mounts ask.
func pollSystemRoots(now time.Time) {
	if !system.mu.TryLock() { // if the files hang, they block only the mount that holds the lock
		return
	}
	defer system.mu.Unlock()
	if system.polledAt != now.Unix() {
		system.polledAt = now.Unix()
		rereadSystemRoots()
	}
}

// RereadSystemRoots reads the system's CAs if their files have changed. Mounts use the new CAs from
// their next poll. If the files hold no CA at all, they are assumed to be half written and are ignored.
func RereadSystemRoots() {
	system.mu.Lock()
	defer system.mu.Unlock()
	rereadSystemRoots()
}

func rereadSystemRoots() {
	paths := systemFiles()
	files := describeFiles(paths)
	if files == SystemRoots().files {
		return
	}
	pool, found := x509.NewCertPool(), false
	for _, path := range paths {
		text, _ := os.ReadFile(path) // as in crypto/x509, a file that cannot be read adds nothing
		found = pool.AppendCertsFromPEM(text) || found
	}
	if found {
		system.current.Store(&System{pool, policy.NewRoots(pool, nil), files})
	}
}

// systemFiles returns the files that crypto/x509 reads on Linux, and none elsewhere.
func systemFiles() (paths []string) {
	if runtime.GOOS != "linux" {
		return nil
	}
	bundles := []string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
		"/etc/pki/tls/cacert.pem", "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/ssl/cert.pem",
	}
	if file := os.Getenv("SSL_CERT_FILE"); file != "" {
		bundles = []string{file}
	}
	if i := slices.IndexFunc(bundles, func(path string) bool { return snapshot.Probe(nil, path) == nil }); i >= 0 {
		paths = bundles[i : i+1 : i+1]
	}
	for _, dir := range filepath.SplitList(cmp.Or(os.Getenv("SSL_CERT_DIR"), "/etc/ssl/certs:/etc/pki/tls/certs")) {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths
}

func describeFiles(paths []string) string {
	digest := sha256.New()
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			_, _ = fmt.Fprintln(digest, path, info.Size(), info.ModTime().UnixNano()) // a hash never fails
		}
	}
	return string(digest.Sum(nil))
}
