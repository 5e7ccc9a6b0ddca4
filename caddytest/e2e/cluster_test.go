//go:build e2e

package e2e

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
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

// A cluster is a namespace of the cluster that KUBECONFIG names.
type cluster struct {
	*testing.T
	namespace string
	pods      []*pod
}

type pod struct{ name, addr string }

func newCluster(t *testing.T) *cluster {
	if os.Getenv("IMAGE") == "" {
		t.Fatal("IMAGE must name the image; make e2e builds it and sets that")
	}
	c := &cluster{T: t, namespace: "certmount-e2e-" + strings.ToLower(rand.Text()[:8])}
	c.kubectl(nil, "create", "namespace", c.namespace)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.try(nil, "describe", "pods"))
			t.Log(c.try(nil, "logs", "--selector=app=caddy", "--tail=40"))
		}
		c.kubectl(nil, "delete", "namespace", c.namespace, "--timeout=3m")
	})
	return c
}

func (c *cluster) try(input []byte, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, "kubectl", append([]string{"--namespace", c.namespace}, args...)...)
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = bytes.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w: %s", args, err, &stderr)
	}
	return string(out), err
}

func (c *cluster) kubectl(input []byte, args ...string) string {
	c.Helper()
	out, err := c.try(input, args...)
	if err != nil {
		c.Fatal(err)
	}
	return out
}

// kustomization returns a folder that has the example with the components, and
// with the one that COMPONENT names.
func (c *cluster) kustomization(components ...string) string {
	dir := pki.Must(filepath.EvalSymlinks(c.TempDir()))
	relative := func(path string) string { return pki.Must(filepath.Rel(dir, pki.Must(filepath.Abs(path)))) }
	if component := os.Getenv("COMPONENT"); component != "" {
		components = append(components, component)
	}
	for i, component := range components {
		components[i] = relative(component)
	}
	// Kustomize's images field wants the tag or digest apart from the name.
	image := fmt.Sprintf("- {op: replace, path: /spec/template/spec/containers/0/image, value: %q}", os.Getenv("IMAGE"))
	pki.Files{"kustomization.yaml": fmt.Appendf(nil, "resources: [%q]\ncomponents: [%s]\npatches: [{target: {kind: Deployment}, patch: %q}]\n",
		relative("../../examples/kubernetes"), strings.Join(components, ","), image)}.Write(dir)
	return dir
}

// deploy applies the example, and returns when two new replicas run.
func (c *cluster) deploy(components ...string) {
	c.kubectl(nil, "delete", "deployment/caddy", "--ignore-not-found", "--cascade=foreground")
	c.kubectl(nil, "apply", "--kustomize", c.kustomization(components...))

	var names []string
	c.await("two replicas run", func() bool {
		names = strings.Fields(c.kubectl(nil, "get", "pods", "--field-selector=status.phase=Running", "--output=name"))
		return len(names) == 2
	})
	c.pods = []*pod{{name: names[0]}, {name: names[1]}}
	for _, p := range c.pods {
		c.forward(p)
	}
}

// forward opens a tunnel to the pod's present container.
func (c *cluster) forward(p *pod) {
	var log string
	c.await(p.name+" serves", func() bool {
		log, _ = c.try(nil, "logs", p.name)
		return strings.Contains(log, "serving initial configuration")
	})
	_, chosen, _ := strings.Cut(regexp.MustCompile(`"actual_address":"[^"]*:\d+`).FindString(log), "]:")
	port := caddytest.FreePort()
	cmd := exec.CommandContext(c.Context(), "kubectl", "--namespace", c.namespace, "port-forward", "--address=127.0.0.1", p.name, port+":"+cmp.Or(chosen, "8443"))
	out := bufio.NewReader(pki.Must(cmd.StdoutPipe()))
	pki.Check(cmd.Start())
	if _, err := out.ReadString('\n'); err != nil {
		c.Fatalf("forwarding to %s: %v", p.name, cmd.Wait())
	}
	go func() {
		_, _ = io.Copy(io.Discard, out)
		_ = cmd.Wait() // it ends with the test
	}()
	p.addr = "127.0.0.1:" + port
}

