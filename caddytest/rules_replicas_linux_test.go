package caddytest

import (
	"net/http"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// replicaMount is the same path for all replicas, as in pods, so they share stored
// values. Yet it leads each to files of its own, in the directory tls of Caddy.Dir.
const replicaMount = "/proc/self/cwd/tls"

// replicasOnOneStorage returns two Caddys that are yet to start, with cert at replicaMount.
func replicasOnOneStorage(t *testing.T, cert *pki.Cert) (a, b *Caddy) {
	a, b = publicCaddy(t), publicCaddy(t)
	b.Data = a.Data
	cert.Secret().Publish(a.Dir + "/tls")
	cert.Secret().Publish(b.Dir + "/tls")
	return a, b
}

func TestReloadOfALaggingReplicaUndoesNoRenewal(t *testing.T) {
	t.Parallel()
	first, renewed := Issuer.Leaf(), Issuer.Leaf()
	ahead, lagging := replicasOnOneStorage(t, first)
	config := app(replicaMount, "persist")
	awaitStored(ahead.Start(config), first)
	awaitRemembered(ahead, first)
	// The witness is stored after whatever the lagging replica writes for a load.
	witness, cert := issued(t, pki.Names("witness.test"))
	laggingConfig := config + site("witness.test", mount(witness.dir))
	awaitRemembered(lagging.Start(laggingConfig), cert)

	renewed.Secret().Publish(ahead.Dir + "/tls")
	ahead.Recheck()
	awaitStored(ahead, renewed)
	awaitRemembered(ahead, renewed)

	for range 3 {
		lagging.Load(laggingConfig)
		awaitRemembered(lagging, upload(lagging, witness.dir, leafFor("witness.test")))
	}
	lagging.Stop()
	ahead.Kill()

	junk.Publish(ahead.Dir + "/tls")
	ahead.Start(config).WantServed(renewed)
	awaitRemembered(ahead, renewed)
}

func TestAcceptActsOnOneReplica(t *testing.T) {
	t.Parallel()
	first, next := Issuer.Leaf(), fromOwnCA(pki.Name)
	a, b := replicasOnOneStorage(t, first)
	awaitRemembered(a.Start(app(replicaMount)), first)
	b.Start(app(replicaMount))

	next.Secret().Publish(a.Dir + "/tls")
	acceptByCommand.wantSuccess(t, a, replicaMount, next)
	wantAccepted(t, a, pki.Name, next)
	acceptByCommand.wantFailure(t, b, replicaMount, http.StatusConflict) // its files have not arrived yet

	next.Secret().Publish(b.Dir + "/tls")
	wantRow(t, b, replicaMount, guardedRow("untrusted"))
	b.WantServed(first)
	acceptByCommand.wantSuccess(t, b, replicaMount, next)
	wantAccepted(t, b, pki.Name, next)
}
