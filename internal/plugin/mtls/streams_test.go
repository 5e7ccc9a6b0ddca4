package mtls

import (
	"crypto/x509"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func verifierOf(ca *pki.Cert, revoked ...*pki.Cert) *trust.Verifier {
	return trust.NewVerifier(trust.Decide(trust.Candidate{
		Bundles: []trust.BundleFile{trust.ParseBundleFile(certfile.File{Data: pki.Bundle(ca)})},
		Lists:   []trust.ListFile{trust.ParseListFile(certfile.File{Data: ca.CRL(1, revoked...)})},
	}, nil, nil, trust.Options{}, time.Now()).Serve, trust.Rules{})
}

// The clock is fake, and its bubble fails the test if a goroutine is left behind.
func TestStreamsEndWithinASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := pki.NewCA("clients")
		var verifier atomic.Pointer[trust.Verifier]
		verifier.Store(verifierOf(ca))
		set := newStreamSet(func() (*trust.Verifier, error) {
			if v := verifier.Load(); v != nil {
				return v, nil
			}
			return nil, errors.New("nothing follows the mount")
		})
		ended := make(chan string, 9)
		open := func(name string, client *pki.Cert) *stream {
			stream := &stream{Chain: []*x509.Certificate{client.Certificate}, Verifier: verifier.Load(), End: func(error) { ended <- name }}
			stream.Until = pki.Must(stream.Verifier.AcceptedUntil(stream.Chain, time.Now()))
			set.Add(stream)
			return stream
		}
		wantEnded := func(want string) {
			t.Helper()
			time.Sleep(time.Second)
			if len(ended) != 1 {
				t.Fatalf("%d streams have ended, want only %q", len(ended), want)
			}
			if got := <-ended; got != want {
				t.Fatalf("%q has ended, want %q", got, want)
			}
		}

		revoked := ca.Leaf()
		open("good", ca.Leaf())
		open("revoked", revoked)
		open("expiring", ca.Leaf(pki.Valid(-time.Hour, time.Minute)))
		set.Remove(open("finished", revoked))

		verifier.Store(verifierOf(ca, revoked))
		wantEnded("revoked")
		time.Sleep(59 * time.Second)
		wantEnded("expiring")
		verifier.Store(nil)
		wantEnded("good")
	})
}
