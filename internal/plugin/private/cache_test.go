package private

import (
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"
)

func TestPrivateFieldThatDiffersIsAClearError(t *testing.T) {
	var field *int
	for _, name := range []string{"hash", "renamed"} {
		if err := bind(&field, new(certmagic.Certificate), name); field != nil || err == nil || !strings.Contains(err.Error(), "not supported") {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestCacheWhoseFieldsMeanSomethingElseIsRefused(t *testing.T) {
	magic := certmagic.NewCache(certmagic.CacheOptions{GetConfigForCert: func(certmagic.Certificate) (*certmagic.Config, error) { return nil, nil }, Logger: zap.NewNop()})
	defer magic.Stop()
	c := new(Cache)
	if err := c.bind(certmagic.New(magic, certmagic.Config{})); err != nil {
		t.Fatal(err)
	}
	c.index = &map[string][]string{} // of the right type, and not what CertMagic looks in
	app := new(caddytls.TLS)
	var loaded *map[string]string
	if err := bind(&loaded, app, "loaded"); err != nil {
		t.Fatal(err)
	}
	*loaded = make(map[string]string)
	if err := c.selfTest(app); err == nil || !strings.Contains(err.Error(), "not supported: it does not find") {
		t.Fatalf("got %v", err)
	}
}
