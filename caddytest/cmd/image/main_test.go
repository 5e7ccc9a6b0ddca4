package main

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// program builds a stand-in for Caddy.
func program(t *testing.T, env ...string) string {
	dir := t.TempDir()
	pki.Files{"main.go": []byte("package main\nfunc main() {}\n")}.Write(dir)
	build := exec.CommandContext(t.Context(), "go", "build", "-trimpath", "-o", "program", "main.go")
	build.Dir, build.Env = dir, slices.Concat(os.Environ(), []string{"GOOS=linux", "CGO_ENABLED=0"}, env)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return filepath.Join(dir, "program")
}

func bundle(t *testing.T) string {
	dir := t.TempDir()
	pki.Files{"ca.crt": pki.Bundle(pki.NewCA("root"))}.Write(dir)
	return filepath.Join(dir, "ca.crt")
}

// pack returns the one entry of a new layout.
func pack(t *testing.T, cas string, binaries ...string) v1.ImageIndex {
	out := t.TempDir()
	pki.Check(write(out, cas, "v1.2.3", binaries))
	top := pki.Must(layout.ImageIndexFromPath(out))
	entries := pki.Must(top.IndexManifest()).Manifests
	if len(entries) != 1 {
		t.Fatalf("the layout has %d entries, and crane pushes it as it is only with one", len(entries))
	}
	return pki.Must(top.ImageIndex(entries[0].Digest))
}

func unpack(image v1.Image) map[string]file {
	archive := pki.Must(pki.Must(image.Layers())[0].Uncompressed())
	defer archive.Close()
	files := map[string]file{}
	for r := tar.NewReader(archive); ; {
		header, err := r.Next()
		if err == io.EOF {
			return files
		}
		pki.Check(err)
		files[header.Name] = file{mode: header.Mode, owner: header.Uid, content: pki.Must(io.ReadAll(r))}
	}
}

func TestImageHasEachArchitecture(t *testing.T) {
	cas, arches := bundle(t), []string{"amd64", "arm64"}
	binaries := []string{program(t, "GOARCH=amd64"), program(t, "GOARCH=arm64")}
	index := pack(t, cas, binaries...)
	if err := validate.Index(index); err != nil {
		t.Fatal(err)
	}
	if first, second := pki.Must(index.Digest()), pki.Must(pack(t, cas, binaries...).Digest()); first != second {
		t.Errorf("the same files gave %s and %s", first, second)
	}
	for i, arch := range arches {
		t.Run(arch, func(t *testing.T) {
			entry := pki.Must(index.IndexManifest()).Manifests[i]
			if got := entry.Platform.String(); got != "linux/"+arch {
				t.Errorf("the platform is %s", got)
			}
			image := pki.Must(index.Image(entry.Digest))
			if got := pki.Must(image.ConfigFile()).Config.User; got != "65532:65532" {
				t.Errorf("the user is %q", got)
			}
			files := unpack(image)
			for name, source := range map[string]string{"usr/bin/caddy": binaries[i], "etc/ssl/certs/ca-certificates.crt": cas} {
				if !bytes.Equal(files[name].content, pki.Must(os.ReadFile(source))) {
					t.Errorf("%s is not %s", name, source)
				}
			}
			for name, f := range files {
				writable := f.owner == user && f.mode&0o200 != 0 || f.mode&0o002 != 0
				if want := name == "config/" || name == "data/" || name == "tmp/"; writable != want {
					t.Errorf("the user can write %s: %t, want %t", name, writable, want)
				}
			}
		})
	}
}

func TestRefusesWhatWouldNotWork(t *testing.T) {
	cas, static := bundle(t), program(t)
	for _, row := range []struct{ name, cas, binary, want string }{
		{"no CAs", static, static, "holds no certificate"},
		{"no program", cas, cas, "unrecognized file format"},
		{"cgo", cas, program(t, "CGO_ENABLED=1"), "CGO_ENABLED=0"},
	} {
		t.Run(row.name, func(t *testing.T) {
			err := write(t.TempDir(), row.cas, "", []string{row.binary})
			if err == nil || !strings.Contains(err.Error(), row.want) {
				t.Errorf("got %v, want %q", err, row.want)
			}
		})
	}
}
