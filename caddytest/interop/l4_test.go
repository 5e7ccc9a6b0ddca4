//go:build interop

package interop

import (
	"crypto/tls"
	"debug/buildinfo"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const (
	l4Module, l4Version = "github.com/mholt/caddy-l4", "v0.1.2"

	l4Sums = l4Module + " " + l4Version + " h1:23rhxVar8F5Sl7sYKDgEReI1yT//+e8J7EtMwO2yJpU=\n" +
		l4Module + " " + l4Version + "/go.mod h1:GTPu5/ptOkOhsH2DJKk+MxTqViSCLA+j8YL4wcpmmOs=\n"
)

// buildWithL4 builds the tests' Caddy with caddy-l4. Only a copy of go.mod requires
// it, so it moves no version in the workspace, and the build cache still applies.
func buildWithL4(t *testing.T) string {
	dir, module := t.TempDir(), pki.Must(filepath.Abs(".."))
	pki.Files{
		"go.mod":       fmt.Appendf(nil, "%s\nrequire %s %s\n", read("../go.mod"), l4Module, l4Version),
		"go.sum":       []byte(read("../go.sum") + l4Sums),
		"l4.go":        fmt.Appendf(nil, "package main\nimport _ %q\n", l4Module),
		"overlay.json": fmt.Appendf(nil, `{"Replace": {%q: %q}}`, module+"/cmd/caddy/l4.go", dir+"/l4.go"),
	}.Write(dir)
	build := exec.CommandContext(t.Context(), "go", "build", "-mod=mod", "-modfile", dir+"/go.mod", "-overlay", dir+"/overlay.json", "-o", dir+"/caddy", "./cmd/caddy")
	build.Dir, build.Env = module, append(os.Environ(), "GOWORK=off")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building Caddy with caddy-l4: %v\n%s", err, out)
	}
	return dir + "/caddy"
}

func caddyVersion(binary string) string {
	for _, module := range pki.Must(buildinfo.ReadFile(binary)).Deps {
		if module.Path == "github.com/caddyserver/caddy/v2" {
			return module.Version
		}
	}
	panic(binary + " is no Caddy")
}

// echoServer stands in for the plain service behind the proxy.
func echoServer(t *testing.T) string {
	listener := pki.Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn) // the client tells
			}()
		}
	}()
	return listener.Addr().String()
}

func echo(conn net.Conn) error {
	const line = "a1 NOOP\r\n"
	pki.Check(conn.SetDeadline(time.Now().Add(2 * time.Minute)))
	if _, err := io.WriteString(conn, line); err != nil {
		return err
	}
	answer := make([]byte, len(line))
	if _, err := io.ReadFull(conn, answer); err != nil {
		return err
	}
	if string(answer) != line {
		return fmt.Errorf("the answer is %q", answer)
	}
	return nil
}

func TestRecipeForCaddyL4(t *testing.T) {
	const host = "app.example.com"
	binary := buildWithL4(t)
	if got, want := caddyVersion(binary), caddyVersion(caddytest.New(t).Command(t.Context()).Path); got != want {
		t.Fatalf("caddy-l4 moved Caddy from %s to %s", want, got)
	}
	_, section, _ := strings.Cut(read("../../docs/recipes.md"), "## caddy-l4\n")
	blocks := regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(section, 2)

	for format, recipe := range map[string]string{"JSON": blocks[0][1], "Caddyfile": blocks[1][1]} {
		t.Run(format, func(t *testing.T) {
			dir, c := t.TempDir(), caddytest.New(t)
			c.Wrap = func(cmd *exec.Cmd) { cmd.Path = binary }
			rotate := func() *pki.Cert {
				cert := caddytest.Issuer.Leaf(pki.Names(host))
				cert.Secret().Publish(dir)
				return cert
			}
			config := strings.NewReplacer("/etc/tls", dir, ":993", c.Addr, "127.0.0.1:143", echoServer(t)).Replace(recipe)
			if globals, sites, found := strings.Cut(config, "\n}\n"); found {
				c.Globals, config = "https_port "+caddytest.FreePort()+strings.TrimPrefix(globals, "{"), sites
			}
			cert := rotate()
			c.Start(config).WantServed(cert)

			open := pki.Must(tls.Dial("tcp", c.Addr, caddytest.TLS(host, nil)))
			defer open.Close()
			load := caddytest.Hammer(t, c.Handshakes(host), func() error { return echo(open) }, func() error {
				conn, err := tls.Dial("tcp", c.Addr, caddytest.TLS(host, nil))
				if err != nil {
					return err
				}
				defer conn.Close()
				return echo(conn)
			})
			for range 3 {
				cert = rotate()
				c.AwaitServed(cert)
				load.Pause(20)
			}
			caddytest.Issuer.Leaf(pki.Names(host), pki.Expired).Secret().Publish(dir)
			c.AwaitState(dir, "stale", "expired")
			c.WantServed(cert)
			load.Stop()
			if err := echo(open); err != nil {
				t.Errorf("the connection from before the rotations: %v", err)
			}

			c.Load(config)
			c.WantServed(cert)
			c.AwaitServed(rotate())
			if escapes := c.Escapes.Load(); escapes > 0 {
				t.Errorf("Caddy tried %d times to reach another host", escapes)
			}
		})
	}
}
