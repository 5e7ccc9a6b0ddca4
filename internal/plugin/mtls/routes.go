package mtls

import (
	"crypto/sha256"
	"fmt"
	"reflect"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/certmount/caddy-certmount/internal/plugin/scope"
)

// A route identifies a route across configs. It is a digest of the route's matchers, and of the
// matchers of the routes above it.
type route [sha256.Size]byte

func (r route) below(matchers string) route { return sha256.Sum256(append(r[:], matchers...)) }

// routeIndex has the routes of one config's handlers.
type routeIndex struct {
	byModule map[caddyhttp.MiddlewareHandler]route
	handlers map[route][]*Check
}

// routeModule returns the handler that is being provisioned. For a transport, that is its
// reverse_proxy.
func routeModule(ctx caddy.Context) caddy.Module {
	for _, module := range slices.Backward(ctx.Modules()) {
		if _, ok := module.(caddyhttp.MiddlewareHandler); ok {
			return module
		}
	}
	return nil
}

// route returns false for a module inside a handler whose routes are not known here.
func (c *Check) route() (r route, ok bool) {
	handler, _ := c.module.(caddyhttp.MiddlewareHandler)
	r, ok = scope.Value[servers](c.config).routes().byModule[handler]
	return r, ok
}

// routes returns the index of routes, which it builds when a reload first needs it. The config must
// be provisioned.
func (s *servers) routes() *routeIndex {
	s.indexRoutes.Do(func() {
		s.routeIndex = routeIndex{make(map[caddyhttp.MiddlewareHandler]route), make(map[route][]*Check)}
		for server := range s.followed {
			s.routeIndex.add(server.Routes, route{})
			s.routeIndex.addErrors(server.Errors, route{})
			for name, named := range server.NamedRoutes {
				s.routeIndex.add(caddyhttp.RouteList{*named}, route{}.below("named "+name))
			}
		}
		for _, c := range s.checks {
			handler, _ := c.module.(caddyhttp.MiddlewareHandler)
			if r, ok := s.routeIndex.byModule[handler]; ok && c.kind == Handler {
				s.routeIndex.handlers[r] = append(s.routeIndex.handlers[r], c)
			}
		}
	})
	return &s.routeIndex
}

func (x *routeIndex) add(routes caddyhttp.RouteList, above route) {
	for _, r := range routes {
		here := above.below(matchersJSON(r.MatcherSets))
		for _, handler := range r.Handlers {
			if reflect.TypeOf(handler).Kind() == reflect.Pointer { // Caddy's handlers are pointers, and other types may not be hashable
				x.byModule[handler] = here
			}
			switch handler := handler.(type) {
			case *caddyhttp.Subroute:
				x.add(handler.Routes, here)
				x.addErrors(handler.Errors, here)
			case *reverseproxy.Handler:
				for _, response := range handler.HandleResponse {
					x.add(response.Routes, here.below("response "+string(caddyconfig.JSON(response.Match, nil))))
				}
			}
		}
	}
}

func (x *routeIndex) addErrors(config *caddyhttp.HTTPErrorConfig, above route) {
	if config != nil {
		x.add(config.Routes, above.below("errors"))
	}
}

// matchersJSON encodes provisioned matchers, whose raw JSON Caddy has dropped.
func matchersJSON(sets caddyhttp.MatcherSets) string {
	var encoded []string
	for _, set := range sets {
		var matchers []string
		for _, matcher := range set {
			text := string(caddyconfig.JSON(matcher, nil))
			if not, ok := matcher.(*caddyhttp.MatchNot); ok {
				text = matchersJSON(not.MatcherSets)
			}
			matchers = append(matchers, caddy.GetModuleID(matcher)+text)
		}
		slices.Sort(matchers) // a set is a JSON object
		encoded = append(encoded, fmt.Sprintf("%q", matchers))
	}
	return fmt.Sprint(encoded)
}
