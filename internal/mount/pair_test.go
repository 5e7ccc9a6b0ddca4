package mount

import (
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func worsePairs(ca *pki.Cert) map[fault.Reason]pki.Files {
	bare := ca.Leaf()
	return map[fault.Reason]pki.Files{
		fault.Expired:          ca.Leaf(pki.Expired).Secret(),
		fault.NotYetValid:      ca.Leaf(pki.Valid(time.Hour, 48*time.Hour)).Secret(),
		fault.Temporary:        pki.NewCA("cert-manager.local").Leaf().Secret(),
		fault.WrongUsage:       ca.Leaf(pki.Usage(x509.ExtKeyUsageClientAuth)).Secret(),
		fault.LostIntermediate: bare.Secret().With("tls.crt", pki.Bundle(bare)),
	}
}

func TestWorsePairIsHeldUnlessAllowedOrAlone(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		good := r.CA.Leaf()
		for reason, files := range worsePairs(r.CA) {
			good.Secret().Publish(r.Dir)
			strict, lenient := r.start(), r.start(func(o *PairOptions) { o.Allow = []fault.Reason{reason} })
			r.deliver(strict, files)
			r.check(lenient)
			r.want(strict, good, map[bool]status.State{true: status.Pending, false: status.Stale}[reason == fault.NotYetValid], reason)
			if s := lenient.Statuses()[0]; s.State != status.Current || s.Reason != "" || s.Rotations != 1 {
				r.Errorf("%s, allowed: %+v", reason, s)
			}
			if s := r.start().Statuses()[0]; s.State != status.Current || len(s.Warnings) == 0 && reason != fault.LostIntermediate {
				r.Errorf("%s, at start-up: %+v", reason, s)
			}
		}
	})
}

func TestPendingPairGoesLiveAtItsStartDate(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		old, early := r.CA.Leaf(), r.CA.Leaf(pki.Valid(7*time.Second, 48*time.Hour))
		old.Secret().Publish(r.Dir)
		m := r.start(func(o *PairOptions) { o.PollInterval = time.Hour })
		r.deliver(m, early.Secret())
		r.Pass(time.Until(early.NotBefore) - time.Millisecond)
		r.want(m, old, status.Pending, fault.NotYetValid)
		r.Pass(time.Millisecond)
		r.want(m, early, status.Current, "")
		r.WantReported(status.Loaded, status.Rejected, status.Rotated)
	})
}

func TestHeldPairTakesOverAtExpiry(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		old, held := r.CA.Leaf(pki.Valid(0, 1003*time.Second)), pki.NewCA("cert-manager.local").Leaf()
		old.Secret().Publish(r.Dir)
		m := r.start()
		r.deliver(m, held.Secret())
		r.Pass(time.Until(old.NotAfter))
		r.want(m, old, status.Stale, fault.Temporary)
		r.Pass(time.Millisecond)
		if r.want(m, held, status.Current, fault.Temporary).Serving {
			r.Fatal("a placeholder counts as ready")
		}
	})
}

func TestExpiryIsAnnouncedOnceAndThePairStays(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		cert := r.CA.Leaf(pki.Valid(0, 1000*time.Second))
		cert.Secret().Publish(r.Dir)
		m := r.start()
		r.Pass(899 * time.Second)
		r.WantReported(status.Loaded)
		r.Pass(100 * time.Second)
		if warning := r.WantReported(status.Warned)[0].Warning; !strings.Contains(warning, "last tenth") {
			r.Fatal(warning)
		}
		r.Pass(time.Hour)
		r.WantReported(status.Expired)
		if s := r.want(m, cert, status.Current, fault.Expired); s.Serving || !s.Troubled() {
			r.Fatalf("an expired certificate passes: %+v", s)
		}
		r.deliver(m, r.CA.Leaf(pki.Expired).Secret())
		r.want(m, cert, status.Stale, fault.Expired)
	})
}

