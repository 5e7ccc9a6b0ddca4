package caddytest

import "testing"

func TestDeadFUSEDaemonIsBlamedOnTheFileSystem(t *testing.T) {
	t.Parallel()
	v, cert := newFUSEVolume(t), Issuer.Leaf()
	cert.Secret().Write(v.source)
	c := Start(t, app(v.dir, "poll_interval 20ms"))
	v.killed.Store(true)
	wantText(t, c.AwaitState(v.dir, "stale", "unreadable").Error, "check the file system")
	c.WantServed(cert)
	v.killed.Store(false)
	c.AwaitState(v.dir, "current", "")
}
