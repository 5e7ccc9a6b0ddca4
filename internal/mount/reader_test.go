package mount

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
	"github.com/certmount/caddy-certmount/internal/testrig"
)

func TestFilesAreRereadEvenIfTheirMetadataSaysNothing(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		old, next := r.CA.Leaf(), r.CA.Leaf()
		old.Secret().Publish(r.Dir)
		m := r.start()
		r.Pass(time.Second)
		// As on a file system that caches metadata, no stat shows the change.
		last := &m.Single().reader.last
		last.Store(&lastRead{at: last.Load().at})
		next.Secret().Publish(r.Dir)

		r.Pass(rereadInterval - 2*testrig.Poll)
		r.want(m, old, status.Current, "")
		r.Pass(2 * testrig.Poll)
		r.want(m, next, status.Current, "")
	})
}

func TestRenameAboveTheMountIsFoundByAPoll(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		next := r.CA.Leaf()
		r.CA.Leaf().Secret().Publish(r.Dir + "/live/tls")
		next.Secret().Publish(r.Dir + "/next/tls")
		m := r.start(func(o *PairOptions) { o.Path = filepath.Join(r.Dir, "live", "tls") })
		pki.Check(os.Rename(r.Dir+"/live", r.Dir+"/old"))
		pki.Check(os.Rename(r.Dir+"/next", r.Dir+"/live"))
		r.Pass(testrig.Poll)
		r.want(m, next, status.Current, "")
	})
}

func TestPollsFindEveryEditOfAKubeletVolume(t *testing.T) {
	for name, test := range map[string]struct {
		file  string
		polls time.Duration
	}{
		"the certificate": {"tls.crt", 1},
		"the key":         {"tls.key", thoroughEvery},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				served := r.CA.Leaf()
				served.Secret().Publish(r.Dir)
				m := r.start()
				r.Pass(time.Second)
				pki.Check(os.WriteFile(filepath.Join(r.Dir, test.file), nil, 0o600))

				r.Pass(test.polls*testrig.Poll + time.Second)
				r.want(m, served, status.Stale, fault.Empty)
			})
		})
	}
}
