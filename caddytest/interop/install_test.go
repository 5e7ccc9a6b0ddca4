//go:build interop

package interop

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

const module = "github.com/certmount/caddy-certmount"

// publish commits the checkout, as it is now, to a new repository with that tag.
func publish(t *testing.T, tag string) string {
	git := need(t, "git", "git")
	git.run("init", "--quiet")
	git.args = []string{"-c", "user.name=Test", "-c", "user.email=test@example.com", "--work-tree", pki.Must(filepath.Abs("../.."))}
	git.run("add", "--all")
	git.run("commit", "--quiet", "--message", tag)
	git.run("tag", tag)
	return git.dir
}

// find returns the first group of a pattern in a file of the checkout.
func find(t *testing.T, name, pattern string) string {
	match := regexp.MustCompile(pattern).FindSubmatch(pki.Must(os.ReadFile("../../" + name)))
	if match == nil {
		t.Fatalf("%s has no %s", name, pattern)
	}
	return string(match[1])
}

func TestInstallAsTheREADMESays(t *testing.T) {
	const tag, host = "v0.99.0", "app.example.com"
	xcaddy := find(t, "Makefile", `(?m)^XCADDY := (\S+)$`)
	args := find(t, "README.md", `(?m)^xcaddy (build --with `+regexp.QuoteMeta(module)+`)(?: +#.*)?$`)
	goEnv := func(name string) string {
		return strings.TrimSpace(string(pki.Must(exec.Command("go", "env", name).Output())))
	}

	build := exec.CommandContext(t.Context(), "go", append([]string{"run", xcaddy}, strings.Fields(args)...)...)
	build.Dir = t.TempDir()
	build.Env = append(os.Environ(),
		// Go asks git for the module, and git can reach only the local repository.
		"GOPRIVATE=github.com/certmount", "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+publish(t, tag)+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module,
		// The made-up release stays out of the user's module cache, which supplies the rest.
		"GOMODCACHE="+t.TempDir(), "GOFLAGS=-modcacherw "+goEnv("GOFLAGS"),
		"GOPROXY=file://"+goEnv("GOMODCACHE")+"/cache/download,"+goEnv("GOPROXY"),
	)
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("xcaddy %s: %v\n%s", args, err, out)
	}

	dir, c := t.TempDir(), caddytest.New(t)
	c.Wrap = func(cmd *exec.Cmd) { cmd.Path = filepath.Join(build.Dir, "caddy") }
	first, second := caddytest.Issuer.Leaf(pki.Names(host)), caddytest.Issuer.Leaf(pki.Names(host))
	first.Secret().Publish(dir)
	c.Start(host + ":{$PORT} {\ntls_mount " + dir + "\n}").WantServed(first)
	second.Secret().Publish(dir)
	c.AwaitServed(second)

	out, ok := c.Run("certmount", "status", "--json")
	var status struct{ Version string }
	if err := json.Unmarshal([]byte(out), &status); err != nil || !ok {
		t.Fatalf("status: %v\n%s", err, out)
	}
	if status.Version != tag {
		t.Errorf("status gives the version %q, want %q", status.Version, tag)
	}
}
