package caddytest

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A habit is what scripted storage does with a call. All but hangs are the
// status codes that cmd/caddy/scripted.go describes.
type habit int

const (
	behaves       habit = http.StatusOK
	answersLate   habit = http.StatusAccepted
	findsNothing  habit = http.StatusNotFound
	panicsInstead habit = http.StatusInternalServerError
	hangs         habit = 0
)

// A script decides how storage treats the plugin's calls, such as "lock/certmount/v1/crls/….pem".
type script struct {
	t      *testing.T
	mu     sync.Mutex
	habits map[string]habit // by the prefix of a call
	calls  []string
}

// scriptStorage takes effect at the next start. Storage behaves until set is called.
func scriptStorage(t *testing.T, c *Caddy) *script {
	s := &script{t: t, habits: make(map[string]habit)}
	server := httptest.NewServer(s)
	t.Cleanup(func() {
		c.Kill() // so that it sees no storage that is shutting down
		server.Close()
	})
	c.Globals += "\nstorage scripted " + server.URL
	return s
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if h := s.record(r.URL.Path[1:]); h == hangs {
		<-r.Context().Done() // Caddy has ended
	} else {
		w.WriteHeader(int(h))
	}
}

func (s *script) record(call string) habit {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls = append(s.calls, call)
	for prefix, h := range s.habits {
		if strings.HasPrefix(call, prefix) {
			return h
		}
	}
	return behaves
}

// set applies to the later calls with a prefix, and starts the count of calls anew.
func (s *script) set(prefix string, h habit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.habits[prefix], s.calls = h, nil
}

// counts says how often each call with a prefix was made.
func (s *script) counts(prefix string) map[string]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	counts := make(map[string]int)
	for _, call := range s.calls {
		if strings.HasPrefix(call, prefix) {
			counts[call]++
		}
	}
	return counts
}

func (s *script) await(prefix string) {
	s.t.Helper()
	Eventually(s.t, "storage gets the call "+prefix, func() bool { return len(s.counts(prefix)) > 0 })
}

// storageKey makes a key as docs/storage.md describes.
func storageKey(purpose string, fields ...string) string {
	return fmt.Sprintf("certmount/v1/%s/%x.pem", purpose, sha256.Sum256(pki.Must(json.Marshal(fields))))
}

// chainKey and persistKey are for a server mount that names no files. The hosts must be sorted.
func chainKey(path string, hosts ...string) string {
	return storageKey("chain", append([]string{path, "", "", "", "", "server"}, hosts...)...)
}

func persistKey(path string, hosts ...string) string {
	return storageKey("persist", append([]string{path, "", "", ""}, hosts...)...)
}

// awaitUnderKey waits until the value of a key holds a certificate.
func awaitUnderKey(c *Caddy, key string, cert *pki.Cert) {
	c.T.Helper()
	Eventually(c.T, "serial "+serialOf(cert)+" is stored as "+key, func() bool {
		value, _ := os.ReadFile(c.Data + "/caddy/" + key) // it may not be there yet
		return strings.Contains(string(value), string(pki.Bundle(cert)))
	})
}
