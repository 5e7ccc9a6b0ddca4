package caddytest

import (
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func manualPages() []string {
	return slices.Concat(pki.Must(filepath.Glob("../docs/*.md")), pki.Must(filepath.Glob("../*.md")))
}

// TestGettingStarted runs each sh block of the tutorial. If a text block follows, the
// commands must print that text.
func TestGettingStarted(t *testing.T) {
	t.Parallel()
	c := New(t)
	// The harness looks for panics in the file named log.
	page := strings.NewReplacer("8443", c.Port, "caddy.log", "log").Replace(read("../docs/getting-started.md"))
	steps := regexp.MustCompile("(?s)```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?").FindAllStringSubmatch(page, -1)
	if len(steps) < 3 || !strings.Contains(steps[0][1], "make build") || !strings.Contains(steps[len(steps)-1][1], "caddy stop") {
		t.Fatal("the tutorial must start with the build and end with the clean-up, which the harness does instead")
	}
	t.Cleanup(func() { stopBackgroundCaddy(c) })

	for _, step := range steps[1 : len(steps)-1] {
		script, want := step[1], step[2]
		if want == "" {
			if out, err := runScript(c, script); err != nil {
				t.Fatalf("%s: %v\n%s", script, err, out)
			}
			continue
		}
		// A reader types more slowly than files settle, so these commands are repeated.
		var last string
		Eventually(t, script+"prints\n"+want, func() bool {
			out, _ := runScript(c, script) // some are meant to fail
			if out != last {
				t.Logf("%s%s", script, out)
				last = out
			}
			return matchesExcerpt(out, want)
		})
	}
	if c.Escapes.Load() > 0 {
		t.Error("Caddy tried to reach another host")
	}
}

// runScript runs shell commands in Caddy's folder and environment, with caddy on the PATH.
func runScript(c *Caddy, script string) (string, error) {
	cmd := exec.CommandContext(c.T.Context(), "sh", "-ec", script)
	cmd.Dir = c.Dir
	cmd.Env = c.Command(c.T.Context()).Env
	cmd.Env = append(cmd.Env, "NO_PROXY=localhost", "PATH="+filepath.Dir(binary)+":"+os.Getenv("PATH"))
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// stopBackgroundCaddy ends the process that caddy start has logged.
func stopBackgroundCaddy(c *Caddy) {
	started := regexp.MustCompile(`started Caddy \(pid=(\d+)\)`).FindStringSubmatch(c.Log())
	if started == nil {
		return
	}
	process := pki.Must(os.FindProcess(pki.Must(strconv.Atoi(started[1]))))
	if err := process.Kill(); err != nil {
		c.T.Errorf("Caddy had ended by itself: %v", err)
	}
}

// matchesExcerpt reports whether an output has an excerpt, in which "…" stands for any text.
// It ignores how lines are wrapped and columns are padded.
func matchesExcerpt(output, excerpt string) bool {
	squeeze := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	rest := squeeze(output)
	for part := range strings.SplitSeq(excerpt, "…") {
		var found bool
		if _, rest, found = strings.Cut(rest, squeeze(part)); !found {
			return false
		}
	}
	return true
}

func TestLinksOfTheManual(t *testing.T) {
	t.Parallel()
	for _, page := range manualPages() {
		for _, match := range regexp.MustCompile(`\]\(([^)\s]+)\)`).FindAllStringSubmatch(read(page), -1) {
			link := pki.Must(url.Parse(match[1]))
			if link.IsAbs() {
				continue
			}
			target := page
			if link.Path != "" {
				target = filepath.Join(filepath.Dir(page), link.Path)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s links to %s: %v", page, link, err)
			} else if link.Fragment != "" && !slices.Contains(anchors(read(target)), link.Fragment) {
				t.Errorf("%s links to %s, which has no such heading", page, link)
			}
		}
	}
}

// anchors returns the names that GitHub gives to the headings of a page.
func anchors(page string) (names []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		name := punctuation.ReplaceAllString(strings.ToLower(heading[1]), "")
		names = append(names, strings.ReplaceAll(name, " ", "-"))
	}
	return names
}
