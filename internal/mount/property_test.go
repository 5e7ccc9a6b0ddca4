package mount

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A walk is a random life of one directory. The mount runs beside it, so
// its reads fall between any two steps, and within them.
type walk struct {
	*rig
	random *rand.Rand
	certs  []*pki.Cert
	whole  map[string]bool // the serials that were ever on disk with their key
}

func (w *walk) newCert() *pki.Cert {
	from, until := -time.Hour, 1000*time.Hour
	switch w.random.IntN(6) {
	case 0:
		until = -time.Minute
	case 1:
		from = time.Duration(1+w.random.IntN(300)) * time.Second
	case 2:
		until = time.Duration(1+w.random.IntN(300)) * time.Second
	}
	w.certs = append(w.certs, w.CA.Leaf(pki.Valid(from, until)))
	return w.certs[len(w.certs)-1]
}

// onDisk returns the certificate whose files are there, byte for byte.
func (w *walk) onDisk() *pki.Cert {
	chain, _ := os.ReadFile(filepath.Join(w.Dir, "tls.crt"))
	key, _ := os.ReadFile(filepath.Join(w.Dir, "tls.key"))
	for _, cert := range slices.Backward(w.certs) {
		if string(chain) == string(cert.ChainPEM()) && string(key) == string(cert.KeyPEM()) {
			return cert
		}
	}
	return nil
}

func (w *walk) step(m *Source) {
	name := []string{"tls.crt", "tls.key"}[w.random.IntN(2)]
	path, recent := filepath.Join(w.Dir, name), w.certs[max(0, len(w.certs)-1-w.random.IntN(2))].Secret()
	replace := func(content []byte) {
		pki.Check(os.RemoveAll(path))
		pki.Files{name: content}.Write(w.Dir)
	}
	switch w.random.IntN(10) {
	case 0, 1:
		if pki.Must(filepath.Glob(w.Dir+"/..data")) == nil || w.random.IntN(4) == 0 {
			pki.Check(os.RemoveAll(w.Dir))
		}
		w.newCert().Secret().Publish(w.Dir)
	case 2:
		w.newCert().Secret().With(name, recent[name]).Publish(w.Dir)
	case 3:
		replace(w.newCert().Secret()[name])
	case 4:
		replace(recent[name])
	case 5:
		replace(recent[name][:w.random.IntN(len(recent[name])-1)])
	case 6: // a read that fails, also for root
		pki.Check(os.RemoveAll(path))
		pki.Check(os.MkdirAll(path, 0o755))
	case 7:
		pki.Check(os.RemoveAll([]string{path, w.Dir}[w.random.IntN(2)]))
	case 8:
		w.Pass(time.Duration(w.random.IntN(200)) * time.Millisecond)
	case 9:
		w.Pass(time.Duration(w.random.IntN(200)) * time.Second)
	}
	if cert := w.onDisk(); cert != nil {
		w.whole[cert.SerialNumber.String()] = true
	}
	if w.random.IntN(3) > 0 { // some events are lost
		wakeUp(m)
	}
}

func TestAnyHistoryServesAWholePairAndSettlesOnTheNewest(t *testing.T) {
	for seed := range uint64(30) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			onFakeClock(t, func(r *rig) {
				first := r.CA.Leaf()
				w := &walk{rig: r, random: rand.New(rand.NewPCG(seed, 0)), certs: []*pki.Cert{first}, whole: map[string]bool{first.SerialNumber.String(): true}}
				first.Secret().Publish(r.Dir)
				m := r.start()
				var published []*certfile.Pair
				cancel := m.Subscribe(func(_, next *State) {
					pair := next.Main().Pair
					if n := len(published); n > 0 && certfile.InDate(published[n-1].Leaf(), time.Now()) && !certfile.InDate(pair.Leaf(), time.Now()) {
						r.Errorf("a pair outside its validity period displaced a valid one")
					}
					published = append(published, pair)
				})

				for range 4 {
					for range 15 {
						w.step(m)
					}
					r.Pass(rereadInterval + time.Second)
					if cert := w.onDisk(); cert != nil && certfile.InDate(cert.Certificate, time.Now()) {
						r.want(m, cert, status.Current, "")
					}
				}
				cancel()
				for _, pair := range published {
					if !w.whole[pair.Leaf().SerialNumber.String()] || len(pair.TLS.Certificate) != 2 {
						r.Errorf("served serial %v with %d certificates, which was never whole on disk", pair.Leaf().SerialNumber, len(pair.TLS.Certificate))
					}
				}
			})
		})
	}
}
