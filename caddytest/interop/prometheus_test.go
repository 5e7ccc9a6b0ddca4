//go:build interop

package interop

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/certmount/caddy-certmount/caddytest"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A scraper is a Prometheus with the example's alert rules, and the job "web".
type scraper struct {
	t       *testing.T
	url     string
	targets int
}

func startScraper(t *testing.T, targets ...string) *scraper {
	server, addr := need(t, "prometheus", "prometheus"), "127.0.0.1:"+caddytest.FreePort()
	pki.Files{"prometheus.yml": fmt.Appendf(nil, `
global: {scrape_interval: 1s, evaluation_interval: 1s}
rule_files: [%q]
scrape_configs: [{job_name: web, static_configs: [{targets: %s}]}]
`, pki.Must(filepath.Abs("../../examples/alerts.yml")), pki.Must(json.Marshal(targets)))}.Write(server.dir)
	log := pki.Must(os.Create(server.dir + "/log"))
	cmd := server.command(t.Context(), "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address="+addr)
	cmd.Stderr = log
	pki.Check(cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Wait() // it is killed as the test ends
		log.Close()
		if t.Failed() {
			t.Logf("Prometheus's log:\n%s", read(log.Name()))
		}
	})
	s := &scraper{t: t, url: "http://" + addr, targets: len(targets)}
	caddytest.Eventually(t, "Prometheus is ready", func() bool {
		_, err := (&caddytest.Client{URL: s.url}).Fetch("/-/ready")
		return err == nil
	})
	return s
}

// A row is a series' labels as "name=value", sorted, and its value.
type row struct{ labels, value string }

func byLabels(a, b row) int { return strings.Compare(a.labels, b.labels) }

func (s *scraper) get(route string, form url.Values, data any) error {
	resp, err := http.Get(s.url + "/api/v1/" + route + "?" + form.Encode())
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer := struct {
		Error string
		Data  any
	}{Data: data}
	if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil {
		return err
	}
	if answer.Error != "" {
		return fmt.Errorf("%s: %s", form, answer.Error)
	}
	return nil
}

func (s *scraper) query(expr string, at time.Time) (rows []row, err error) {
	var data struct {
		Result []struct {
			Metric map[string]string
			Value  [2]any
		}
	}
	err = s.get("query", url.Values{"query": {expr}, "time": {at.Format(time.RFC3339Nano)}}, &data)
	for _, series := range data.Result {
		var labels []string
		for _, name := range slices.Sorted(maps.Keys(series.Metric)) {
			labels = append(labels, name+"="+series.Metric[name])
		}
		rows = append(rows, row{strings.Join(labels, " "), fmt.Sprint(series.Value[1])})
	}
	slices.SortFunc(rows, byLabels)
	return rows, err
}

// scraped returns a moment at which queries see each target as it is now. Later
// scrapes have been stored by then, so the answers for that moment are final.
func (s *scraper) scraped() (moment time.Time) {
	s.t.Helper()
	all := func(expr string, at time.Time) bool { return len(pki.Must(s.query(expr, at))) == s.targets }
	since := func(at time.Time) string { return fmt.Sprintf("timestamp(up) * 1000 > %d", at.UnixMilli()+1) }
	good := since(time.Now()) + " and up == 1"
	caddytest.Eventually(s.t, "each target is scraped", func() bool {
		moment = time.Now().Truncate(time.Millisecond)
		if !all(good, moment) {
			return false
		}
		caddytest.Eventually(s.t, "each target is scraped again", func() bool { return all(since(moment), time.Now()) })
		return all(good, moment)
	})
	return moment
}

func TestPrometheusRuleHasTheAlerts(t *testing.T) {
	_, got, _ := strings.Cut(read("../../examples/kubernetes/components/monitoring/rules.yaml"), "\nspec:\n")
	if want := regexp.MustCompile(`(?m)^.`).ReplaceAllString(read("../../examples/alerts.yml"), "  $0"); got != want {
		t.Errorf("the spec in rules.yaml differs from alerts.yml. It should be:\n%s", want)
	}
}
