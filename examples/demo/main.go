// Command demo starts a Caddy that has the plugin, and sends it traffic. It then delivers a
// renewal, several wrong certificates and a deliberate change of CA, and prints what a client sees
// after each.
//
// Usage: demo <path of caddy>
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const caddyfile = `{
	default_bind 127.0.0.1
	auto_https off
	persist_config off
}

app.test:%d {
	tls_mount %q
	respond "Hello"
}
`

type demo struct {
	caddy, dir, mount string
	admin, site       *net.TCPAddr
	// Clients trust both CAs. Caddy's system roots hold only ca, which therefore plays the part of a
	// public CA.
	ca, privateCA *pki.Cert
}

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: demo <path of caddy>")
		os.Exit(2)
	}
	if err := run(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, "The demo failed:", err)
		os.Exit(1)
	}
}

func run(caddy string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	d := demo{caddy: pki.Must(filepath.Abs(caddy)), dir: pki.Must(os.MkdirTemp("", "demo"))}
	defer os.RemoveAll(d.dir)
	d.ca, d.privateCA = pki.NewCA("Demo CA"), pki.NewCA("Private CA")
	d.mount = filepath.Join(d.dir, "tls")
	d.admin, d.site = freeAddresses()

	first := d.ca.Leaf()
	first.Secret().Publish(d.mount)
	pki.Files{"Caddyfile": fmt.Appendf(nil, caddyfile, d.site.Port, d.mount), "system.crt": pki.Bundle(d.ca)}.Write(d.dir)
	var log strings.Builder
	server := d.command(ctx, "run")
	server.Stderr = &log
	if err := server.Start(); err != nil {
		return err
	}
	err := d.play(ctx, first)
	cancel()
	_ = server.Wait() // it was killed
	if err != nil {
		return fmt.Errorf("%w\nCaddy's log:\n%s", err, &log)
	}
	return nil
}

func (d demo) play(ctx context.Context, served *pki.Cert) error {
	fmt.Printf("Caddy starts on %s with: tls_mount %s\n", d.site, d.mount)
	if err := d.await(ctx, served); err != nil {
		return err
	}
	endTraffic := d.traffic()
	defer endTraffic() //nolint:errcheck // the error is checked below, if all else went well

	renewed, other := d.ca.Leaf(), d.ca.Leaf()
	for _, step := range []struct {
		story  string
		cert   *pki.Cert
		key    []byte
		reason string
	}{
		{"The Secret is renewed", renewed, renewed.KeyPEM(), ""},
		{"A certificate arrives with the wrong key", other, renewed.KeyPEM(), "key_mismatch"},
		{"An expired certificate arrives", d.ca.Leaf(pki.Expired, pki.Key(other.Key)), other.KeyPEM(), "expired"},
		{"A certificate for another host arrives", d.ca.Leaf(pki.Names("other.test"), pki.Key(other.Key)), other.KeyPEM(), "lost_name"},
		{"The Secret is fixed", other, other.KeyPEM(), ""},
	} {
		fmt.Printf("\n%s: serial %x is on disk.\n", step.story, step.cert.SerialNumber)
		step.cert.Secret().With("tls.key", step.key).Publish(d.mount)
		if step.reason == "" {
			served = step.cert
		} else if err := d.showStatus(ctx, step.reason); err != nil {
			return err
		}
		if err := d.await(ctx, served); err != nil {
			return err
		}
	}
	if err := d.changeCA(ctx, served); err != nil {
		return err
	}
	requests, err := endTraffic()
	if err == nil {
		fmt.Printf("\n%d requests ran alongside, each on a new, verified connection. None failed.\n", requests)
	}
	return err
}

// changeCA makes a change that is intended, but that Caddy cannot tell from a mistake.
func (d demo) changeCA(ctx context.Context, served *pki.Cert) error {
	if runtime.GOOS == "darwin" || runtime.GOOS == "windows" {
		return nil // they ignore SSL_CERT_FILE, so the demo cannot pose as a public CA
	}
	next := d.privateCA.Leaf()
	fmt.Printf("\nThe site moves to a private CA, on purpose: serial %x is on disk.\n", next.SerialNumber)
	next.Secret().Publish(d.mount)
	if err := d.showStatus(ctx, "untrusted"); err != nil {
		return err
	}
	if err := d.await(ctx, served); err != nil {
		return err
	}

	fmt.Println("\nThe operator confirms that the change is intended.")
	output, err := d.command(ctx, "certmount", "accept", "--path", d.mount).Output()
	show("caddy certmount accept --path "+d.mount, output)
	if err != nil {
		return fmt.Errorf("accept: %w", err)
	}
	return d.await(ctx, next)
}

// request returns the serial that a new client is shown.
func (d demo) request() (int64, error) {
	client := http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		TLSClientConfig:   &tls.Config{ServerName: pki.Name, RootCAs: pki.Pool(d.ca, d.privateCA)},
	}}
	resp, err := client.Get("https://" + d.site.String())
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return 0, errors.New(resp.Status)
	}
	return resp.TLS.PeerCertificates[0].SerialNumber.Int64(), nil
}

func (d demo) await(ctx context.Context, cert *pki.Cert) error {
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		serial, err := d.request()
		if serial == cert.SerialNumber.Int64() {
			fmt.Printf("  A client sees serial %x, after %v.\n", serial, time.Since(start).Round(100*time.Microsecond))
			return nil
		}
		if ctx.Err() != nil {
			return errors.Join(fmt.Errorf("a client sees serial %x, and not %x", serial, cert.SerialNumber), err)
		}
	}
}

func (d demo) showStatus(ctx context.Context, reason string) error {
	for ctx.Err() == nil {
		table, _ := d.command(ctx, "certmount", "status").Output() // it fails while a mount is stale
		if strings.Contains(string(table), "("+reason+")") {
			show("caddy certmount status", table)
			return nil
		}
	}
	return fmt.Errorf("the status never showed %s", reason)
}

func show(command string, output []byte) {
	fmt.Println("  $", command)
	for line := range strings.Lines(string(output)) {
		fmt.Print("  ", line)
	}
}

func (d demo) traffic() (end func() (requests int, err error)) {
	var (
		requests int
		err      error
		group    sync.WaitGroup
	)
	ctx, cancel := context.WithCancel(context.Background())
	group.Go(func() {
		for ; err == nil && ctx.Err() == nil; requests++ {
			_, err = d.request()
		}
	})
	return func() (int, error) {
		cancel()
		group.Wait()
		return requests, err
	}
}

func (d demo) command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, d.caddy, args...)
	cmd.Dir = d.dir
	cmd.Env = append(os.Environ(), "XDG_DATA_HOME="+d.dir, "XDG_CONFIG_HOME="+d.dir, "CADDY_ADMIN="+d.admin.String())
	cmd.Env = append(cmd.Env, "SSL_CERT_FILE="+filepath.Join(d.dir, "system.crt"))
	return cmd
}

func freeAddresses() (a, b *net.TCPAddr) {
	first, second := pki.Must(net.Listen("tcp", "127.0.0.1:0")), pki.Must(net.Listen("tcp", "127.0.0.1:0"))
	pki.Check(errors.Join(first.Close(), second.Close()))
	return first.Addr().(*net.TCPAddr), second.Addr().(*net.TCPAddr)
}
