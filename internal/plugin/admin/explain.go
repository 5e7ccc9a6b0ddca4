package admin

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
	"github.com/certmount/caddy-certmount/internal/plugin/mtls"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A NameAnswer is the response to GET /certmount/explain, and the output of explain --json.
type NameAnswer struct {
	Name string `json:"name"`
	// Works is set if there is at least one TLS server, and the name works on every server.
	Works   bool                 `json:"works"`
	Servers []status.Explanation `json:"servers"`
}

// A PeerAnswer is the response to POST /certmount/explain, and the output of explain --peer
// --json.
type PeerAnswer struct {
	Peer *status.Summary `json:"peer"`
	// Patterns are the patterns for peers or deny that match the leaf without a wildcard.
	Patterns []string `json:"patterns"`
	// Accepted is set if any module accepts the peer.
	Accepted bool                 `json:"accepted"`
	Verdicts []status.PeerVerdict `json:"verdicts"`
}

func explain(w http.ResponseWriter, r *http.Request) error {
	if err := admit(w, r, http.MethodGet, http.MethodPost); err != nil {
		return err
	}
	if r.Method == http.MethodPost {
		return explainPeer(w, r)
	}
	given := r.URL.Query().Get("name")
	name := policy.Normal(given)
	if !hostName.MatchString(name) && net.ParseIP(name) == nil {
		return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: fmt.Errorf(`"%s" is not a host name or IP address that a client could ask for`, fault.Brief(given))}
	}
	if config := scope.CommitActiveConfig(); config != nil {
		config.Keeper.AwaitRecall(r.Context())
	}
	servers := append([]status.Explanation{}, site.Explain(r.Context(), name)...)
	fails := func(e status.Explanation) bool { return !e.Works }
	return answer(w, NameAnswer{name, len(servers) > 0 && !slices.ContainsFunc(servers, fails), servers})
}

var hostName = regexp.MustCompile(`^[a-z0-9_-][a-z0-9_.-]{0,252}$`)

func explainPeer(w http.ResponseWriter, r *http.Request) error {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, certfile.MaxPairFile))
	if err != nil {
		return caddy.APIError{HTTPStatus: http.StatusRequestEntityTooLarge, Err: fmt.Errorf("reading the chain, of at most 1 MiB: %w", err)}
	}
	chain, f := certfile.ParseChain(certfile.File{Data: body})
	if f != nil {
		return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: errors.New(f.Message("the posted chain"))}
	}
	verdicts := append([]status.PeerVerdict{}, mtls.Explain(chain)...)
	accepts := func(v status.PeerVerdict) bool { return v.Accepted }
	return answer(w, PeerAnswer{certfile.Summarize(chain[0]), status.Printable(trust.PatternsFor(chain[0])), slices.ContainsFunc(verdicts, accepts), verdicts})
}
