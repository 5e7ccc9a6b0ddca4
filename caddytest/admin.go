package caddytest

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// Each load replaces the admin server, so connections to it are not kept.
var adminClient = &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}

// Call makes a request to the admin API.
func (c *Caddy) Call(method, route, body string) (code int, answer string) {
	c.T.Helper()
	req := pki.Must(http.NewRequest(method, "http://"+c.Admin+route, strings.NewReader(body)))
	req.Header.Set("Cache-Control", "must-revalidate") // load also what has not changed
	req.Header.Set("Content-Type", "application/json")
	if route == "/load" && !isJSON(body) {
		req.Header.Set("Content-Type", "text/caddyfile")
	}
	var (
		resp *http.Response
		err  error
	)
	// The admin server that a load replaced resets what it had not accepted yet.
	for range 5 {
		req.Body = pki.Must(req.GetBody())
		if resp, err = adminClient.Do(req); err == nil {
			defer resp.Body.Close()
			return resp.StatusCode, string(pki.Must(io.ReadAll(resp.Body)))
		}
	}
	c.T.Errorf("%s %s: %v", method, route, err)
	return 0, ""
}

func (c *Caddy) get(route string) string {
	c.T.Helper()
	code, answer := c.Call(http.MethodGet, route, "")
	if code != http.StatusOK {
		c.T.Fatalf("GET %s: %d %s", route, code, answer)
	}
	return answer
}

// TryLoad loads a config, also if it has not changed. When it returns, new
// connections reach only the config that runs.
func (c *Caddy) TryLoad(config string) (err error) {
	c.T.Helper()
	c.withOldListenersClosed(func() { err = c.post(config) })
	return err
}

// post returns as soon as Caddy has answered a load.
func (c *Caddy) post(config string) error {
	c.T.Helper()
	// A warning of the adapter comes first, and makes the code 200 regardless.
	if code, answer := c.Call(http.MethodPost, "/load", c.complete(config)); code != http.StatusOK || strings.Contains(answer, `{"error":`) {
		return fmt.Errorf("%d %s", code, answer)
	}
	return nil
}

// Load is TryLoad for a config that must load.
func (c *Caddy) Load(config string) {
	c.T.Helper()
	if err := c.TryLoad(config); err != nil {
		c.T.Fatal(err)
	}
}

// FailLoad loads the sites with one more, whose port is taken. So the config
// is provisioned whole, and fails as it starts.
func (c *Caddy) FailLoad(sites string) {
	c.T.Helper()
	taken := pki.Must(net.Listen("tcp", "127.0.0.1:"+FreePort()))
	defer taken.Close()
	if err := c.TryLoad(sites + "\nhttp://" + taken.Addr().String() + " {\n}"); err == nil || !strings.Contains(err.Error(), "address already in use") {
		c.T.Fatalf("the load was to fail on a port, and gave: %v", err)
	}
}

// Config returns a JSON config with one HTTPS server and this TLS app.
func (c *Caddy) Config(tlsApp string) string {
	return `{"admin":{"config":{"persist":false}},"apps":{"tls":` + tlsApp + `,"http":{"servers":{"s":{"listen":["` + c.Addr +
		`"],"automatic_https":{"disable":true},"tls_connection_policies":[{}],"routes":[{"handle":[{"handler":"static_response"}]}]}}}}}`
}

// A Status spells out the public JSON, apart from the type that writes it.
type Status struct {
	Path, Role, File, State, Reason, Error string
	Since                                  time.Time
	Serving                                bool
	Warnings                               []string
	Served                                 *Summary
	OnDisk                                 *Summary `json:"on_disk"`
}

// A Summary is a certificate, or trust.
type Summary struct {
	Serial, SHA256, Issuer string
	Names                  []string
	NotAfter               time.Time `json:"not_after"`
	CAs                    []Summary
	CRLs                   []struct{ Number string }
}

// ParseStatuses reads an answer of the routes, or the output of --json.
func ParseStatuses(text string) []Status {
	var list struct{ Mounts []Status }
	pki.Check(json.NewDecoder(strings.NewReader(text[max(0, strings.Index(text, "{")):])).Decode(&list))
	return list.Mounts
}

// Statuses lists the mounts with a path, or with "" all.
func (c *Caddy) Statuses(path string) []Status {
	c.T.Helper()
	code, answer := c.Call(http.MethodGet, "/certmount/status?path="+url.QueryEscape(path), "")
	if code == http.StatusNotFound {
		return nil
	}
	return ParseStatuses(answer)
}

// Await waits until a mount of the path meets a condition.
func (c *Caddy) Await(path, what string, condition func(Status) bool) (s Status) {
	c.T.Helper()
	Eventually(c.T, path+" "+what, func() bool {
		statuses := c.Statuses(path)
		i := slices.IndexFunc(statuses, condition)
		if i >= 0 {
			s = statuses[i]
		}
		return i >= 0
	})
	return s
}

// AwaitState waits until a mount is in a state for a reason.
func (c *Caddy) AwaitState(path, state, reason string) Status {
	c.T.Helper()
	return c.Await(path, "is "+state+" "+reason, func(s Status) bool { return s.State == state && s.Reason == reason })
}

// Recheck returns when Caddy has read and validated the files of all mounts.
func (c *Caddy) Recheck() []Status {
	c.T.Helper()
	_, answer := c.Call(http.MethodPost, "/certmount/reload", "")
	return ParseStatuses(answer)
}

// Metrics returns the plugin's series, without the prefix of their names.
func (c *Caddy) Metrics() map[string]float64 {
	c.T.Helper()
	series := make(map[string]float64)
	for _, match := range regexp.MustCompile(`(?m)^caddy_certmount_(.*) (\S+)$`).FindAllStringSubmatch(c.get("/metrics"), -1) {
		series[match[1]] = pki.Must(strconv.ParseFloat(match[2], 64))
	}
	return series
}

// Cached counts the cache's entries for a name.
func (c *Caddy) Cached(name string) int {
	c.T.Helper()
	return pki.Must(strconv.Atoi(strings.TrimSpace(c.get("/test/cache?name=" + name))))
}

// Log returns all that the process has printed, in all its runs.
func (c *Caddy) Log() string {
	log, _ := os.ReadFile(filepath.Join(c.Dir, "log")) // it may never have started
	return string(log)
}

// Logged returns the plugin's lines that have all the words.
func (c *Caddy) Logged(words ...string) (lines []string) {
	for line := range strings.Lines(c.Log()) {
		if strings.Contains(line, `"logger":"certmount"`) && !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(line, word) }) {
			lines = append(lines, line)
		}
	}
	return lines
}

// AwaitLog waits for a line that has all the words.
func (c *Caddy) AwaitLog(words ...string) {
	c.T.Helper()
	Eventually(c.T, fmt.Sprintf("%q is logged", words), func() bool { return len(c.Logged(words...)) > 0 })
}
