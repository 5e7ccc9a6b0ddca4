package trust

import (
	"crypto/x509"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

var (
	root   = pki.NewCA("root")
	upper  = root.Intermediate("upper")
	issuer = upper.Intermediate("issuer")
	leaf   = issuer.Leaf()
)

func (v *Verifier) verifyDER(chain [][]byte, now time.Time) error {
	_, err := v.AcceptedUntil(pki.Must(x509.ParseCertificates(slices.Concat(chain...))), now)
	return err
}

// accepted stands where a test wants no reason for a refusal.
const accepted Reason = ""

// A rig is a mount without a disk or a clock.
type rig struct {
	Decision
	options Options
	now     time.Time
}

func newRig() *rig { return &rig{options: Options{Path: "/m"}, now: time.Now()} }

// candidate takes *.crl for lists, and the other files for bundles.
func candidate(files pki.Files) (c Candidate) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if file := (certfile.File{Name: name, Data: files[name]}); strings.HasSuffix(name, ".crl") {
			c.Lists = append(c.Lists, ParseListFile(file))
			c.Lists[len(c.Lists)-1].Required = true
		} else {
			c.Bundles = append(c.Bundles, ParseBundleFile(file))
		}
	}
	if len(c.Bundles) == 0 {
		c.Bundles = []BundleFile{{Name: "*.crt", Fault: fault.New(fault.Missing, "*.crt", "matches nothing")}}
	}
	return c
}

func (r *rig) deliver(files pki.Files) *rig {
	r.Decision = Decide(candidate(files), r.Serve, News{}, r.options, r.now)
	return r
}

// note has the mount take in CAs that peers have presented, while its files are these.
func (r *rig) note(files pki.Files, presented ...*pki.Cert) *rig {
	var news News
	for _, ca := range presented {
		news.Presented = append(news.Presented, ca.Certificate)
	}
	r.Decision = Decide(candidate(files), r.Serve, news, r.options, r.now)
	return r
}

// secret returns a bundle and, if there are any, a file of lists.
func secret(cas []*pki.Cert, lists ...[]byte) pki.Files {
	files := pki.Files{"ca.crt": pki.Bundle(cas...)}
	if len(lists) > 0 {
		files["ca.crl"] = pki.Join(lists...)
	}
	return files
}

func cas(certs ...*pki.Cert) []*pki.Cert { return certs }

func (r *rig) verify(chain [][]byte) Reason {
	return reason(NewVerifier(r.Serve.ForPeers(), Rules{RequireCRL: r.options.RequireCRL}).verifyDER(chain, r.now))
}

func reason(err error) Reason {
	if err == nil {
		return accepted
	}
	return ReasonOf(err)
}

func (r *rig) wantPeer(t *testing.T, client *pki.Cert, want Reason) {
	t.Helper()
	if got := r.verify(client.Chain()); got != want {
		t.Errorf("the client with serial %d is refused for %q, want %q", client.SerialNumber, got, want)
	}
}

func (r *rig) wantFault(t *testing.T, want fault.Reason) {
	t.Helper()
	if r.Fault == nil && want != "" || r.Fault != nil && r.Fault.Reason != want {
		t.Errorf("the fault is %+v, want %q", r.Fault, want)
	}
}

func (r *rig) wantWarning(t *testing.T, text string) {
	t.Helper()
	if all := strings.Join(r.Warnings, "\n"); !strings.Contains(all, text) || text == "" && all != "" {
		t.Errorf("the warnings are %q, want %q", r.Warnings, text)
	}
}

func (r *rig) wantLists(t *testing.T, want int) {
	t.Helper()
	if got := len(r.Serve.lists); got != want {
		t.Errorf("%d lists are in memory, want %d", got, want)
	}
}
