package caddytest

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"net/http"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A door is a Caddy in which one module judges peers: the verifier, the handler or the transport.
type door struct {
	*Caddy
	cas      volume
	module   string
	inJSON   bool
	pairDir  string
	upstream *backend
}

// admitted stands where a test wants no reason for a refusal.
const admitted = ""

func newDoor(t *testing.T, module string, files pki.Files) *door {
	pair, _ := issued(t)
	d := &door{Caddy: New(t), cas: newVolume(t, files), module: module, pairDir: pair.dir}
	if module == "transport" {
		d.upstream = newBackend(t).serve(backendCert(Root))
	}
	return d
}

func atEachDoor(t *testing.T, files pki.Files, test func(*testing.T, *door)) {
	for _, module := range []string{"verifier", "handler", "transport"} {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			test(t, newDoor(t, module, files))
		})
	}
}

func atEachDoorInEachSyntax(t *testing.T, files pki.Files, test func(*testing.T, *door)) {
	for _, syntax := range []string{"Caddyfile", "JSON"} {
		t.Run(syntax, func(t *testing.T) {
			t.Parallel()
			atEachDoor(t, files, func(t *testing.T, d *door) {
				d.inJSON = syntax == "JSON"
				test(t, d)
			})
		})
	}
}

// config takes the options as lines of a Caddyfile.
func (d *door) config(options ...string) string {
	if d.inJSON {
		return d.configInJSON(trustFields(d.cas.dir, options...))
	}
	directives := []string{mount(d.pairDir)}
	switch d.module {
	case "verifier":
		directives = append(directives, onlyVerifier(d.cas.dir, options...))
	case "handler":
		directives = append(directives, clientAuth("mode request"), block("tls_mount_verify", d.cas.dir, options...))
	default:
		directives = append(directives, proxy(d.upstream.URL, block("trust", d.cas.dir, options...), "keepalive off"))
	}
	return site(pki.Name, directives...)
}

// configInJSON does without the adapter, so that the names of the fields are tested too.
func (d *door) configInJSON(fields string) string {
	policy, handler := `{}`, `{"handler":"static_response"}`
	switch d.module {
	case "verifier":
		policy = `{"client_authentication":{"verifiers":[{"verifier":"mount",` + fields + `}]}}`
	case "handler":
		policy, handler = `{"client_authentication":{"mode":"request"}}`, `{"handler":"tls_mount_verify",`+fields+`}`
	default:
		handler = fmt.Sprintf(`{"handler":"reverse_proxy","upstreams":[{"dial":%q}],"transport":{"protocol":"mount","tls":{},"keep_alive":{"enabled":false},"trust":{%s}}}`,
			d.upstream.Listener.Addr(), fields)
	}
	stock := d.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q}]}}`, d.pairDir))
	return strings.NewReplacer(`[{}]`, "["+policy+"]", `{"handler":"static_response"}`, handler).Replace(stock)
}

// trustFields returns a path and lines of a Caddyfile as the fields of a JSON object.
func trustFields(path string, options ...string) string {
	fields := map[string]any{"path": path}
	for _, option := range options {
		switch words := strings.Fields(option); {
		case len(words) == 1:
			fields[words[0]] = true
		case words[0] == "peers", words[0] == "deny":
			fields[words[0]] = words[1:]
		default:
			fields[words[0]] = words[1]
		}
	}
	object := pki.Must(json.Marshal(fields))
	return string(object[1 : len(object)-1])
}

// deliver returns the trust mount's status once Caddy has read the files.
func (d *door) deliver(files pki.Files) Status {
	d.cas.put(files)
	return trustRow(d.Caddy, d.cas.dir)
}

func trustRow(c *Caddy, path string) Status {
	c.T.Helper()
	c.Recheck()
	return c.Await(path, "has a status", func(s Status) bool { return s.Role == "trust" && s.Path == path })
}

// want checks the verdict on a peer, and that a refusal is counted under its reason.
// A client tries each version of HTTP.
func (d *door) want(t *testing.T, who string, peer *pki.Cert, reason string) {
	t.Helper()
	versions, client := httpVersions, peer
	if d.module == "transport" {
		d.upstream.serve(peer)
		versions, client = versions[:1], nil
	}
	before := d.refusals(reason)
	for _, version := range versions {
		err := requestAs(t, d.Caddy, version, pki.Name, pki.Name, client)
		if reason == admitted && err != nil {
			t.Fatalf("%s is refused over HTTP%s: %v", who, version, err)
		}
		if reason != admitted && !d.isRefusal(err) {
			t.Fatalf("%s got %v over HTTP%s, want a refusal as %s", who, err, version, reason)
		}
	}
	if reason != admitted && d.refusals(reason) <= before {
		t.Fatalf("the refusal of %s is not counted as %s: %s", who, reason, d.Logged("refused a peer"))
	}
}

func (d *door) refusals(reason string) (count float64) {
	for name, value := range d.Metrics() {
		if strings.HasPrefix(name, "peer_refusals_total") && strings.Contains(name, fmt.Sprintf("reason=%q", reason)) {
			count += value
		}
	}
	return count
}

func (d *door) isRefusal(err error) bool {
	switch d.module {
	case "handler":
		return errors.Is(err, StatusError(http.StatusForbidden))
	case "transport":
		return errors.Is(err, StatusError(http.StatusBadGateway))
	}
	return isAlert(err)
}

// member issues a certificate that can be a client's or an upstream's.
func member(ca *pki.Cert, commonName string, options ...pki.Option) *pki.Cert {
	return ca.Leaf(append([]pki.Option{named(commonName), pki.Names("127.0.0.1")}, options...)...)
}

func inUnits(units ...string) pki.Option {
	return func(c *pki.Cert) { c.Subject.OrganizationalUnit = units }
}

func numbered(serial int64) pki.Option {
	return func(c *pki.Cert) { c.SerialNumber = big.NewInt(serial) }
}

func keyHash(cert *pki.Cert) []byte {
	hash := sha256.Sum256(cert.RawSubjectPublicKeyInfo)
	return hash[:]
}

func spkiPattern(cert *pki.Cert) string {
	return "spki:" + base64.StdEncoding.EncodeToString(keyHash(cert))
}