// await outlasts kubelet's sync period.
func (c *cluster) await(what string, condition func() bool) {
	c.Helper()
	for deadline := time.Now().Add(4 * time.Minute); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (c *cluster) setSecret(name string, files pki.Files) {
	c.kubectl(fmt.Appendf(nil, `{"apiVersion":"v1","kind":"Secret","metadata":{"name":%q},"data":%s}`, name, pki.Must(json.Marshal(files))), "apply", "--filename=-")
}

func (c *cluster) setConfigMap(name, key string, text []byte) {
	c.kubectl(fmt.Appendf(nil, `{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":%q},"data":{%q:%q}}`, name, key, text), "apply", "--filename=-")
}

// nudge has kubelet deliver Secrets and ConfigMaps now.
func (c *cluster) nudge() {
	c.kubectl(nil, "annotate", "pods", "--all", "--overwrite", "nudge="+rand.Text())
}

func (c *cluster) awaitStatus(path, what string, condition func(caddytest.Status) bool) {
	c.Helper()
	for _, p := range c.pods {
		c.await(p.name+": "+path+" "+what, func() bool {
			out, _ := c.try(nil, "exec", p.name, "--", "caddy", "certmount", "status", "--json", "--path", path) // stale fails
			return out != "" && condition(caddytest.ParseStatuses(out)[0])
		})
	}
}

// awaitState waits for the mount of the example.
func (c *cluster) awaitState(state, reason string) {
	c.Helper()
	c.awaitStatus("/etc/tls", "is "+state, func(s caddytest.Status) bool { return s.State == state && s.Reason == reason })
}

// field lists a field of both pods' containers.
func (c *cluster) field(name string) string {
	return c.kubectl(nil, "get", "pods", "--output=jsonpath={.items[*].status.containerStatuses[0]."+name+"}")
}

// request reads to the end before it closes, since a reset ends the tunnel.
func (p *pod) request(config *tls.Config) (*x509.Certificate, error) {
	conn, err := tls.Dial("tcp", p.addr, config)
	if err != nil {
		return nil, err
	}
	defer conn.NetConn().Close()
	pki.Check(conn.SetDeadline(time.Now().Add(time.Minute)))
	_, _ = fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", config.ServerName) // reading tells
	answer, err := io.ReadAll(conn)
	if err == nil && !bytes.HasPrefix(answer, []byte("HTTP/1.1 200")) {
		err = fmt.Errorf("the answer is %.40q", answer)
	}
	return conn.ConnectionState().PeerCertificates[0], err
}

// awaitServed returns how long each replica took.
func (c *cluster) awaitServed(cert *pki.Cert) (took []time.Duration) {
	c.Helper()
	start := time.Now()
	waiting := map[*pod]bool{c.pods[0]: true, c.pods[1]: true}
	c.await(fmt.Sprintf("serial %x is served", cert.SerialNumber), func() bool {
		for p := range waiting {
			if shown, err := p.request(caddytest.TLS(cert.DNSNames[0], nil)); err == nil && shown.Equal(cert.Certificate) {
				took = append(took, time.Since(start).Round(10*time.Millisecond))
				delete(waiting, p)
			}
		}
		return len(waiting) == 0
	})
	return took
}

// load keeps requests going to both replicas.
func (c *cluster) load(name string, client *pki.Cert) *caddytest.Load {
	attempt := func(p *pod) func() error {
		addr := *p
		return func() error {
			time.Sleep(10 * time.Millisecond) // a pace, not a wait
			_, err := addr.request(caddytest.TLS(name, client))
			return err
		}
	}
	return caddytest.Hammer(c.T, attempt(c.pods[0]), attempt(c.pods[1]))
}
