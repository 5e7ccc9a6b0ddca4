package caddytest

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestMetricsSayWhatIsServedAndCountWarnings(t *testing.T) {
	t.Parallel()
	v, first := issued(t, pki.Names(pki.Name, "extra.test"))
	c := Start(t, app(v.dir))
	want := func(cert *pki.Cert, warnings float64) {
		t.Helper()
		got := c.Metrics()
		maps.DeleteFunc(got, func(name string, _ float64) bool { return !strings.HasPrefix(name, "info{") })
		info := fmt.Sprintf(`info{file="",issuer="CN=test issuer",path=%q,role="server",serial=%q,sha256="%x"}`, v.dir, serialOf(cert), sha256.Sum256(cert.Raw))
		if !maps.Equal(got, map[string]float64{info: 1}) {
			t.Errorf("got %v, want %s", got, info)
		}
		wantMetric(t, c, series("warnings", v.dir, "server"), warnings)
	}
	want(first, 0)
	v.rotate(pki.Expired)
	c.Recheck()
	want(first, 0)
	dropsAName := v.rotate()
	c.Recheck()
	want(dropsAName, 1)
}

func TestStatusShowsNamesAndTakesValidFor(t *testing.T) {
	t.Parallel()
	v, _ := issued(t, pki.Names(pki.Name, "b.test", "c.test"), pki.Valid(-time.Hour, 84*time.Hour))
	c := Start(t, app(v.dir))
	for args, test := range map[string]struct {
		ok   bool
		want string
	}{
		"":                       {true, "NAMES PATH current server in 3d - app.test +2 " + v.dir},
		"--valid-for 3d":         {true, "current"},
		"--valid-for 4d":         {false, "within 4d (expires_soon)"},
		"--valid-for soon":       {false, `not "soon"`},
		"--valid-for 4d --probe": {false, "[probe valid-for]"},
	} {
		t.Run(args, func(t *testing.T) { wantOutput(t, c, test.ok, strings.Fields("status "+args), test.want) })
	}
}

func TestMessageAboutNamesSaysWhichArrived(t *testing.T) {
	t.Parallel()
	for reason, options := range map[string][]string{"lost_name": nil, "missing_name": {"names " + pki.Name}} {
		t.Run(reason, func(t *testing.T) {
			t.Parallel()
			v, _ := issued(t)
			c := Start(t, app(v.dir, options...))
			v.rotate(pki.Names("arrived.test"))
			wantText(t, c.AwaitState(v.dir, "stale", reason).Error, pki.Name, "arrived.test")
		})
	}
}
