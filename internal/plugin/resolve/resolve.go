// Package resolve puts a mount's options into a normal form, so that equivalent options compare
// equal. It replaces placeholders, fills in defaults and refuses options that cannot work.
package resolve

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/certmount/caddy-certmount/internal/mount"
	"github.com/certmount/caddy-certmount/internal/pki/policy"
)

const (
	defaultPollInterval = 10 * time.Second
	defaultSettle       = 100 * time.Millisecond
	defaultRemoveAfter  = time.Minute
)

// Pair resolves the options of a mount that holds a certificate and key, or of a glob of such
// mounts.
func Pair(o mount.PairOptions) (mount.PairOptions, error) {
	o.Names, o.Hosts = slices.Clone(o.Names), Hosts(o.Hosts)
	values := []*string{&o.Certificate, &o.Key, &o.Chain, &o.PasswordFile}
	for i := range o.Names {
		values = append(values, &o.Names[i])
	}
	if err := Path(&o.Path, values...); err != nil {
		return o, err
	}
	o.GivenNames = slices.Sorted(slices.Values(o.Names))
	for i, name := range o.Names {
		o.Names[i] = policy.Normal(name)
	}
	slices.Sort(o.Names)
	o.Glob = !o.Literal && mount.IsGlob(o.Path)
	if err := errors.Join(Validate(o), timing(&o.Timing)); err != nil {
		return o, fmt.Errorf("%s: %w", o.Path, err)
	}
	if (o.Bootstrap || o.Persist) && len(o.Names)+len(o.Hosts) == 0 {
		return o, fmt.Errorf("%s: bootstrap and persist need names; set the names option, or give the site a host name", o.Path)
	}
	if o.Glob {
		o.RemoveAfter = cmp.Or(o.RemoveAfter, defaultRemoveAfter)
	} else {
		o.RemoveAfter, o.ExclusiveNames = 0, false
	}
	o.HasTrust = o.Trust != nil || o.SystemRoots
	if o.Trust == nil {
		return o, nil
	}
	trust, err := Trust(*o.Trust)
	if err != nil {
		return o, fmt.Errorf("%s: trust: %w", o.Path, err)
	}
	o.Trust = &trust
	return o, nil
}

// Validate checks the options of a pair against each other. It reads no file.
func Validate(o mount.PairOptions) error {
	for _, reason := range o.Allow {
		if err := reason.CheckAllowable(); err != nil {
			return err
		}
	}
	isGlob := o.Glob || !o.Literal && mount.IsSurelyGlob(o.Path)
	switch {
	case isGlob && (o.Bootstrap || o.Persist):
		return errors.New("bootstrap and persist do not apply to a glob")
	case slices.Contains(o.Names, ""):
		return errors.New("the names option has an empty name")
	case o.RemoveAfter < 0:
		return errors.New("remove_after must be positive")
	case o.Literal:
		return nil
	}
	return mount.ValidateGlob(o.Path)
}

// Trust resolves the options of a trust mount.
func Trust(o mount.TrustOptions) (mount.TrustOptions, error) {
	if err := Path(&o.Path, &o.Bundle, &o.CRL, &o.PeersFile, &o.DenyFile); err != nil {
		return o, err
	}
	o.MorePaths = slices.Clone(o.MorePaths)
	for i := range o.MorePaths {
		if err := Path(&o.MorePaths[i]); err != nil {
			return o, err
		}
	}
	if err := errors.Join(validateTrust(o), timing(&o.Timing)); err != nil {
		return o, fmt.Errorf("%s: %w", o.Path, err)
	}
	return o, nil
}

func validateTrust(o mount.TrustOptions) error {
	switch {
	case o.KeepRemovedCAs < 0:
		return errors.New("keep_removed_cas must be positive")
	case o.PerHost:
		return mount.ValidatePerHost(o)
	case !o.Literal && slices.ContainsFunc(append([]string{o.Path}, o.MorePaths...), mount.IsGlob):
		return errors.New("a trust mount cannot be a glob; to trust several files, put the glob in the bundle option; to give each host its own CAs, set per_host")
	}
	return nil
}

func timing(t *mount.Timing) error {
	if t.PollInterval < 0 || t.Settle < 0 {
		return errors.New("poll_interval and settle must be positive")
	}
	t.PollInterval, t.Settle = cmp.Or(t.PollInterval, defaultPollInterval), cmp.Or(t.Settle, defaultSettle)
	return nil
}

// Hosts returns the hosts in normal form, sorted. It leaves out a host whose placeholder is known
// only at request time.
func Hosts(hosts []string) (resolved []string) {
	replacer := caddy.NewReplacer()
	for _, host := range hosts {
		if host, err := replacer.ReplaceOrErr(host, true, true); err == nil {
			resolved = append(resolved, policy.Normal(host))
		}
	}
	slices.Sort(resolved)
	return slices.Compact(resolved)
}

// Path replaces the placeholders in path and in others, and makes path absolute.
func Path(path *string, others ...*string) (err error) {
	if *path == "" {
		return errors.New("a mount needs a path")
	}
	for _, value := range append(others, path) {
		if !strings.Contains(*value, "{") {
			continue
		}
		expanded, err := caddy.NewReplacer().ReplaceOrErr(*value, true, true)
		if err != nil {
			return fmt.Errorf("%s: %w", *value, err)
		}
		*value = expanded
	}
	*path, err = filepath.Abs(*path)
	return err
}
