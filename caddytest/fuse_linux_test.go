package caddytest

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A fuseVolume shows the directory source at dir, and can hang as a dead
// network volume does. Tests write to source and give Caddy dir.
type fuseVolume struct {
	fuse.RawFileSystem
	t           testing.TB
	source, dir string

	mu      sync.Mutex
	revived chan struct{} // nil while it is healthy
	left    int           // calls that it still answers
	blocked int
	// killed has it answer as the kernel does for a daemon that has died.
	killed atomic.Bool
}

// newFUSEVolume skips the test where nothing can be mounted.
func newFUSEVolume(t testing.TB) *fuseVolume {
	v := &fuseVolume{t: t, source: t.TempDir(), dir: t.TempDir()}
	uncached := new(time.Duration)
	v.RawFileSystem = fs.NewNodeFS(pki.Must(fs.NewLoopbackRoot(v.source)), &fs.Options{EntryTimeout: uncached, AttrTimeout: uncached})

	// A child that inherited the device would keep the volume hung for good if the test died.
	syscall.ForkLock.RLock()
	server, err := fuse.NewServer(v, v.dir, &fuse.MountOptions{DirectMountStrict: true})
	for _, fd := range pki.Must(filepath.Glob("/proc/self/fd/*")) {
		if target, _ := os.Readlink(fd); target == "/dev/fuse" {
			syscall.CloseOnExec(pki.Must(strconv.Atoi(filepath.Base(fd))))
		}
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		t.Skipf("no FUSE to be had: %v", err)
	}
	go server.Serve()
	t.Cleanup(func() {
		if err := syscall.Unmount(v.dir, syscall.MNT_FORCE|syscall.MNT_DETACH); err != nil {
			t.Errorf("unmounting: %v", err)
		}
	})
	pki.Check(server.WaitMount())
	return v
}

// hangAfter lets so many more calls through. Call it after Caddy has started,
// so that the volume revives before Caddy is killed.
func (v *fuseVolume) hangAfter(calls int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.revived, v.left, v.blocked = make(chan struct{}), calls, 0
	v.t.Cleanup(v.revive)
}

func (v *fuseVolume) revive() {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.revived != nil {
		close(v.revived)
		v.revived = nil
	}
}

// blockedCalls counts since the volume last began to hang.
func (v *fuseVolume) blockedCalls() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.blocked
}

func (v *fuseVolume) gate() {
	v.mu.Lock()
	revived := v.revived
	if v.left--; revived == nil || v.left >= 0 {
		v.mu.Unlock()
		return
	}
	v.blocked++
	v.mu.Unlock()
	<-revived
}

// With nothing cached, every system call that takes a path comes through one of these.

func (v *fuseVolume) Lookup(cancel <-chan struct{}, in *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	v.gate()
	if v.killed.Load() {
		return fuse.Status(syscall.ENOTCONN)
	}
	return v.RawFileSystem.Lookup(cancel, in, name, out)
}

func (v *fuseVolume) GetAttr(cancel <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	v.gate()
	return v.RawFileSystem.GetAttr(cancel, in, out)
}

func (v *fuseVolume) OpenDir(cancel <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	v.gate()
	return v.RawFileSystem.OpenDir(cancel, in, out)
}
