package certmount

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/spf13/cobra"

	"github.com/certmount/caddy-certmount/internal/discover"
	"github.com/certmount/caddy-certmount/internal/disk/layout"
	"github.com/certmount/caddy-certmount/internal/disk/watch"
	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/mount/registry"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
	"github.com/certmount/caddy-certmount/internal/status"
	"github.com/certmount/caddy-certmount/internal/status/fault"
)

// A checker reads directories with no server, through the code that serves them.
type checker struct {
	role                string
	pair                PairMount
	trust               TrustMount
	hosts               []string
	trustPath, validFor string
	systemRoots         bool
	exclusiveNames      bool
	json                bool
}

func checkCommand() *cobra.Command {
	var c checker
	cmd := &cobra.Command{
		Use:   "check <path>...",
		Short: "Checks directories and files as Caddy would, with no server",
		Long: `Checks directories, files or globs of either, as a starting Caddy would. It
shows the files chosen and what they hold, and for a fault the cause and the
remedy. It fails if there is a fault.

Among several paths, as a shell makes of live/*, it passes over the files that
have nothing to serve, such as a README, a key or a CA.`,
		Args: cobra.MinimumNArgs(1),
		RunE: c.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&c.role, "role", string(status.RoleServer), "What the files are for: server, client or trust")
	flags.StringVar(&c.pair.Certificate, "certificate", "", "Name of the certificate file")
	flags.StringVar(&c.pair.Key, "key", "", "Name of the key file")
	flags.StringVar(&c.pair.Chain, "chain", "", "Name of a file with intermediates")
	flags.StringVar(&c.pair.PasswordFile, "password-file", "", "Name of the file with the key's password")
	flags.StringSliceVar(&c.pair.Names, "names", nil, "Names that the certificate must cover")
	flags.StringSliceVar(&c.pair.Allow, "allow", nil, "Reasons that are no fault")
	flags.StringSliceVar(&c.hosts, "hosts", nil, "Pick the pair for these names, and warn of one that it does not cover")
	flags.StringVar(&c.trustPath, "trust", "", "CA bundle, or its directory, that the chain must verify against")
	flags.BoolVar(&c.systemRoots, "system-roots", false, "The chain may also verify against the system's CAs, and must if there is no --trust")
	flags.StringVar(&c.validFor, "valid-for", "", "Fail on what expires sooner than this, such as 30d")
	flags.BoolVar(&c.exclusiveNames, "exclusive-names", false, "Let no two mounts of a glob share a name")
	flags.StringVar(&c.trust.Bundle, "bundle", "", "Name of the CA bundle, in the role trust")
	flags.StringVar(&c.trust.CRL, "crl", "", "Name of the revocation lists' file, in the role trust")
	flags.BoolVar(&c.trust.requireCRL, "require-crl", false, "Fail on a revocation list that is missing or overdue, in the role trust")
	flags.BoolVar(&c.json, "json", false, "Print JSON")
	return cmd
}

func (c *checker) run(cmd *cobra.Command, paths []string) error {
	pairFlags := c.pair.Certificate+c.pair.Key+c.pair.Chain+c.pair.PasswordFile+c.trustPath != "" || len(c.pair.Names)+len(c.pair.Allow)+len(c.hosts) > 0 || c.systemRoots
	if isTrust := c.role == string(status.RoleTrust); isTrust && pairFlags || !isTrust && (c.trust.Bundle+c.trust.CRL != "" || c.trust.requireCRL) {
		return fmt.Errorf("some of the flags do not apply to the role %s", c.role)
	}
	validFor, err := caddy.ParseDuration(cmp.Or(c.validFor, "0s"))
	if err != nil || validFor < 0 {
		return fmt.Errorf("--valid-for needs a positive duration, such as 30d, and not %q", c.validFor)
	}
	if len(paths) > 1 && c.role != string(status.RoleTrust) {
		if paths = slices.DeleteFunc(paths, layout.IsBystander); len(paths) == 0 {
			return errors.New("none of the files has a certificate to serve")
		}
	}
	var list []status.Status
	for _, path := range paths {
		source, err := c.inspect(path)
		if err != nil {
			return err
		}
		found := registry.Statuses(source)
		if source.Close(); found[0].IsGlob() && found[0].State == status.Current {
			return fmt.Errorf("no directory matches %q", path)
		}
		for _, s := range found {
			list = append(list, c.review(s, validFor))
		}
	}
	return conclude(cmd.OutOrStdout(), list, c.json, status.Details, func(s status.Status) bool {
		return s.Reason != "" || s.Troubled(time.Now())
	})
}

// review adds what only the flags ask for.
func (c *checker) review(s status.Status, validFor time.Duration) status.Status {
	if expiry, ok := s.Expiry(); ok && s.Reason == "" && time.Until(expiry) < validFor {
		f := fault.New(fault.ExpiresSoon, "", "expires at %s, which is within %s", expiry.UTC().Format(time.RFC3339), c.validFor).Fix("renew it")
		s.Reason, s.Error = f.Reason, f.Message(s.Path)
	}
	for _, host := range resolveHosts(c.hosts) {
		if s.Served != nil && s.Glob == "" && !policy.Coverage(s.Served.Names).Covers(host) {
			s.Warnings = append(s.Warnings, uncoveredWarning(host))
		}
	}
	return s
}

func (c *checker) inspect(path string) (registry.Source, error) {
	env := mount.Env{Hub: watch.NewHub(nil), Report: func(status.Change) {}} // the status says it all
	c.pair.Path, c.pair.PollOnly = path, true
	c.trust.Path, c.trust.PollOnly = path, true
	switch role := status.Role(c.role); role {
	case status.RoleTrust:
		o, err := c.trust.resolve()
		if err != nil {
			return nil, err
		}
		return begin(mount.NewTrust(env, o, nil)), nil
	case status.RoleServer, status.RoleClient:
		if c.trustPath != "" || c.systemRoots {
			c.pair.Trust = &UpstreamTrust{TrustMount: TrustMount{Path: c.trustPath, Timing: c.pair.Timing}, SystemRoots: c.systemRoots}
		}
		o, err := c.pair.resolve(role)
		if err != nil {
			return nil, err
		}
		if o.Hosts = resolveHosts(c.hosts); o.Trust != nil {
			env.Trust = mount.NewTrust(env, *o.Trust, nil)
			defer env.Trust.Close()
			if err := env.Trust.Start(); err != nil {
				return nil, fmt.Errorf("--trust: %w", err)
			}
		}
		if !discover.IsGlob(o.Path) {
			return begin(mount.NewPair(env, o, nil)), nil
		}
		o.ExclusiveNames = c.exclusiveNames
		if err := discover.Validate(o.Path); err != nil {
			return nil, err
		}
		glob := discover.New(env, o, nil)
		return glob, glob.Start()
	default:
		return nil, fmt.Errorf("unknown role %q; choose server, client or trust", c.role)
	}
}

// begin starts a mount even if it has nothing to serve, so that its status says why.
func begin[M interface {
	registry.Source
	Start() error
	Begin()
}](m M) M {
	if m.Start() != nil {
		m.Begin()
	}
	return m
}
