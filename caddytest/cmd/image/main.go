// Command image packs static Caddy binaries, one for each architecture, into an
// OCI image layout. It needs no container engine and no base image, and the same
// files give the same digest.
//
//	image -cas BUNDLE -version VERSION -out DIR BINARY...
package main

import (
	"archive/tar"
	"bytes"
	"crypto/x509"
	"debug/buildinfo"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// user is both the user and the group, as in examples/kubernetes.
const user = 65532

// names make an import into a node the image that examples/kubernetes asks for.
var names = map[string]string{
	"io.containerd.image.name":          "docker.io/library/caddy-certmount:latest",
	"org.opencontainers.image.ref.name": "latest",
}

func main() {
	log.SetFlags(0)
	cas := flag.String("cas", "", "the PEM `file` that becomes the image's system CAs")
	version := flag.String("version", "", "the plugin's version, for a label")
	out := flag.String("out", "", "the `folder` of the layout")
	flag.Parse()
	if *cas == "" || *out == "" || flag.NArg() == 0 {
		log.Fatal("usage: image -cas BUNDLE -version VERSION -out DIR BINARY...")
	}
	if err := write(*out, *cas, *version, flag.Args()); err != nil {
		log.Fatal(err)
	}
}

// write makes a layout whose one entry is the index of all architectures.
func write(out, casPath, version string, binaries []string) error {
	cas, err := os.ReadFile(casPath)
	if err != nil {
		return err
	}
	if !x509.NewCertPool().AppendCertsFromPEM(cas) {
		return fmt.Errorf("%s holds no certificate", casPath)
	}
	var index v1.ImageIndex = empty.Index
	for _, path := range binaries {
		binary, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		platform, err := platformOf(binary)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		image, err := newImage(platform, version, rootFiles(binary, cas))
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: platform}})
	}
	folder, err := layout.Write(out, empty.Index)
	if err != nil {
		return err
	}
	return folder.AppendIndex(index, layout.WithAnnotations(names))
}

func platformOf(binary []byte) (*v1.Platform, error) {
	info, err := buildinfo.Read(bytes.NewReader(binary))
	if err != nil {
		return nil, err
	}
	settings := map[string]string{}
	for _, setting := range info.Settings {
		settings[setting.Key] = setting.Value
	}
	if settings["GOOS"] != "linux" || settings["CGO_ENABLED"] != "0" {
		return nil, errors.New("the image has no C library, so build with GOOS=linux and CGO_ENABLED=0")
	}
	return &v1.Platform{OS: "linux", Architecture: settings["GOARCH"]}, nil
}

// A file is a folder if its name ends in a slash.
type file struct {
	name    string
	mode    int64
	owner   int
	content []byte
}

// rootFiles has Caddy's paths from its official image.
func rootFiles(binary, cas []byte) []file {
	return []file{
		{name: "config/", mode: 0o755, owner: user},
		{name: "data/", mode: 0o755, owner: user},
		{name: "etc/", mode: 0o755},
		{name: "etc/caddy/", mode: 0o755},
		{name: "etc/group", mode: 0o644, content: fmt.Appendf(nil, "root:x:0:\ncaddy:x:%d:\n", user)},
		{name: "etc/passwd", mode: 0o644, content: fmt.Appendf(nil, "root:x:0:0::/:\ncaddy:x:%d:%[1]d::/data:\n", user)},
		{name: "etc/ssl/", mode: 0o755},
		{name: "etc/ssl/certs/", mode: 0o755},
		{name: "etc/ssl/certs/ca-certificates.crt", mode: 0o644, content: cas},
		{name: "srv/", mode: 0o755},
		{name: "tmp/", mode: 0o1777},
		{name: "usr/", mode: 0o755},
		{name: "usr/bin/", mode: 0o755},
		{name: "usr/bin/caddy", mode: 0o755, content: binary},
	}
}

func newLayer(files []file) (v1.Layer, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, f := range files {
		header := &tar.Header{Name: f.name, Mode: f.mode, Uid: f.owner, Gid: f.owner, Size: int64(len(f.content))}
		if err := w.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := w.Write(f.content); err != nil {
			return nil, err
		}
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
}

func newImage(platform *v1.Platform, version string, files []file) (v1.Image, error) {
	layer, err := newLayer(files)
	if err != nil {
		return nil, err
	}
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err = mutate.ConfigFile(image, &v1.ConfigFile{
		OS:           platform.OS,
		Architecture: platform.Architecture,
		Created:      v1.Time{Time: time.Unix(0, 0).UTC()},
		RootFS:       v1.RootFS{Type: "layers"},
		Config: v1.Config{
			// A number, since kubelet cannot check runAsNonRoot against a name.
			User:       fmt.Sprintf("%d:%[1]d", user),
			Env:        []string{"PATH=/usr/bin", "XDG_CONFIG_HOME=/config", "XDG_DATA_HOME=/data"},
			Cmd:        []string{"caddy", "run", "--config", "/etc/caddy/Caddyfile"},
			WorkingDir: "/srv",
			Labels: map[string]string{
				"org.opencontainers.image.source":   "https://github.com/certmount/caddy-certmount",
				"org.opencontainers.image.version":  version,
				"org.opencontainers.image.licenses": "Apache-2.0",
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}
