// Package cli has the commands of caddy certmount, and their tables.
package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// Command is caddy certmount.
var Command = caddycmd.Command{
	Name:  "certmount",
	Short: "Checks mounted certificates, and shows which of them Caddy serves",
	CobraFunc: func(cmd *cobra.Command) {
		// A mistyped subcommand must not pass as a readiness probe.
		cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		cmd.AddCommand(checkCommand(), statusCommand(), explainCommand(), reloadCommand(), acceptCommand())
	},
}

// A query is a request to the running Caddy.
type query struct {
	address, config, adapter, path, validFor string
	json, probe                              bool
}

func statusCommand() *cobra.Command {
	var q query
	cmd := q.command(http.MethodGet, admin.StatusRoute)
	cmd.Use, cmd.Short = "status [--probe] [--json]", "Shows the mounts of the running Caddy, problems first"
	cmd.Long = `Shows the mounts of the running Caddy, problems first. The command fails if a
mount is stale or failed, or serves a certificate that does not work.

Use --probe for a readiness probe. The command then fails at startup, until
every server mount of the first config has worked. After that, it fails only
while no certificate works at all: a bad update reaches every replica at once,
and must not take them all out of service. The output of --probe leaves out the
healthy directories of a glob.`
	cmd.Flags().StringVar(&q.validFor, "valid-for", "", "Fail if a certificate expires within this time, such as 30d")
	cmd.Flags().BoolVar(&q.probe, "probe", false, "Fail only if the process should get no traffic")
	cmd.MarkFlagsMutuallyExclusive("probe", "valid-for")
	return cmd
}

func reloadCommand() *cobra.Command {
	cmd := new(query).command(http.MethodPost, admin.ReloadRoute)
	cmd.Use, cmd.Short = "reload [--json]", "Makes the running Caddy read its mounts now, and shows the result"
	return cmd
}

func (q *query) command(method, route string) *cobra.Command {
	cmd := &cobra.Command{Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		if q.path != "" {
			route += "?path=" + url.QueryEscape(q.path)
		} else if q.probe {
			route += "?probe"
		}
		list, err := ask[admin.MountList](q, method, route, nil)
		if err == nil && list.Mounts == nil {
			err = errors.New("the admin endpoint gave no list of mounts")
		}
		if err := cmp.Or(err, demandValidity(list.Mounts, q.validFor)); err != nil {
			return err
		}
		fails := func(s status.Status) bool { return s.Troubled() || s.Reason == fault.ExpiresSoon }
		if q.probe {
			fails = func(s status.Status) bool { return !list.Ready && s.Role == status.RoleServer && !s.Serving }
		}
		if err := conclude(cmd.OutOrStdout(), list, q.json, table, fails); err != nil {
			return err
		}
		if q.probe && q.path == "" && !list.Ready {
			return errors.New("not ready")
		}
		return nil
	}}
	cmd.Flags().StringVar(&q.path, "path", "", "Only the mount or glob with this path")
	return q.withFlags(cmd)
}

func (q *query) withFlags(cmd *cobra.Command) *cobra.Command {
	flags := cmd.Flags()
	flags.StringVar(&q.address, "address", "", "Address of the admin endpoint, if it is not the default")
	flags.StringVarP(&q.config, "config", "c", "", "Config file that names the admin endpoint")
	flags.StringVarP(&q.adapter, "adapter", "a", "", "Name of the config adapter to apply")
	flags.BoolVar(&q.json, "json", false, "Print JSON")
	return cmd
}

func ask[A admin.Answer](q *query, method, route string, body io.Reader) (answer A, err error) {
	address, err := q.findAdmin()
	if err != nil {
		return answer, fmt.Errorf("finding the admin endpoint: %w", err)
	}
	resp, err := caddycmd.AdminAPIRequest(address, method, route, nil, body)
	if err != nil {
		// Caddy flattens the error to text.
		if cause, ok := strings.CutPrefix(err.Error(), "performing request: "); ok {
			return answer, fmt.Errorf("no Caddy answers at %s; is it running? (%s)", address, cause)
		}
		var refusal struct{ Error string }
		if _, body, _ := strings.Cut(err.Error(), ": {"); json.Unmarshal([]byte("{"+body), &refusal) == nil && refusal.Error != "" {
			return answer, errors.New(refusal.Error)
		}
		return answer, err
	}
	defer resp.Body.Close()
	if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil {
		return answer, fmt.Errorf("%s did not answer as certmount does: %w", address, err)
	}
	return answer, nil
}

// demandValidity gives the reason expires_soon to each mount that expires within the time of
// --valid-for.
func demandValidity(list []status.Status, flag string) error {
	validFor, err := caddy.ParseDuration(cmp.Or(flag, "0s"))
	if err != nil || validFor < 0 {
		return fmt.Errorf("--valid-for needs a positive duration, such as 30d, not %q", flag)
	}
	for i, s := range list {
		expiry, hasExpiry := s.Expiry()
		expiresSoon := flag != "" && hasExpiry && time.Until(expiry) < validFor
		if expiresSoon && (s.Reason == "" || s.State == status.Pending) {
			f := fault.New(fault.ExpiresSoon, "", "expires at %s, which is within %s", expiry.UTC().Format(time.RFC3339), flag).Fix("renew it")
			list[i].Reason, list[i].Error = f.Reason, f.Message(s.Path)
		}
	}
	return nil
}

// show prints an answer, as JSON or as the result of text.
func show[A admin.Answer](out io.Writer, answer A, asJSON bool, text func() string) error {
	if !asJSON {
		_, err := io.WriteString(out, text())
		return err
	}
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(answer)
}

// findAdmin finds the admin address as caddy reload does, which includes looking for ./Caddyfile.
func (q *query) findAdmin() (string, error) {
	if q.address != "" {
		return q.address, nil
	}
	config, file, _, err := caddycmd.LoadConfig(q.config, q.adapter)
	if err != nil {
		return "", err
	}
	return caddycmd.DetermineAdminAPIAddress("", config, file, q.adapter)
}

// conclude prints the mounts, and returns an error if any of them fails.
func conclude(out io.Writer, answer admin.MountList, asJSON bool, format func([]status.Status, time.Time) string, fails func(status.Status) bool) (err error) {
	list := answer.Mounts
	err = show(out, answer, asJSON, func() string { return format(list, time.Now()) })
	failing := 0
	for _, s := range list {
		if fails(s) {
			failing++
		}
	}
	if failing > 0 {
		return errors.Join(err, fmt.Errorf("%d of %d mounts need attention", failing, len(list)))
	}
	return err
}
