package caddytest

import (
	"bytes"
	"crypto/x509"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A peerVerdict has no reason if the peer is accepted.
type peerVerdict struct{ Module, Path, Reason string }

// explainedPeer asks the admin API about a chain.
func explainedPeer(c *Caddy, chain []byte) []peerVerdict {
	c.T.Helper()
	code, body := c.Call(http.MethodPost, "/certmount/explain", string(chain))
	if code != http.StatusOK {
		c.T.Fatalf("explaining a peer: %d %s", code, body)
	}
	var answer struct{ Verdicts []peerVerdict }
	pki.Check(json.Unmarshal([]byte(body), &answer))
	return answer.Verdicts
}

func TestExplainPeer(t *testing.T) {
	t.Parallel()
	ca, backends, id := pki.NewCA("clients"), pki.NewCA("backends"), pki.Names("a.ops.test")
	revoked := ca.Leaf(id)
	clientCAs, backendCAs := published(t, trust(ca).With("ca.crl", ca.CRL(1, revoked))), published(t, trust(backends))
	pair, _ := mounted(t, pki.Name)
	c := Start(t, site(pki.Name, pair, clientAuth(block("verifier mount", clientCAs, "peers *.ops.test")),
		block("tls_mount_verify /admin/*", clientCAs), proxy("/api/* "+newBackend(t).serve(backendCert(backends)).URL, block("trust", backendCAs))))

	for name, test := range map[string]struct {
		peer                         *pki.Cert
		verifier, transport, handler string
	}{
		"a client":            {ca.Leaf(id), "", "untrusted", ""},
		"via an intermediate": {ca.Intermediate("team").Leaf(id), "", "untrusted", ""},
		"an upstream":         {backendCert(backends), "untrusted", "", "untrusted"},
		"another name":        {ca.Leaf(), "wrong_name", "untrusted", ""},
		"revoked":             {revoked, "revoked", "untrusted", "revoked"},
		"expired":             {ca.Leaf(id, pki.Expired), "expired", "expired", "expired"},
		"for servers only":    {ca.Leaf(id, pki.Usage(x509.ExtKeyUsageServerAuth)), "wrong_usage", "untrusted", "wrong_usage"},
	} {
		t.Run(name, func(t *testing.T) {
			before := c.Metrics()
			want := []peerVerdict{{"verifier", clientCAs, test.verifier}, {"transport", backendCAs, test.transport}, {"handler", clientCAs, test.handler}}
			if got := explainedPeer(c, test.peer.ChainPEM()); !slices.Equal(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
			pki.Files{"peer.pem": test.peer.ChainPEM()}.Write(c.Dir)
			wantOutput(t, c, test.transport == "" || test.handler == "", []string{"explain", "--peer", "peer.pem"}, "serial "+serialOf(test.peer), clientCAs+": "+test.verifier)
			if len(c.Logged("refused a peer", `"serial":"`+serialOf(test.peer)+`"`)) > 0 || !maps.Equal(c.Metrics(), before) {
				t.Error("the question was logged or counted as a refusal")
			}
			if err := Request(c.Addr, TLS(pki.Name, test.peer)); (err == nil) != (test.verifier == "") {
				t.Errorf("the real client got %v", err)
			}
		})
	}
}

func TestExplainPeerSendsAndShowsNoKey(t *testing.T) {
	t.Parallel()
	peer := Issuer.Leaf()
	chain, key := peer.ChainPEM(), peer.KeyPEM()
	for name, test := range map[string]struct{ file, sent []byte }{
		"after the chain":  {pki.Join(chain, key), chain},
		"before the chain": {pki.Join(key, chain), chain},
		"cut short":        {pki.Join(chain, key[:150]), chain},
		"encrypted":        {pki.Join(chain, pki.PEM("ENCRYPTED PRIVATE KEY", peer.KeyDER())), chain},
		"in a keystore":    {keystore(peer, ""), chain},
		"as a certificate": {pki.PEM("CERTIFICATE", peer.KeyDER()), nil},
		"alone":            {key, nil},
	} {
		t.Run(name, func(t *testing.T) {
			bodies := make(chan []byte, 1)
			admin := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				bodies <- pki.Must(io.ReadAll(r.Body))
				_, _ = io.WriteString(w, `{"accepted":true}`)
			}))
			c := New(t)
			pki.Files{"peer": test.file}.Write(c.Dir)
			out := wantExit(t, c, test.sent != nil, "explain", "--peer", "peer", "--address", admin.Listener.Addr().String())
			admin.Close()
			close(bodies)
			if sent := <-bodies; !bytes.Equal(sent, test.sent) {
				t.Errorf("sent %s, want %s", sent, test.sent)
			}
			if test.sent == nil {
				wantText(t, out, "Error: peer: ")
			}
			if strings.Contains(out, string(key[95:115])) {
				t.Errorf("the key is shown: %s", out)
			}
		})
	}
}
