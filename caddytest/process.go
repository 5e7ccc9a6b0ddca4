// Package caddytest runs real Caddy processes for tests and benchmarks. Each
// has its own data folder and addresses, and can reach nothing but loopback.
package caddytest

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// patience bounds every wait. It is no measure of speed.
var patience = 2 * time.Minute

const mainPackage = "github.com/certmount/caddy-certmount/caddytest/cmd/caddy"

var binary string

// Main builds Caddy once, with the race detector if the tests have it, and runs them.
func Main(m *testing.M) {
	flag.DurationVar(&patience, "patience", patience, "how long a test waits for a condition before it fails")
	dir := pki.Must(os.MkdirTemp("", "caddytest"))
	defer os.RemoveAll(dir)
	pki.Check(os.Chmod(dir, 0o755)) // one test runs it as another user
	binary = filepath.Join(dir, "caddy")
	flag.Parse()
	build := exec.Command("go", slices.Concat([]string{"build", fmt.Sprint("-race=", race), "-o", binary}, coverFlags(), []string{mainPackage})...)
	build.Stderr = os.Stderr
	pki.Check(build.Run())
	m.Run()
}

// A Caddy is one process, which can be started again after it has ended.
type Caddy struct {
	T testing.TB
	// Dir is its own folder, and Data that of its storage.
	Dir, Data string
	// Admin and Addr are addresses. A Caddyfile has Addr's port as {$PORT}.
	Admin, Addr, Port string
	// Globals go into the global options of each Caddyfile.
	Globals string
	Env     []string
	// Wrap may change the command before it runs.
	Wrap func(*exec.Cmd)
	// ProvokedPanic is the value of a panic that the test causes on purpose. The
	// plugin's log lines about its recovery from that panic do not fail the test.
	ProvokedPanic string
	// Escapes counts its tries to reach another host, such as an ACME CA.
	Escapes atomic.Int32

	process *os.Process
	ended   chan struct{}
}

// New returns a Caddy that is yet to start.
func New(t testing.TB) *Caddy {
	c := &Caddy{T: t, Dir: t.TempDir(), Admin: "127.0.0.1:" + FreePort(), Port: FreePort()}
	c.Data, c.Addr = filepath.Join(c.Dir, "data"), "127.0.0.1:"+c.Port
	deadEnd := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		c.Escapes.Add(1)
		w.WriteHeader(http.StatusForbidden)
	}))
	c.Env = []string{"HTTP_PROXY=" + deadEnd.URL, "HTTPS_PROXY=" + deadEnd.URL, "GORACE=atexit_sleep_ms=0"}
	t.Cleanup(func() {
		c.Kill()
		deadEnd.Close()
		log := c.withoutProvokedPanic(withoutCaddysOwnRace(c.Log()))
		start := max(0, len(log)-6000)
		if crash := regexp.MustCompile(`DATA RACE|panic`).FindStringIndex(log); crash != nil {
			start = crash[0]
			t.Error("Caddy raced or panicked")
		}
		if t.Failed() {
			t.Logf("from Caddy's log:\n%s", log[start:min(len(log), start+6000)])
		}
	})
	return c
}

// recoveredMessage is in the line that the plugin logs for a panic.
const recoveredMessage = `"msg":"recovered from a panic"`

// withoutProvokedPanic drops the lines that report the recovery from ProvokedPanic,
// and its text where the plugin gives it as the cause of a fault or a warning.
func (c *Caddy) withoutProvokedPanic(log string) string {
	if c.ProvokedPanic == "" {
		return log
	}
	for _, line := range c.Logged(recoveredMessage, c.ProvokedPanic) {
		log = strings.Replace(log, line, "", 1)
	}
	cause := "panic: " + c.ProvokedPanic
	for _, line := range c.Logged(cause) {
		log = strings.Replace(log, line, strings.ReplaceAll(line, cause, c.ProvokedPanic), 1)
	}
	return log
}

var raceReport = regexp.MustCompile(`(?s)WARNING: DATA RACE\n.*?\n==================`)

// withoutCaddysOwnRace drops the reports of two races within Caddy:
//
//   - If the HTTP app starts first and obtains a certificate, the event for that copies the
//     TLS app to get its module ID, while the TLS app is starting.
//   - If an HTTP/2 connection to an upstream ends, the transport closes a request's body while
//     it reads that body. Caddy's wrapper of the body counts the bytes with no lock.
func withoutCaddysOwnRace(log string) string {
	return raceReport.ReplaceAllStringFunc(log, func(report string) string {
		accesses, _, _ := strings.Cut(report, "\nGoroutine ")
		if strings.Contains(accesses, "caddytls.(*TLS).CaddyModule()") && strings.Contains(accesses, "caddytls.(*TLS).Start()") {
			return ""
		}
		if strings.Contains(accesses, "(*bodyNopCloserIfNotRead).Close()") && strings.Contains(accesses, "(*bodyNopCloserIfNotRead).Read()") {
			return ""
		}
		return report
	})
}

// Start runs a new Caddy on the sites of a Caddyfile, or on JSON from Config.
func Start(t testing.TB, config string) *Caddy {
	t.Helper()
	return New(t).Start(config)
}

// ports hands out a block of ports that no other test process uses.
var ports struct {
	sync.Mutex
	next int
	// claims has a listener on the first port of each block that was taken.
	claims []net.Listener
}

