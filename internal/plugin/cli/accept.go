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
		Short: "Tells the running Caddy that the files of a mount are meant",
		Long: `Tells the running Caddy that the files of a mount are meant, although a guard
has held them back or kept an earlier certificate in use. The mount forgets its
earlier certificates, in storage too, and serves the files as a new mount would.
A tenant whose directory is gone is dropped at once.

With --role trust it acts on the trust mount at that path instead, which forgets
the CAs and revocation lists that are no longer on disk.

It acts once and on one process, so run it on every replica. It fails if the
files are unusable, or if there is nothing to forget, as on a replica whose new
files have not arrived yet.`,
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
	cmd.Flags().StringVar(&role, "role", "", "With trust, act on the trust mount at the path")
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
		b.WriteString("accepted the CAs and revocation lists on disk\n")
	}
	if len(answer.Mounts) > 0 {
		b.WriteString("\n" + table(answer.Mounts, time.Now()))
	}
	return b.String()
}
