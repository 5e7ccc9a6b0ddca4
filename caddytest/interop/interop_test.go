//go:build interop

// Package interop drives real programs against a real Caddy. Everything runs on
// loopback, and each program keeps its state in the test's own folders.
package interop

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestMain(m *testing.M) { caddytest.Main(m) }

// A program is run in a folder of its own, which is also its home.
type program struct {
	t         *testing.T
	path, dir string
	env, args []string // for every run
}

// need fails the test if a program is missing.
func need(t *testing.T, name, debianPackage string) program {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		t.Fatalf("%s is missing; install the package %s", name, debianPackage)
	}
	return program{t: t, path: path, dir: t.TempDir()}
}

func (p program) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, p.path, append(p.args[:len(p.args):len(p.args)], args...)...)
	cmd.Dir, cmd.WaitDelay = p.dir, time.Second
	cmd.Env = append([]string{"HOME=" + p.dir, "PATH=" + os.Getenv("PATH")}, p.env...)
	return cmd
}

// run returns the program's standard output.
func (p program) run(args ...string) string {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.t.Context(), 2*time.Minute)
	defer cancel()
	var complaints bytes.Buffer
	cmd := p.command(ctx, args...)
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	if err != nil {
		p.t.Fatalf("%s %q: %v\n%s%s", p.path, args, err, out, &complaints)
	}
	return string(out)
}

func firstCertificate(path string) *x509.Certificate {
	block, _ := pem.Decode(pki.Must(os.ReadFile(path)))
	return pki.Must(x509.ParseCertificate(block.Bytes))
}

// served makes a fresh handshake that verifies the name.
func served(c *caddytest.Caddy, roots *x509.CertPool, name string) (*x509.Certificate, error) {
	state, err := caddytest.Handshake(c.Addr, &tls.Config{ServerName: name, RootCAs: roots})
	if err != nil {
		return nil, err
	}
	return state.PeerCertificates[0], nil
}

// awaitFile waits until the first certificate of a file is served, and returns it.
func awaitFile(c *caddytest.Caddy, roots *x509.CertPool, path string) *x509.Certificate {
	c.T.Helper()
	want := firstCertificate(path)
	caddytest.Eventually(c.T, path+" is served", func() bool {
		got, _ := served(c, roots, want.DNSNames[0])
		return want.Equal(got)
	})
	return want
}

// hammer fails the test if a handshake for one of the names fails.
func hammer(c *caddytest.Caddy, roots *x509.CertPool, names ...string) *caddytest.Load {
	return caddytest.Hammer(c.T, func() error {
		for _, name := range names {
			if _, err := served(c, roots, name); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		return nil
	})
}

func read(path string) string { return string(pki.Must(os.ReadFile(path))) }
