package cli

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

func explainCommand() *cobra.Command {
	var (
		q    query
		peer string
	)
	cmd := &cobra.Command{
		Use:   "explain <name> | explain --peer <file>",
		Short: "Says which certificate a name gets, or why a peer is refused",
		Long: `Says which certificate the running Caddy serves for a name, why it chose that
certificate, and whether the certificate works. The command fails if it does not
work.

With --peer, it reads a certificate chain, leaf first, and says whether each
verifier and transport accepts it. No private key is needed or sent. The command
fails if all of them refuse the chain.`,
		RunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case peer == "" && len(args) == 1:
				return explainName(cmd.OutOrStdout(), &q, args[0])
			case peer != "" && len(args) == 0:
				return explainPeer(cmd.OutOrStdout(), &q, peer)
			}
			return errors.New("give one name, or a file with --peer")
		},
	}
	cmd.Flags().StringVar(&peer, "peer", "", "File with the chain of a client or an upstream")
	return q.withFlags(cmd)
}

func explainName(out io.Writer, q *query, name string) error {
	answer, err := ask[admin.NameAnswer](q, http.MethodGet, admin.ExplainRoute+"?name="+url.QueryEscape(name), nil)
	if err == nil {
		err = show(out, answer, q.json, func() string { return describeName(answer, time.Now()) })
	}
	switch {
	case err != nil || answer.Works:
		return err
	case len(answer.Servers) == 0:
		return fmt.Errorf("no HTTP server has TLS, so none serves %s", answer.Name)
	}
	return fmt.Errorf("%s does not work", answer.Name)
}

func describeName(answer admin.NameAnswer, now time.Time) string {
	origin := func(c *status.Choice) string { return cmp.Or(c.Path, "Caddy's own") }
	var sections []string
	for _, e := range answer.Servers {
		var b section
		b.WriteString(fault.Printable(answer.Name+" on "+strings.Join(e.Listen, ", ")) + ": " + cmp.Or(string(e.Reason), "works") + "\n")
		if c := e.Served; c != nil {
			b.field("served", origin(c))
			b.field("why", c.Why)
			b.certificate(c.Summary, now)
		}
		b.field("fault", e.Error)
		for _, other := range e.Others {
			b.field("not", origin(&other)+", serial "+other.Serial+": "+other.Why)
		}
		for _, m := range e.Mounts {
			b.field("mount", string(m.State)+": "+m.Error)
		}
		sections = append(sections, b.String())
	}
	return strings.Join(sections, "\n")
}

func explainPeer(out io.Writer, q *query, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, certfile.MaxPairFile+1))
	if err != nil || len(data) > certfile.MaxPairFile {
		return cmp.Or(err, fmt.Errorf("%s is larger than 1 MiB", fault.Printable(path)))
	}
	chain, f := certfile.ParseChain(certfile.File{Data: data})
	if f != nil {
		return errors.New(f.Message(path))
	}
	answer, err := ask[admin.PeerAnswer](q, http.MethodPost, admin.ExplainRoute, bytes.NewReader(certfile.EncodeChain(chain[0], chain[1:])))
	if err == nil {
		err = show(out, answer, q.json, func() string { return describePeer(answer) })
	}
	switch {
	case err != nil || answer.Accepted:
		return err
	case len(answer.Verdicts) == 0:
		return errors.New("the config has no verifier and no transport with a trust mount")
	}
	return errors.New("the peer is refused everywhere")
}

func describePeer(answer admin.PeerAnswer) string {
	var b section
	if p := answer.Peer; p != nil {
		b.WriteString(wrap(cmp.Or(p.Subject, policy.Abridge(p.Names))+", serial "+p.Serial+", from "+p.Issuer, "  "))
	}
	for _, pattern := range answer.Patterns {
		b.WriteString("  pattern    " + pattern + "\n") // on one line, since people copy it
	}
	for _, v := range answer.Verdicts {
		b.WriteString("\n" + v.Module + " " + v.Path + ": " + cmp.Or(v.Reason, "accepted") + "\n")
		if len(v.Where) > 0 {
			b.field("on", policy.Abridge(v.Where))
		}
		b.field("fault", v.Error)
		if v.Accepted && v.Module == "transport" {
			b.field("note", "the certificate must also cover the upstream's host name, unless a peers pattern matches one of its names or its key")
		}
	}
	return b.String()
}
