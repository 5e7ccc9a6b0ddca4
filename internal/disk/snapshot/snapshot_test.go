//go:build unix

package snapshot

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestSwapInMidReadMixesNoGenerations(t *testing.T) {
	for name, sub := range map[string]string{"own ..data": "", "ancestor's ..data": "tenant/"} {
		for _, deleted := range []bool{true, false} {
			dir := t.TempDir()
			generation := func(content string) pki.Files {
				return pki.Files{sub + "a": []byte(content), sub + "b": []byte(content)}
			}
			generation("old").Publish(dir)
			swap, tidy := generation("new").Stage(dir)
			s := Take(nil, filepath.Join(dir, sub), func(s *Snapshot) {
				s.Read("a", 99)
				if swap != nil {
					swap()
					if deleted {
						tidy()
					}
					swap = nil
				}
				s.Read("b", 99)
			})
			if a, b := s.File("a"), s.File("b"); !s.Atomic() || a.Data == nil || string(a.Data) != string(b.Data) {
				t.Errorf("%s, old one deleted %t: read %+v and %+v", name, deleted, a, b)
			}
		}
	}
}

func TestWriteInMidRead(t *testing.T) {
	for writes, want := range map[int]string{1: "xx", attempts: ""} {
		dir, content := t.TempDir(), "x"
		pki.Files{"a": []byte(content)}.Write(dir)
		s := Take(nil, dir, func(s *Snapshot) {
			s.Read("a", 99)
			if len(content) <= writes {
				content += "x"
				pki.Files{"a": []byte(content)}.Write(dir)
			}
		})
		if f := s.File("a"); string(f.Data) != want || want == "" && f.Fault.Reason != fault.Unstable {
			t.Errorf("after %d writes: got %+v", writes, f)
		}
	}
}

func TestOnlyRegularFilesWithinTheLimitAreRead(t *testing.T) {
	dir := t.TempDir()
	pki.Files{"fits": make([]byte, 1<<20), "huge": nil, "directory/x": nil}.Write(dir)
	pki.Check(os.Truncate(dir+"/huge", 1<<36)) // sparse; reading it would show
	pki.Check(syscall.Mkfifo(dir+"/pipe", 0o600))
	pki.Check(os.Symlink("/dev/zero", dir+"/device"))
	pki.Check(os.Symlink("loop", dir+"/loop"))
	pki.Check(os.Symlink("nowhere", dir+"/dangling"))
	for name, want := range map[string]fault.Reason{
		"fits": "", "huge": fault.TooLarge, "dangling": fault.Missing,
		"directory": fault.Unreadable, "pipe": fault.Unreadable, "device": fault.Unreadable, "loop": fault.Unreadable,
	} {
		f := Take(nil, dir, func(s *Snapshot) { s.Read(name, 1<<20) }).File(name)
		if want == "" && len(f.Data) != 1<<20 || want != "" && (f.Fault == nil || f.Fault.Reason != want) {
			t.Errorf("%s: got %+v, want %q", name, f.Fault, want)
		}
	}
}

func mountTableOf(t *testing.T, mountinfo string) *mountTable {
	t.Helper()
	dir := t.TempDir()
	pki.Check(os.Mkdir(filepath.Join(dir, "self"), 0o700))
	pki.Check(os.WriteFile(filepath.Join(dir, "self", "mountinfo"), []byte(mountinfo), 0o600))
	return newMountTable(pki.Must(pki.Must(procfs.NewFS(dir)).GetMounts()), nil)
}

func TestMountsThatNeverUpdate(t *testing.T) {
	table := mountTableOf(t, `1 0 0:1 / / rw - overlay overlay rw
2 1 0:2 / /etc/whole ro - tmpfs tmpfs rw
3 1 0:2 /..2026_01_02_03_04_05.123456789/tls.crt /etc/sub/tls.crt ro - tmpfs tmpfs rw
4 1 0:2 /..2026_01_02_03_04_05.123456789/tls.key//deleted /etc/sub/tls.key ro - tmpfs tmpfs rw
5 1 0:2 /..2026_01_02_03_04_05.123456789/tenant /etc/my\040dir ro - tmpfs tmpfs rw
6 1 8:1 /srv/cert.pem /etc/single/cert.pem ro - ext4 /dev/sda1 rw
7 1 8:1 /srv/certs /etc/bound ro - ext4 /dev/sda1 rw
`)
	for path, want := range map[string]string{
		"/etc/sub/tls.crt":     "/etc/sub/tls.crt is a subPath",
		"/etc/sub/tls.key":     "/etc/sub/tls.key is a subPath",
		"/etc/my dir/tls.crt":  "/etc/my dir is a subPath",
		"/etc/single/cert.pem": "/etc/single/cert.pem is a single-file",
		"/etc/whole/..2026_01_02_03_04_05.123456789/tls.crt": "",
		"/etc/bound/tls.crt": "",
		"/etc/plain/tls.crt": "",
	} {
		if got := table.warning(path); !strings.HasPrefix(got, want) || (got == "") != (want == "") {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
}

func TestPollShowsANewGeneration(t *testing.T) {
	for name, sub := range map[string]string{"own ..data": "", "ancestor's ..data": "tenant/"} {
		t.Run(name, func(t *testing.T) {
			dir, files := t.TempDir(), pki.Files{sub + "a": []byte("a"), sub + "b": []byte("b")}
			files.Publish(dir)
			records := Take(nil, filepath.Join(dir, sub), func(s *Snapshot) {
				s.Read("a", 99)
				s.Read("b", 99)
			}).Records()
			if records.Changed(nil) {
				t.Fatalf("got %d records, changed: %t", len(records), records.Changed(nil))
			}
			files.Publish(dir)
			if !records.Changed(nil) {
				t.Fatal("the new generation does not show")
			}
		})
	}
}
