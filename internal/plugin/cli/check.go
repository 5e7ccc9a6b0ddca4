package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/plugin/admin"
	"github.com/certmount/caddy-certmount/internal/plugin/resolve"
	"github.com/certmount/caddy-certmount/internal/plugin/scope"
	"github.com/certmount/caddy-certmount/internal/plugin/site"
	"github.com/certmount/caddy-certmount/internal/release"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A checker reads mounts without a running server. It uses the same code that serves them.
type checker struct {
	role                string
	pair                mount.PairOptions
	trust               mount.TrustOptions
	allow               []string
	trustPath, validFor string
	config, adapter     string
	json                bool
}

func checkCommand() *cobra.Command {
	var c checker
	cmd := &cobra.Command{
		Use:   "check <path>... | check --config <file>",
		Short: "Checks directories and files as Caddy would, with no server",
		Long: `Checks directories, files or globs as Caddy would when it starts. It shows which
files it chose and what they hold. If there is a fault, it shows the cause and
the remedy, and fails.

If you give several paths, as the shell does for live/*, it skips files that
have nothing to serve, such as a README, a key or a CA.

With --config, it checks every mount of a config, using the options and hosts
that the config gives to the mount.`,
		RunE: c.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&c.config, "config", "c", "", "Config file whose mounts to check")
	flags.StringVarP(&c.adapter, "adapter", "a", "", "Name of the config adapter to apply")
	flags.StringVar(&c.role, "role", string(status.RoleServer), "What the files are for: server, client or trust")
	flags.StringVar(&c.pair.Certificate, "certificate", "", "Name of the certificate file")
	flags.StringVar(&c.pair.Key, "key", "", "Name of the key file")
	flags.StringVar(&c.pair.Chain, "chain", "", "Name of a file with intermediates")
	flags.StringVar(&c.pair.PasswordFile, "password-file", "", "Name of the file with the key's password")
	flags.StringSliceVar((*[]string)(&c.pair.Names), "names", nil, "Names that the certificate must cover")
	flags.StringSliceVar(&c.allow, "allow", nil, "Checks to turn off, by reason code")
	flags.StringSliceVar((*[]string)(&c.pair.Hosts), "hosts", nil, "Choose the certificate for these hosts, and fail unless it covers them all")
	flags.StringVar(&c.trustPath, "trust", "", "CA bundle, or its directory, that the chain must verify against")
	flags.BoolVar(&c.pair.SystemRoots, "system-roots", false, "Verify the chain against the system's CAs, in addition to any --trust")
	flags.StringVar(&c.validFor, "valid-for", "", "Fail if a certificate expires within this time, such as 30d")
	flags.BoolVar(&c.pair.ExclusiveNames, "exclusive-names", false, "Do not let two directories of a glob serve the same name")
	flags.StringVar(&c.trust.Bundle, "bundle", "", "Name of the CA bundle (with --role trust)")
	flags.StringVar(&c.trust.CRL, "crl", "", "Name of the CRL file (with --role trust)")
	flags.BoolVar(&c.trust.RequireCRL, "require-crl", false, "Fail if a CRL is missing or past its nextUpdate (with --role trust)")
	flags.StringVar(&c.trust.PeersFile, "peers-file", "", "File of patterns of peers to accept (with --role trust)")
	flags.StringVar(&c.trust.DenyFile, "deny-file", "", "File of patterns of peers to refuse (with --role trust)")
	flags.BoolVar(&c.trust.PerHost, "per-host", false, "The * in the path stands for a host (with --role trust)")
	flags.BoolVar(&c.json, "json", false, "Print JSON")
	return cmd
}

// hasPairFlags reports whether a flag for the roles server and client was given.
func (c *checker) hasPairFlags() bool {
	namesFile := cmp.Or(c.pair.Certificate, c.pair.Key, c.pair.Chain, c.pair.PasswordFile, c.trustPath) != ""
	hasList := len(c.pair.Names) > 0 || len(c.pair.Hosts) > 0 || len(c.allow) > 0
	hasSwitch := c.pair.SystemRoots || c.pair.ExclusiveNames
	return namesFile || hasList || hasSwitch
}