func TestOnlyContentIsNews(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		cert := r.CA.Leaf()
		cert.Secret().Publish(r.Dir)
		m := r.start()
		r.deliver(m, cert.Secret())
		pki.Check(os.Chmod(filepath.Join(r.Dir, "tls.key"), 0o600))
		r.Pass(time.Hour)
		r.WantReported(status.Loaded)

		junk := cert.Secret().With("tls.crt", []byte("junk"))
		r.deliver(m, junk)
		r.deliver(m, junk)
		r.Pass(time.Hour)
		r.WantReported(status.Rejected)
		r.deliver(m, cert.Secret())
		r.WantReported(status.Recovered)

		repaired := cert.Secret().With("tls.crt", pki.Bundle(r.CA, cert))
		r.deliver(m, repaired)
		r.deliver(m, repaired)
		r.WantReported(status.Warned)
		if s := r.want(m, cert, status.Current, ""); s.Rotations != 0 || s.Rejections[fault.Malformed] != 1 {
			r.Fatalf("got %+v", s)
		}
	})
}

func TestOrdinaryChangesAreRotations(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		first := r.CA.Leaf(pki.Names("a.test", "b.test"))
		first.Secret().Publish(r.Dir)
		m := r.start()
		r.Reported()

		sameKey := r.CA.Leaf(pki.Names("a.test", "b.test"), pki.Key(first.Key))
		r.deliver(m, sameKey.Secret())
		r.WantReported(status.Rotated)

		reissued := *sameKey
		reissued.Parent = r.CA.Parent.Intermediate("issuer", pki.Key(r.CA.Key))
		r.deliver(m, reissued.Secret())
		r.want(m, &reissued, status.Current, "")
		r.WantReported(status.Rotated)

		r.deliver(m, pki.NewCA("other").Intermediate("issuer").Leaf(pki.Names("a.test")).Secret())
		if warning := r.WantReported(status.Rotated, status.Warned)[1].Warning; !strings.HasSuffix(warning, "no longer covers b.test") {
			r.Fatal(warning)
		}
	})
}

func TestExpiredExtraIsOnlyAWarning(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		r.CA.Leaf().Secret().Publish(r.Dir)
		m, next := r.start(), r.CA.Leaf()
		r.deliver(m, next.Secret().With("tls.crt", pki.Bundle(next, r.CA, pki.NewCA("old", pki.Expired))))
		r.WantReported(status.Loaded, status.Rotated, status.Warned)
	})
}

func TestRewriteThatKeepsSizeAndTimeIsFound(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		padded := func(cert *pki.Cert) pki.Files {
			text := cert.ChainPEM()
			return cert.Secret().With("tls.crt", append(text, strings.Repeat("\n", 2000-len(text))...))
		}
		write := func(cert *pki.Cert) {
			padded(cert).Write(r.Dir)
			for _, name := range []string{"tls.crt", "tls.key"} {
				pki.Check(os.Chtimes(filepath.Join(r.Dir, name), time.Unix(1, 0), time.Unix(1, 0)))
			}
		}
		write(r.CA.Leaf())
		m, next := r.start(), r.CA.Leaf()
		write(next)
		r.Pass(rereadInterval + time.Second)
		r.want(m, next, status.Current, "")
	})
}

func TestFilesThatNeverRestAreUnstable(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		old, next := r.CA.Leaf(), r.CA.Leaf()
		old.Secret().Write(r.Dir)
		m := r.start()
		for i := range 30 {
			next.Secret().With("tls.crt", append(next.ChainPEM(), strings.Repeat("\n", i)...)).Write(r.Dir)
			wakeUp(m)
			r.Pass(timing.Settle / 2)
		}
		r.want(m, old, status.Stale, fault.Unstable)
		r.WantReported(status.Loaded, status.Rejected)
		r.Pass(timing.Settle)
		r.want(m, next, status.Current, "")
	})
}

func TestLastGoodOutlivesAChangeOfOptions(t *testing.T) {
	onFakeClock(t, func(r *rig) {
		cert := r.CA.Leaf()
		cert.Secret().Publish(r.Dir)
		old := r.start()
		r.deliver(old, pki.Files{})
		r.Reported()

		m := r.read(old, func(o *PairOptions) { o.PollInterval = time.Minute })
		if err := m.Single().Unusable(); err != nil {
			r.Fatal(err)
		}
		m.Start(nil)
		if s := r.want(m, cert, status.Stale, fault.Missing); s.Rejections[fault.Missing] != 1 {
			r.Fatalf("got %+v", s)
		}
		r.WantReported()

		fresh := r.read(nil).Single()
		if err, ok := errors.AsType[*StartError](fresh.Unusable()); !ok || err.Fault.Reason != fault.Missing {
			r.Fatalf("got %v", err)
		}
	})
}
