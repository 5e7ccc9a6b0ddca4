package caddytest

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// unprivileged keeps Caddy from running as root, who can read anything.
func unprivileged(t *testing.T, c *Caddy, dir string) {
	if os.Geteuid() != 0 {
		return
	}
	const nobody = 65534
	for _, dir := range []string{filepath.Dir(c.Dir), c.Dir, dir} {
		must(t, os.Chmod(dir, 0o777))
	}
	c.Wrap = func(cmd *exec.Cmd) {
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
}

func TestFilesBecomeReadableLater(t *testing.T) {
	t.Parallel()
	v, old := issued(t)
	c := New(t)
	unprivileged(t, c, v.dir)
	c.Start(app(v.dir, eventsOnly))

	next := Issuer.Leaf()
	swap, tidy := next.Secret().Stage(v.dir)
	must(t, os.Chmod(v.dir+"/..data_tmp/tls.key", 0))
	swap()
	tidy()
	wantText(t, c.AwaitState(v.dir, "stale", "unreadable").Error, "tls.key", "permission denied")
	c.WantServed(old)
	must(t, os.Chmod(v.dir+"/tls.key", 0o644))
	c.AwaitServed(next)
}

func TestPollingTakesOverFromEvents(t *testing.T) {
	t.Parallel()
	for _, limit := range []string{"max_inotify_instances", "max_inotify_watches"} {
		t.Run(limit, func(t *testing.T) {
			v, _ := issued(t)
			c := New(t)
			c.LimitInotify(limit, 0)
			c.Start(app(v.dir, "poll_interval 50ms"))
			c.AwaitServed(v.rotate())
			c.AwaitServed(v.rotate())
			if lines := c.Logged(`"warn"`, "polling will find changes"); len(lines) != 1 {
				t.Fatalf("got the warnings %q", lines)
			}
		})
	}
}

func TestSingleFileBindMountIsWarnedOf(t *testing.T) {
	t.Parallel()
	source, dir, cert := t.TempDir(), t.TempDir(), Issuer.Leaf()
	cert.Secret().Write(source)
	cert.Secret().Write(dir)
	c := New(t)
	c.InNamespace("mount --bind " + source + "/tls.crt " + dir + "/tls.crt")
	c.Start(app(dir)).AwaitLog(`"warn"`, dir+"/tls.crt is a single-file bind mount")
}

func TestNamedPipeDelaysNothing(t *testing.T) {
	t.Parallel()
	dir, cert := t.TempDir(), Issuer.Leaf(pki.Names("pipe.test"))
	cert.Secret().Write(dir)
	v, _ := issued(t)
	c := Start(t, app(v.dir)+site("pipe.test", mount(dir)))
	must(t, os.Remove(dir+"/tls.key"))
	must(t, syscall.Mkfifo(dir+"/tls.key", 0o600))
	c.AwaitState(dir, "stale", "unreadable")
	c.AwaitServed(v.rotate(), cert)
	c.Stop()
	wantText(t, c.Log(), "shutdown complete")
}