// FreePort stays below the ports that the system gives to clients. Two Caddys can
// listen on one port, so being free now is not enough beside another test run.
func FreePort() string {
	const first, blockSize = 12000, 200
	ports.Lock()
	defer ports.Unlock()
	for ports.next = max(ports.next, first); ports.next < 32000; ports.next++ {
		port := fmt.Sprint(ports.next)
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		switch claims := ports.next%blockSize == 0; {
		case claims && err != nil:
			ports.next += blockSize - 1
		case claims:
			ports.claims = append(ports.claims, listener)
		case err == nil:
			pki.Check(listener.Close())
			ports.next++
			return port
		}
	}
	panic("no port is left")
}

// Command returns the command line of Caddy with these arguments.
func (c *Caddy) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Dir = c.Dir
	cmd.Env = append([]string{
		"HOME=" + c.Dir, "XDG_CONFIG_HOME=" + c.Dir, "XDG_DATA_HOME=" + c.Data, "CADDY_ADMIN=" + c.Admin, "PORT=" + c.Port,
	}, c.Env...)
	if *coverDir != "" {
		cmd.Env = append(cmd.Env, "GOCOVERDIR="+*coverDir)
	}
	if c.Wrap != nil {
		c.Wrap(cmd)
	}
	return cmd
}

// Run runs a command to its end, and returns what it printed.
func (c *Caddy) Run(args ...string) (output string, ok bool) {
	ctx, cancel := context.WithTimeout(c.T.Context(), patience)
	defer cancel()
	out, err := c.Command(ctx, args...).CombinedOutput()
	return string(out), err == nil
}

func isJSON(config string) bool { return strings.HasPrefix(config, `{"`) }

func (c *Caddy) complete(config string) string {
	if isJSON(config) {
		return config
	}
	return "{\ndefault_bind 127.0.0.1\nauto_https disable_redirects\nskip_install_trust\npersist_config off\n" + c.Globals + "\n}\n" + config + "\n"
}

// ConfigFile writes a config and returns its path.
func (c *Caddy) ConfigFile(config string) string {
	name := "test.caddyfile"
	if isJSON(config) {
		name = "test.json"
	}
	pki.Files{name: []byte(c.complete(config))}.Write(c.Dir)
	return filepath.Join(c.Dir, name)
}

// Start returns when the config has started.
func (c *Caddy) Start(config string) *Caddy {
	c.T.Helper()
	if err := c.TryStart(config); err != nil {
		c.T.Fatal(err)
	}
	return c
}

// TryStart returns Caddy's last words if it does not start.
func (c *Caddy) TryStart(config string) error {
	const ready = "serving initial configuration"
	log := pki.Must(os.OpenFile(filepath.Join(c.Dir, "log"), os.O_CREATE|os.O_RDWR|os.O_APPEND, 0o600))
	defer log.Close()
	before := len(c.Log())
	cmd := c.Command(context.Background(), "run", "--config", c.ConfigFile(config))
	cmd.Stdout, cmd.Stderr, cmd.Env = log, log, append(cmd.Env, "END_WITH_STDIN=1")
	pki.Must(cmd.StdinPipe())
	if err := cmd.Start(); err != nil {
		return err
	}
	ended := make(chan struct{})
	c.process, c.ended = cmd.Process, ended
	go func() {
		defer close(ended)
		_ = cmd.Wait() // tests kill it
	}()

	var err error
	Eventually(c.T, "Caddy starts or ends", func() bool {
		select {
		case <-ended:
			lines := strings.Split(strings.TrimSpace(c.Log()), "\n")
			err = errors.New(lines[len(lines)-1])
			return true
		default:
			end := make([]byte, 1<<16)
			n, _ := log.ReadAt(end, max(int64(before), pki.Must(log.Stat()).Size()-int64(len(end))))
			return bytes.Contains(end[:n], []byte(ready))
		}
	})
	return err
}

// Ended reports whether the process has ended.
func (c *Caddy) Ended() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

// Kill ends the process with SIGKILL.
func (c *Caddy) Kill() {
	if *coverDir != "" {
		c.signal(syscall.SIGUSR2) // it exits as abruptly, but writes its counters
	}
	c.signal(syscall.SIGKILL)
}

// Stop ends the process with SIGTERM.
func (c *Caddy) Stop() { c.signal(syscall.SIGTERM) }

func (c *Caddy) signal(signal os.Signal) {
	if c.process == nil {
		return
	}
	_ = c.process.Signal(signal) // it may have ended
	select {
	case <-c.ended:
	case <-time.After(patience):
		c.T.Errorf("Caddy did not end on %v", signal)
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := 200 * time.Microsecond; !condition(); pause = min(2*pause, 10*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
		time.Sleep(pause)
	}
}

// Load is a steady stream of attempts, of which none may fail.
type Load struct {
	t     testing.TB
	done  atomic.Int64
	ended atomic.Bool
	group sync.WaitGroup
}

// Hammer runs each attempt in a loop of its own until Stop, or the test's end.
func Hammer(t testing.TB, attempts ...func() error) *Load {
	l := &Load{t: t}
	for _, attempt := range attempts {
		l.group.Go(func() {
			for !l.ended.Load() {
				if err := attempt(); err != nil {
					t.Errorf("under load: %v", err)
					l.ended.Store(true)
				}
				l.done.Add(1)
			}
		})
	}
	t.Cleanup(func() { l.Stop() })
	return l
}

// Pause waits for n more attempts.
func (l *Load) Pause(n int64) {
	l.t.Helper()
	target := l.done.Load() + n
	Eventually(l.t, "the load goes on", func() bool { return l.done.Load() >= target || l.ended.Load() })
}

// Stop returns the number of attempts.
func (l *Load) Stop() int64 {
	l.ended.Store(true)
	l.group.Wait()
	return l.done.Load()
}
