package caddytest

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"slices"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// The storage keys and the JSON here are what the first release wrote. Users
// have them on disk, so a change to this file is a change that breaks them.

// storedValue is the chain, leaf first, and then the key as PKCS#8.
func storedValue(leaf *pki.Cert, intermediates ...*pki.Cert) []byte {
	value := pki.PEM("CERTIFICATE", leaf.Raw)
	for _, cert := range intermediates {
		value = append(value, pki.PEM("CERTIFICATE", cert.Raw)...)
	}
	return append(value, pki.PEM("PRIVATE KEY", pki.Must(x509.MarshalPKCS8PrivateKey(leaf.Key)))...)
}

func TestStoredFormat1(t *testing.T) {
	t.Parallel()
	const absent = "/mnt/certmount-v1" // the path is part of the key
	leaf := Issuer.Leaf(pki.Names(pki.Name, "b.test"))
	bootstrap := selfSigned(pki.Valid(-5*time.Minute, 24*time.Hour-5*time.Minute), pki.Usage(x509.ExtKeyUsageServerAuth),
		func(c *pki.Cert) { c.Subject = pkix.Name{Organization: []string{"certmount bootstrap"}} })
	for name, test := range map[string]struct {
		mount, key, state string
		chain             []*pki.Cert
	}{
		"persist": {
			mount(absent+"/a", "names b.test app.test", "persist"),
			"certmount/v1/persist/760327be48c4174d17207fe6ee5719b9ab8aae979c76d323cf373920ad34683f.pem", "stale", []*pki.Cert{leaf, Issuer},
		},
		"persist with named files": {
			mount(absent+"/b", "certificate c.pem", "key k.pem", "password_file pw", "names app.test", "persist"),
			"certmount/v1/persist/1ee5d06533bfb679a2abc3a7b554228f21c0121469e452c8e5dd2c6eaa83efdb.pem", "stale", []*pki.Cert{leaf, Issuer},
		},
		"bootstrap": {
			mount(absent+"/c", "names app.test", "bootstrap"),
			"certmount/v1/bootstrap/b6d95d9d891747f157b1e751ce3bd33c60dfb9d138aecf03a49ef7b6f4f7b53f.pem", "bootstrap", []*pki.Cert{bootstrap},
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, value := New(t), storedValue(test.chain[0], test.chain[1:]...)
			pki.Files{test.key: value}.Write(c.Data + "/caddy")
			c.Start(site(pki.Name, test.mount))

			state, err := Handshake(c.Addr, Unverified(pki.Name))
			must(t, err)
			if !slices.EqualFunc(state.PeerCertificates, test.chain, func(got *x509.Certificate, want *pki.Cert) bool { return got.Equal(want.Certificate) }) {
				t.Errorf("the %d certificates served are not the stored chain", len(state.PeerCertificates))
			}
			if got := c.Statuses("")[0].State; got != test.state {
				t.Errorf("the state is %s, want %s", got, test.state)
			}
			if c.Stop(); read(c.Data+"/caddy/"+test.key) != string(value) {
				t.Error("the stored value was changed")
			}
		})
	}
}

