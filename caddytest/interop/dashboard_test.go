//go:build interop

package interop

import (
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/grafana/grafana-foundation-sdk/go/cog"
	"github.com/grafana/grafana-foundation-sdk/go/dashboard"
	"github.com/grafana/grafana-foundation-sdk/go/prometheus"
	"github.com/grafana/grafana-foundation-sdk/go/stat"
	"github.com/grafana/grafana-foundation-sdk/go/table"
	"github.com/grafana/grafana-foundation-sdk/go/timeseries"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// loadDashboard fails on a field that Grafana's schemas lack, or require.
func loadDashboard(t *testing.T) (board dashboard.Dashboard) { //nolint:staticcheck // every Grafana imports this format
	t.Helper()
	runtime := cog.NewRuntime()
	runtime.RegisterDataqueryVariant(prometheus.VariantConfig())
	runtime.RegisterPanelcfgVariant(stat.VariantConfig())
	runtime.RegisterPanelcfgVariant(table.VariantConfig())
	runtime.RegisterPanelcfgVariant(timeseries.VariantConfig())
	text := []byte(read("../../examples/dashboard.json"))
	// With nothing to report, the strict reader returns an empty list of errors
	// and an incomplete dashboard.
	if err := new(dashboard.Dashboard).UnmarshalJSONStrict(text); err != nil && err.Error() != "" { //nolint:staticcheck // as above
		t.Fatal(err)
	}
	pki.Check(json.Unmarshal(text, &board))
	if err := board.Validate(); err != nil {
		t.Fatal(err)
	}
	return board
}

func queryOf(t *testing.T, panel *dashboard.Panel) string {
	t.Helper()
	if len(panel.Targets) != 1 {
		t.Fatalf("the panel has %d queries, want 1", len(panel.Targets))
	}
	query, ok := panel.Targets[0].(*prometheus.Dataquery)
	if !ok {
		t.Fatalf("the query is a %T", panel.Targets[0])
	}
	return query.Expr
}

func TestDashboardStaysReadable(t *testing.T) {
	bounds := map[string]string{"stat": `^count\(`, "table": `\b(top|bottom)k\([1-5]0, `, "timeseries": `^sum by \((role|reason)\) `}
	taken := make(map[[2]uint32]string)
	for _, entry := range loadDashboard(t).Panels {
		panel := entry.Panel
		t.Run(*panel.Title, func(t *testing.T) {
			bound, known := bounds[panel.Type]
			if !known {
				t.Fatalf("the type %s is not checked", panel.Type)
			}
			if query := queryOf(t, panel); !regexp.MustCompile(bound).MatchString(query) {
				t.Errorf("%s may grow with the tenants: it does not match %s", query, bound)
			}
			place := panel.GridPos
			for i := range place.W * place.H {
				cell := [2]uint32{place.X + i%place.W, place.Y + i/place.W}
				if other := taken[cell]; other != "" {
					t.Fatalf("it overlaps %q", other)
				}
				taken[cell] = *panel.Title
			}
		})
	}
}

// behind leads each replica to its own working directory, so one path can have
// different files, as it can in two pods.
const behind = "/proc/self/cwd/behind"

func TestDashboardOnPrometheus(t *testing.T) {
	const tenants = 30 // more than a table of dates has rows
	dir, certs, clientCA := t.TempDir(), make(map[string]*pki.Cert), pki.NewCA("clients")
	issue := func(name string, hoursLeft int, volumes ...string) *pki.Cert {
		certs[name] = caddytest.Issuer.Leaf(pki.Names(name+".test"), pki.Valid(-100*time.Hour, time.Duration(hoursLeft)*time.Hour))
		for _, volume := range volumes {
			certs[name].Secret().Publish(volume)
		}
		return certs[name]
	}
	a, b := caddytest.New(t), caddytest.New(t)
	tenant := func(i int) string { return fmt.Sprintf("%s/tenants/t%d", dir, i) }
	for i := range tenants {
		issue(fmt.Sprint("t", i), 20+i, tenant(i))
	}
	issue("t0", 1, tenant(0)) // in the last tenth of its life, which is a warning
	old := issue("app", 500, a.Dir+"/behind", b.Dir+"/behind")
	list := clientCA.CRL(1)
	pki.Files{"ca.crt": pki.Bundle(clientCA), "ca.crl": list}.Publish(dir + "/ca")
	for _, c := range []*caddytest.Caddy{a, b} {
		c.Start(fmt.Sprintf(`app.test:{$PORT} {
			tls_mount %s
			tls {
				client_auth {
					verifier mount %[2]s/ca
				}
			}
		}
		https://:{$PORT} {
			tls_mount %[2]s/tenants/*
		}`, behind, dir))
	}
	server := startScraper(t, a.Admin, b.Admin)
	from := server.scraped()
	server.scraped() // a counter needs a sample from before it grows

	// One replica gets a renewal. Both get one tenant's renewal, another's wrong
	// key, a new tenant that has expired, and a client of an unknown CA.
	renewed := issue("app", 600, a.Dir+"/behind")
	issue("t1", 21, tenant(1))
	certs["t2"].Secret().With("tls.key", old.KeyPEM()).Publish(tenant(2))
	lapsed := dir + "/tenants/lapsed"
	issue("lapsed", -1, dir+"/staged")
	pki.Check(os.Rename(dir+"/staged", lapsed)) // whole, so that no half of it is refused
	for c, cert := range map[*caddytest.Caddy]*pki.Cert{a: renewed, b: old} {
		c.Recheck()
		c.Await(behind, "has its certificate", func(s caddytest.Status) bool { return s.Served.NotAfter.Equal(cert.NotAfter) })
		c.AwaitServed(certs["t1"])
		c.AwaitState(tenant(2), "stale", "key_mismatch")
		c.Await(lapsed, "has expired", func(s caddytest.Status) bool { return s.Reason == "expired" })
		if caddytest.Request(c.Addr, caddytest.TLS("app.test", caddytest.Issuer.Leaf())) == nil {
			t.Fatal("a client of an unknown CA got in")
		}
		c.AwaitLog("refused", "untrusted")
	}
	to := server.scraped()

	// increase() extrapolates, so its values are only zero or more.
	const some = "more than 0"
	pair := func(path string) string { return "job=web path=" + path + " role=server" }
	why := func(path, reason, role string) string {
		return "job=web path=" + path + " reason=" + reason + " role=" + role
	}
	serves := func(c *caddytest.Caddy) row {
		cert := c.Statuses(behind)[0].Served
		return row{fmt.Sprintf("instance=%s issuer=%s %s serial=%s", c.Admin, cert.Issuer, pair(behind), cert.Serial), "1"}
	}
	expiring := []row{{pair(lapsed), fmt.Sprint(certs["lapsed"].NotAfter.Unix() * 1000)}}
	for i := range 19 {
		expiring = append(expiring, row{pair(tenant(i)), fmt.Sprint(certs[fmt.Sprint("t", i)].NotAfter.Unix() * 1000)})
	}
	block, _ := pem.Decode(list)
	due := fmt.Sprint(pki.Must(x509.ParseRevocationList(block.Bytes)).NextUpdate.Unix() * 1000)
	want := map[string][]row{
		"Replicas":                   {{"", "2"}},
		"Mounts":                     {{"", fmt.Sprint(tenants + 3)}},
		"Not serving":                {{"", "1"}},
		"Held back":                  {{"", "1"}},
		"Disagreeing":                {{"", "1"}},
		"With warnings":              {{"", "2"}},
		"What expires next":          expiring,
		"What is held back, and why": {{why(tenant(2), "key_mismatch", "server"), "1"}},
		"Replicas that disagree":     {serves(a), serves(b)},
		"What is not serving":        {{pair(lapsed), "2"}},
		"Warnings":                   {{pair(tenant(0)), "1"}, {pair(lapsed), "1"}},
		"Revocation lists due next":  {{"job=web path=" + dir + "/ca role=trust", due}},
		"Rotations":                  {{"role=server", some}, {"role=trust", "0"}},
		"Refused updates":            {{"reason=key_mismatch", "2"}},
		"Refused peers": {
			{"reason=untrusted", some}, {"reason=expired", "0"}, {"reason=revoked", "0"},
			{"reason=wrong_usage", "0"}, {"reason=wrong_name", "0"}, {"reason=no_crl", "0"}, {"reason=denied", "0"},
		},
		"What rotated most":       {{pair(behind), some}, {pair(tenant(1)), some}},
		"Where peers are refused": {{why(dir+"/ca", "untrusted", "trust"), some}},
	}

	window := fmt.Sprint(to.Sub(from).Milliseconds(), "ms")
	ask := func(t *testing.T, query, job, path string) []row {
		rows, err := server.query(strings.NewReplacer("$job", job, "$path", path, "$__rate_interval", window, "$__range", window).Replace(query), to)
		if err != nil {
			t.Fatal(err)
		}
		return rows
	}
	board := loadDashboard(t)
	if len(board.Panels) != len(want) {
		t.Errorf("the dashboard has %d panels, want %d", len(board.Panels), len(want))
	}
	for _, entry := range board.Panels {
		panel := entry.Panel
		t.Run(*panel.Title, func(t *testing.T) {
			query := queryOf(t, panel)
			got := ask(t, query, ".*", ".*")
			for i := range got {
				if strings.Contains(query, "increase(") && got[i].value != "0" {
					got[i].value = some
				}
			}
			wantRows(t, "with no filter", got, want[*panel.Title])

			var nothing []row
			if panel.Type == "stat" {
				nothing = []row{{"", "0"}}
			}
			wantRows(t, "for another job", ask(t, query, "other", ".*"), nothing)
			wantRows(t, "for another path", ask(t, query, ".*", "/other"), nothing)
		})
	}

	t.Run("the list of jobs", func(t *testing.T) {
		call := regexp.MustCompile(`^label_values\((\w+), (\w+)\)$`).FindStringSubmatch(*board.Templating.List[1].Query.String)
		var jobs []string
		pki.Check(server.get("label/"+call[2]+"/values", url.Values{"match[]": {call[1]}}, &jobs))
		if !slices.Equal(jobs, []string{"web"}) {
			t.Errorf("the jobs are %q", jobs)
		}
	})
	for alert, paths := range map[string][]row{
		"CertmountReplicasDisagree": {{"path=" + behind, "1"}},
		"CertmountWarningLasts":     {{"path=" + lapsed, "1"}, {"path=" + tenant(0), "1"}},
	} {
		t.Run(alert, func(t *testing.T) {
			caddytest.Eventually(t, fmt.Sprint("it is pending for ", paths), func() bool {
				return slices.Equal(pki.Must(server.query(`max by (path) (ALERTS{alertname="`+alert+`"})`, time.Now())), paths)
			})
		})
	}
}

func wantRows(t *testing.T, when string, got, want []row) {
	t.Helper()
	slices.SortFunc(want, byLabels)
	if !slices.Equal(got, want) {
		t.Errorf("%s, the series are\n%q, want\n%q", when, got, want)
	}
}
