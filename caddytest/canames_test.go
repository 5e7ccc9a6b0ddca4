package caddytest

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func namesOnly(t *testing.T, c *Caddy, ca *pki.Cert) bool {
	t.Helper()
	return slices.EqualFunc(namedCAs(t, c), [][]byte{ca.RawSubject}, bytes.Equal)
}

// A stallingConn gives a handshake up at the server's first byte, and tells the server nothing.
type stallingConn struct {
	net.Conn
	answered bool
}

func (s *stallingConn) Read([]byte) (int, error) {
	_, err := s.Conn.Read(make([]byte, 1))
	s.answered = err == nil
	return 0, errors.ErrUnsupported
}

func stallHandshake(t *testing.T, c *Caddy) {
	t.Helper()
	conn := &stallingConn{Conn: pki.Must(net.Dial("tcp", c.Addr))}
	t.Cleanup(func() { _ = conn.Close() })
	if err := tls.Client(conn, TLS(pki.Name, nil)).Handshake(); !conn.answered {
		t.Fatalf("the server did not answer: %v", err)
	}
}

func TestCANamesFollowEveryChange(t *testing.T) {
	t.Parallel()
	for name, row := range map[string]struct {
		changes      int
		load, stall  bool
		curves       string
		takesAMoment bool
	}{
		"at rest":                      {changes: 24},
		"under load":                   {changes: 24, load: true, takesAMoment: true},
		"stalled at the certificate":   {changes: 12, stall: true},
		"stalled at a request to redo": {changes: 5, stall: true, curves: "curves secp384r1", takesAMoment: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v, _ := issued(t)
			cas, c := newVolume(t, trust(Root)), New(t)
			c.Globals = patientServers
			c.Start(site(pki.Name, mount(v.dir), "tls {\n"+row.curves+"\nclient_auth {\n"+block("verifier mount", cas.dir)+"\n}\n}"))
			if row.load {
				anonymous := func() error {
					if err := Request(c.Addr, TLS(pki.Name, nil)); !isAlert(err) {
						return fmt.Errorf("a client with no certificate got past the handshake: %v", err) //nolint:errorlint // it may be nil
					}
					return nil
				}
				Hammer(t, anonymous, anonymous)
			}
			for change := range row.changes {
				if row.stall {
					stallHandshake(t, c)
				}
				ca := pki.NewCA(fmt.Sprint("CA ", change))
				cas.put(trust(ca))
				c.Recheck()
				if row.takesAMoment {
					Eventually(t, fmt.Sprint("change ", change, " is named"), func() bool { return namesOnly(t, c, ca) })
				} else if !namesOnly(t, c, ca) {
					t.Fatalf("after change %d the request names %q", change, namedCAs(t, c))
				}
				c.wantAdmitted(t, ca.Leaf())
			}
		})
	}
}

func TestPartnersAreAddedOneAtATime(t *testing.T) {
	t.Parallel()
	dir, unrelated := t.TempDir(), pki.NewCA("unrelated").Leaf()
	pki.Files{"first.pem": pki.Bundle(Root)}.Write(dir)
	c := verifying(t, dir, "bundle *.pem")
	for i := range 12 {
		partner := pki.NewCA(fmt.Sprint("partner ", i))
		pki.Files{fmt.Sprint(i, ".pem"): pki.Bundle(partner)}.Write(dir)
		c.Recheck()
		if err := Request(c.Addr, holding(unrelated, partner.Leaf())); err != nil {
			t.Fatalf("partner %d is locked out: %v", i, err)
		}
	}
}

// Past 30 policies Caddy means to look only at those that name the exact host. If it
// did, the policies that the verifier adds could get round an earlier one.
func TestEarlierDropHoldsAmongManyPolicies(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names(pki.Name, "0.dropped.test"))
	cas, c := newVolume(t, trust(Root)), New(t)
	verified := func(host string) string {
		return fmt.Sprintf(`{"match":{"sni":[%q]},"client_authentication":{"verifiers":[{"verifier":"mount","path":%q}]}}`, host, cas.dir)
	}
	policies := []string{`{"match":{"sni":["*.dropped.test"]},"drop":true}`}
	for i := range 32 {
		policies = append(policies, verified(fmt.Sprint(i, ".dropped.test")))
	}
	config := c.Config(fmt.Sprintf(`{"certificates":{"load_mounts":[{"path":%q}]}}`, v.dir))
	c.Start(strings.Replace(config, "[{}]", "["+strings.Join(append(policies, verified(pki.Name), "{}"), ",")+"]", 1))
	for change := range 12 {
		ca := pki.NewCA(fmt.Sprint("CA ", change))
		cas.put(trust(ca))
		c.Recheck()
		if err := Request(c.Addr, TLS("0.dropped.test", ca.Leaf())); !isAlert(err) {
			t.Fatalf("after change %d a dropped name got %v", change, err)
		}
		if !namesOnly(t, c, ca) {
			t.Fatalf("after change %d the request names %q", change, namedCAs(t, c))
		}
		c.wantAdmitted(t, ca.Leaf())
	}
}
