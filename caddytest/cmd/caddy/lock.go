package main

import (
	"errors"
	"net/http"
	"reflect"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
)

func init() { caddy.RegisterModule(lockRoute{}) }

// lockRoute takes the cache's read lock on POST and gives it back on DELETE, as
// a maintenance pass does that waits for storage.
type lockRoute struct{}

func (lockRoute) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.test_lock", New: func() caddy.Module { return new(lockRoute) }}
}

type configCatcher struct {
	certmagic.Issuer
	config *certmagic.Config
}

func (c *configCatcher) SetConfig(config *certmagic.Config) { c.config = config }

func cacheLock() (*sync.RWMutex, error) {
	app, err := caddy.ActiveContext().App("tls")
	if err != nil {
		return nil, err
	}
	catcher := new(configCatcher)
	if err := (&caddytls.AutomationPolicy{Issuers: []certmagic.Issuer{catcher}}).Provision(app.(*caddytls.TLS)); err != nil {
		return nil, err
	}
	field := reflect.ValueOf(catcher.config).Elem().FieldByName("certCache").Elem().FieldByName("mu")
	return (*sync.RWMutex)(field.Addr().UnsafePointer()), nil
}

// checkUnlocked fails if a handshake would have to wait for the cache.
func checkUnlocked() error {
	lock, err := cacheLock()
	if err != nil {
		return err
	}
	if !lock.TryRLock() {
		return errors.New("the cache is locked")
	}
	lock.RUnlock()
	return nil
}

func (lockRoute) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{{Pattern: "/test/lock", Handler: caddy.AdminHandlerFunc(func(_ http.ResponseWriter, r *http.Request) error {
		lock, err := cacheLock()
		switch {
		case err != nil:
		case r.Method == http.MethodPost:
			lock.RLock()
		default:
			lock.RUnlock()
		}
		return err
	})}}
}