// hasTrustFlags reports whether a flag for the role trust was given.
func (c *checker) hasTrustFlags() bool {
	namesFile := cmp.Or(c.trust.Bundle, c.trust.CRL, c.trust.PeersFile, c.trust.DenyFile) != ""
	return namesFile || c.trust.RequireCRL || c.trust.PerHost
}

func (c *checker) run(cmd *cobra.Command, paths []string) (err error) {
	hasMountFlags := c.hasPairFlags() || c.hasTrustFlags() || cmd.Flags().Changed("role")
	isTrust := c.role == string(status.RoleTrust)
	var list []status.Status
	switch {
	case c.config != "" && (len(paths) > 0 || hasMountFlags):
		return errors.New("--config takes no path and no mount options, since it reads them from the config")
	case c.config != "":
		list, err = inspectConfig(c.config, c.adapter)
	case len(paths) == 0:
		return errors.New("name a path to check, or a config with --config")
	case isTrust && c.hasPairFlags(), !isTrust && c.hasTrustFlags():
		return fmt.Errorf("some of the flags do not apply to the role %s; --help says which flags are for the role trust", c.role)
	default:
		list, err = c.inspectPaths(paths)
	}
	if err := errors.Join(err, demandValidity(list, c.validFor)); err != nil {
		return err
	}
	ready := !slices.ContainsFunc(list, func(s status.Status) bool { return !s.Serving })
	return conclude(cmd.OutOrStdout(), admin.MountList{Mounts: list, Ready: ready, Version: release.Built()}, c.json, details, func(s status.Status) bool {
		return s.Reason != "" || s.Troubled()
	})
}

func (c *checker) inspectPaths(paths []string) (list []status.Status, err error) {
	if len(paths) > 1 && c.role != string(status.RoleTrust) {
		if paths = slices.DeleteFunc(paths, layout.IsBystander); len(paths) == 0 {
			return nil, errors.New("none of the files has a certificate to serve")
		}
	}
	for _, path := range paths {
		found, err := c.inspect(path)
		if err != nil {
			return nil, err
		}
		if len(found) == 1 && found[0].IsGlob() && found[0].State == status.Current {
			return nil, fmt.Errorf("no directory matches %q", path)
		}
		list = append(list, found...)
	}
	return list, nil
}

func (c *checker) inspect(path string) ([]status.Status, error) {
	env := mount.Env{Hub: watch.NewHub(nil), Table: scope.Table(), Report: func(status.Change) {}} // only the final status is shown
	switch role := status.Role(c.role); role {
	case status.RoleTrust:
		return c.inspectTrust(env, path)
	case status.RoleServer, status.RoleClient:
		return c.inspectPairs(env, path, role)
	}
	return nil, fmt.Errorf("unknown role %q; choose server, client or trust", c.role)
}

func (c *checker) inspectTrust(env mount.Env, path string) ([]status.Status, error) {
	o := c.trust
	o.Path, o.PollOnly = path, true
	o, err := resolve.Trust(o)
	if err != nil {
		return nil, err
	}
	source := mount.NewTrustSource(env, o, nil)
	defer source.Close()
	err = source.Read()
	source.Start()
	return status.Fold(source.Statuses()), err
}

func (c *checker) inspectPairs(env mount.Env, path string, role status.Role) ([]status.Status, error) {
	o := c.pair
	o.Path, o.PollOnly, o.Role, o.Allow = path, true, role, fault.Reasons(c.allow)
	if c.trustPath != "" {
		o.Trust = &mount.TrustOptions{Path: c.trustPath, Timing: o.Timing, Optional: o.SystemRoots}
	}
	o, err := resolve.Pair(o)
	if err != nil {
		return nil, err
	}
	if o.Trust != nil {
		trust := mount.NewTrustSource(env, *o.Trust, nil)
		defer trust.Close()
		env.Trust = trust.Single()
		if err := cmp.Or(trust.Read(), env.Trust.Unusable()); err != nil {
			return nil, fmt.Errorf("--trust: %w", err)
		}
		trust.Start()
	}
	source := mount.NewSource(env, &o, nil)
	defer source.Close()
	if err := source.Read(); err != nil {
		return nil, err
	}
	source.Start(nil)
	return site.Inspect(source), nil
}
