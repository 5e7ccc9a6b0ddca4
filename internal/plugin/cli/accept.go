package cli

import (
	"errors"
	"net/http"
	"net/url"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/certmount/caddy-certmount/internal/plugin/admin"
)

func acceptCommand() *cobra.Command {
	var (
		q    query
		role string
	)
	cmd := &cobra.Command{
		Use:   "accept --path <mount> [--role trust]",
		Short: "Tells the running Caddy to serve the files that a mount has held back",
		Long: `Tells the running Caddy that a change to a mount's files is intended. Use it
when Caddy has held the new certificate back, or keeps an earlier certificate in
use. The mount forgets its earlier certificates, also in storage, and serves the
files as a new mount would. If the path is a tenant whose directory is gone, the
tenant is dropped at once.

With --role trust, the command acts on the trust mount at that path instead.
That mount forgets the CAs and CRLs that are no longer on disk.

The command acts once and on one process, so run it on every replica. It fails
if the files are unusable. It also fails if there is nothing to forget, as on a
replica whose new files have not arrived yet.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if q.path == "" {
				return errors.New("name the mount with --path")
			}
			path, err := filepath.Abs(q.path)
			if err != nil {
				return err
			}
			answer, err := ask[admin.AcceptAnswer](&q, http.MethodPost, admin.AcceptRoute+"?"+url.Values{"path": {path}, "role": {role}}.Encode(), nil)
			if err != nil {
				return err
			}
			return show(cmd.OutOrStdout(), answer, q.json, func() string { return describeAccepted(answer) })
		},
	}
	cmd.Flags().StringVar(&q.path, "path", "", "Path of the mount, as status shows it")
	cmd.Flags().StringVar(&role, "role", "", "Set to trust to act on the trust mount at the path")
	return q.withFlags(cmd)
}

func describeAccepted(answer admin.AcceptAnswer) string {
	var b strings.Builder
	for _, serial := range answer.Accepted {
		b.WriteString("accepted serial " + serial + "\n")
	}
	if answer.Dropped {
		b.WriteString("dropped the tenant, whose directory is gone\n")
	} else if len(answer.Accepted) == 0 {
		b.WriteString("accepted the CAs and CRLs on disk\n")
	}
	if len(answer.Mounts) > 0 {
		b.WriteString("\n" + table(answer.Mounts, time.Now()))
	}
	return b.String()
}
