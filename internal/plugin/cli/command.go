// Package cli has the commands of caddy certmount, and their tables.
package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/status"
)

// Command is caddy certmount.
var Command = caddycmd.Command{
	Name:  "certmount",
	Short: "Checks mounted certificates, and shows what Caddy serves of them",
	CobraFunc: func(cmd *cobra.Command) {
		// A mistyped subcommand must not pass as a readiness probe.
		cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
		cmd.AddCommand(checkCommand(), statusCommand(), reloadCommand())
	},
}

// A query is a request to the running Caddy.
type query struct {
	address, config, adapter, path string
	json, probe                    bool
}

func statusCommand() *cobra.Command {
	var q query
	cmd := q.command(http.MethodGet, admin.StatusRoute)
	cmd.Use, cmd.Short = "status [--probe] [--json]", "Shows the mounts of the running Caddy, problems first"
	cmd.Long = `Shows the mounts of the running Caddy, problems first. It fails if one is stale
or failed, or serves a certificate that does not work.

With --probe it fails until each server mount of the first config has worked, and
after that only while nothing works. Use that for readiness: a bad update reaches
every replica at once, and must not take them all out of service. It leaves out
the healthy directories of a glob.`
	cmd.Flags().BoolVar(&q.probe, "probe", false, "Fail only if the process should get no traffic")
	return cmd
}

func reloadCommand() *cobra.Command {
	cmd := new(query).command(http.MethodPost, admin.ReloadRoute)
	cmd.Use, cmd.Short = "reload [--json]", "Has the running Caddy read its mounts now, and shows the result"
	return cmd
}

func (q *query) command(method, route string) *cobra.Command {
	cmd := &cobra.Command{Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		list, err := q.ask(method, route)
		if err != nil {
			return err
		}
		fails := status.Status.Troubled
		if q.probe {
			fails = func(s status.Status) bool { return !list.Ready && s.Role == status.RoleServer && !s.Serving }
		}
		if err := conclude(cmd.OutOrStdout(), *list, q.json, table, fails); err != nil || !q.probe || list.Ready || q.path != "" {
			return err
		}
		return errors.New("not ready")
	}}
	flags := cmd.Flags()
	flags.StringVar(&q.address, "address", "", "Address of the admin endpoint, if it is not the default")
	flags.StringVarP(&q.config, "config", "c", "", "Config file that names the admin endpoint")
	flags.StringVarP(&q.adapter, "adapter", "a", "", "Name of the config adapter to apply")
	flags.StringVar(&q.path, "path", "", "Only the mount or glob with this path")
	flags.BoolVar(&q.json, "json", false, "Print JSON")
	return cmd
}

func (q *query) ask(method, route string) (*admin.MountList, error) {
	address, err := q.findAdmin()
	if err != nil {
		return nil, fmt.Errorf("finding the admin endpoint: %w", err)
	}
	if q.path != "" {
		route += "?path=" + url.QueryEscape(q.path)
	} else if q.probe {
		route += "?probe"
	}
	resp, err := caddycmd.AdminAPIRequest(address, method, route, nil, nil)
	if err != nil {
		// Caddy flattens the error to text.
		if cause, ok := strings.CutPrefix(err.Error(), "performing request: "); ok {
			return nil, fmt.Errorf("no Caddy answers at %s; is it running? (%s)", address, cause)
		}
		return nil, err
	}
	defer resp.Body.Close()
	var answer admin.MountList
	if err := json.NewDecoder(resp.Body).Decode(&answer); err != nil || answer.Mounts == nil {
		return nil, errors.Join(fmt.Errorf("%s gave no list of mounts", address), err)
	}
	return &answer, nil
}

// findAdmin does as caddy reload does, which also looks for ./Caddyfile.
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
	if asJSON {
		encoder := json.NewEncoder(out)
		encoder.SetIndent("", "  ")
		err = encoder.Encode(answer)
	} else {
		_, err = io.WriteString(out, format(list, time.Now()))
	}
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