func TestJSONOfTheFirstAdapter(t *testing.T) {
	t.Parallel()
	const (
		routeA = `{"match":[{"host":["a.test"]}],"handle":[{"handler":"subroute","routes":[{"handle":[{"body":"a","handler":"static_response"}]}]}],"terminal":true}`
		routeB = `{"match":[{"host":["b.test"]}],"handle":[{"handler":"subroute","routes":[{"handle":[{"body":"b","handler":"static_response"}]}]}],"terminal":true}`
	)
	for name, test := range map[string]struct {
		routes, policies, mounts string
		// served has the directory for each server name.
		served  map[string]string
		guarded string
	}{
		"one site": {
			routes:   routeA,
			policies: `{"match":{"sni":["a.test"]},"certificate_selection":{"any_tag":["certmount:a.test:8443"]}},{}`,
			mounts:   `{"path":"/m/a","tags":["certmount:a.test:8443"]}`,
			served:   map[string]string{"a.test": "a"},
		},
		"several sites": {
			routes: `{"match":[{"host":["a.test","alias.test"]}],"handle":[{"handler":"subroute","routes":[{"handle":[{"body":"a","handler":"static_response"}]}]}],"terminal":true},` + routeB +
				`,{"match":[{"host":["*.w.test"]}],"handle":[{"handler":"subroute","routes":[{"handle":[{"body":"w","handler":"static_response"}]}]}],"terminal":true}`,
			policies: `{"match":{"sni":["a.test","alias.test"]},"certificate_selection":{"any_tag":["certmount:a.test:8443","certmount:alias.test:8443"]}},` +
				`{"match":{"sni":["b.test"]},"certificate_selection":{"any_tag":["certmount:b.test:8443"]}},` +
				`{"match":{"sni":["*.w.test"]},"certificate_selection":{"any_tag":["certmount:*.w.test:8443"]}},{}`,
			mounts: `{"path":"/m/a","tags":["certmount:a.test:8443","certmount:alias.test:8443"]},{"path":"/m/b","tags":["certmount:b.test:8443"]},{"path":"/m/w","tags":["certmount:*.w.test:8443"]}`,
			served: map[string]string{"a.test": "a", "alias.test": "a", "b.test": "b", "x.w.test": "w"},
		},
		"a site with no host": {
			routes:   routeA + `,{"handle":[{"handler":"subroute","routes":[{"handle":[{"body":"b","handler":"static_response"}]}]}],"terminal":true}`,
			policies: `{"match":{"sni":["a.test"]},"certificate_selection":{"any_tag":["certmount:a.test:8443"]}},{"certificate_selection":{"any_tag":["certmount::8443"]}}`,
			mounts:   `{"path":"/m/a","tags":["certmount:a.test:8443"]},{"path":"/m/b","tags":["certmount::8443"]}`,
			served:   map[string]string{"a.test": "a", "alias.test": "b", "unknown.test": "b", "": "b"},
		},
		"a glob": {
			routes:   `{"handle":[{"body":"t","handler":"static_response"}]}`,
			policies: `{}`,
			mounts:   `{"path":"/m/tenants/*"}`,
			served:   map[string]string{"t0.test": "tenants/0", "t1.test": "tenants/1"},
		},
		"client_auth": {
			routes: `{"match":[{"host":["a.test"]}],"handle":[{"handler":"subroute","routes":[{"handle":[{"handler":"tls_mount_verify","path":"/m/ca"},{"body":"a","handler":"static_response"}]}]}],"terminal":true},` + routeB,
			policies: `{"match":{"sni":["a.test"]},"certificate_selection":{"any_tag":["certmount:a.test:8443"]},"client_authentication":{"verifiers":[{"path":"/m/ca","verifier":"mount"}]}},` +
				`{"match":{"sni":["b.test"]},"certificate_selection":{"any_tag":["certmount:b.test:8443"]}},{}`,
			mounts:  `{"path":"/m/a","tags":["certmount:a.test:8443"]},{"path":"/m/b","tags":["certmount:b.test:8443"]}`,
			served:  map[string]string{"a.test": "a", "b.test": "b"},
			guarded: "a.test",
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir, c, client := t.TempDir(), New(t), Issuer.Leaf()
			// The names overlap, so that only the tags can tell the sites apart.
			deliver := func() map[string]*pki.Cert {
				certs := make(map[string]*pki.Cert)
				for sub, names := range map[string]string{
					"a": "a.test alias.test b.test", "b": "b.test a.test", "w": "*.w.test", "tenants/0": "t0.test", "tenants/1": "t1.test",
				} {
					certs[sub] = Issuer.Leaf(pki.Names(strings.Fields(names)...))
					certs[sub].Secret().Publish(dir + "/" + sub)
				}
				return certs
			}
			wantServed := func(certs map[string]*pki.Cert) {
				for serverName, sub := range test.served {
					wantChosen(t, c, serverName, certs[sub])
				}
			}
			trust(Root).Publish(dir + "/ca")
			certs := deliver()
			c.Start(`{"admin":{"config":{"persist":false}},"apps":{"http":{"servers":{"srv0":{"listen":["` + c.Addr + `"],` + strings.ReplaceAll(
				`"routes":[`+test.routes+`],"tls_connection_policies":[`+test.policies+`],"automatic_https":{"disable_redirects":true}}}},`+
					`"tls":{"certificates":{"load_mounts":[`+test.mounts+`]}}}}`, `"/m/`, `"`+dir+"/"))
			wantServed(certs)
			certs = deliver()
			c.Recheck()
			wantServed(certs)

			if test.guarded == "" {
				return
			}
			if err := Request(c.Addr, TLS(test.guarded, client)); err != nil {
				t.Errorf("a good client is refused: %v", err)
			}
			if Request(c.Addr, TLS(test.guarded, nil)) == nil {
				t.Error("a client with no certificate gets in")
			}
		})
	}
}
