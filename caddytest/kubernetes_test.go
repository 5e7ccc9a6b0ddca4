package caddytest

import (
	"regexp"
	"strings"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// Caddy advertises HTTP/3 on the port that it listens on, and the Service has another.
func TestKubernetesExampleAdvertisesNoPortOfThePod(t *testing.T) {
	t.Parallel()
	example := read("../examples/kubernetes/base/Caddyfile")
	header := regexp.MustCompile("`(header Alt-Svc .*?)`").FindStringSubmatch(read("../docs/kubernetes.md"))
	if header == nil {
		t.Fatal("the manual does not show how to set Alt-Svc")
	}
	withHTTP3 := strings.NewReplacer("protocols h1 h2", "protocols h1 h2 h3", "\trespond", header[1]+"\nrespond").Replace(example)

	for name, test := range map[string]struct{ config, want string }{
		"as shipped":                    {example, ""},
		"with HTTP3 as the manual says": {withHTTP3, `h3=":443"`},
	} {
		t.Run(name, func(t *testing.T) {
			c := New(t)
			cert, _, localize := etc(t, c)
			c.Start(localize(test.config))
			client := NewClient(c.Addr, TLS(cert.DNSNames[0], nil), true)
			resp, err := client.Get(client.URL)
			must(t, err)
			defer resp.Body.Close()
			if got := strings.Join(resp.Header.Values("Alt-Svc"), ", "); got != test.want {
				t.Errorf("Alt-Svc is %q, want %q", got, test.want)
			}
		})
	}
}

func TestKubernetesMTLSComponentDeniesAClient(t *testing.T) {
	t.Parallel()
	const component = "../examples/kubernetes/components/mtls/"
	shipped := read(component + "deny.txt")
	cas, denials := newVolume(t, trust(Root)), newVolume(t, pki.Files{"deny.txt": []byte(shipped)})
	c := New(t)
	cert, _, localize := etc(t, c)
	directives := strings.NewReplacer("/etc/client-ca", cas.dir, "/etc/client-deny", denials.dir).Replace(read(component + "app-mtls.caddy"))
	pki.Files{"app-mtls.caddy": []byte(directives)}.Write(c.Dir)
	c.Start(localize(read("../examples/kubernetes/base/Caddyfile")))
	request := func(client *pki.Cert) error { return Request(c.Addr, TLS(cert.DNSNames[0], client)) }

	client := Root.Leaf()
	must(t, request(client))
	denials.put(pki.Files{"deny.txt": []byte(shipped + "serial:" + serialOf(client) + "\n")})
	Eventually(t, "the client is denied", func() bool { return isAlert(request(client)) })
	must(t, request(Root.Leaf()))
}
