package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/certmount/caddy-certmount/internal/status"
)

// width is the number of columns of the narrowest terminal.
const width = 80

// table lists the mounts, the worst first, followed by their errors and warnings.
func table(mounts []status.Status, now time.Time) string {
	if len(mounts) == 0 {
		return "No mounts are configured.\n"
	}
	mounts = slices.Clone(mounts)
	slices.SortStableFunc(mounts, func(a, b status.Status) int { return cmp.Compare(b.Urgency(), a.Urgency()) })

	var rows, notes strings.Builder
	columns := tabwriter.NewWriter(&rows, 0, 0, 2, ' ', 0)
	row := func(cells ...string) { _, _ = fmt.Fprintln(columns, strings.Join(cells, "\t")) } // a Builder never fails
	row("STATE", "ROLE", "EXPIRES", "REASON", "NAMES", "PATH")
	for _, s := range mounts {
		expires, path := "-", s.Path
		if expiry, ok := s.Expiry(); ok {
			expires = relative(expiry, now)
		}
		if s.File != "" {
			path += " (" + s.File + ")"
		}
		// The path comes last and whole, since people copy it.
		row(string(s.State), string(s.Role), expires, cmp.Or(string(s.Reason), "-"), firstName(s.Served), path)
		if s.Error != "" {
			notes.WriteString("\n" + wrap(s.Error, "  "))
		}
		if r := s.LastRefusal; r != nil {
			notes.WriteString("\n" + wrap(fmt.Sprintf("%s: last refused a peer %s: %s (%s)", s.Path, relative(r.Time, now), cmp.Or(r.Subject, "no subject"), r.Reason), "  "))
		}
		for _, warning := range s.Warnings {
			notes.WriteString("\n" + wrap(s.Path+": warning: "+warning, "  "))
		}
	}
	_ = columns.Flush()
	return rows.String() + notes.String()
}

// firstName returns a certificate's first name, and how many more it has. c may be nil.
func firstName(c *status.Summary) string {
	switch {
	case c == nil || len(c.Names) == 0:
		return "-"
	case len(c.Names) > 1:
		return fmt.Sprintf("%s +%d", c.Names[0], len(c.Names)-1)
	}
	return c.Names[0]
}

// details describes the files of each mount in full.
func details(mounts []status.Status, now time.Time) string {
	if len(mounts) == 0 {
		return table(nil, now)
	}
	var sections []string
	for _, s := range mounts {
		result := "ok"
		if s.Reason != "" {
			result = string(s.Reason)
		}
		var b section
		b.WriteString(s.Path + ": " + result + "\n")
		b.field("role", string(s.Role))
		b.field("files", strings.Join(s.Files, ", "))
		if s.OnDisk != nil && s.Role == status.RoleTrust {
			b.trust(s.OnDisk, now)
		} else if s.OnDisk != nil {
			b.certificate(s.OnDisk, now)
		}
		if s.PeerPatterns != nil {
			b.field("peers", fmt.Sprint(*s.PeerPatterns, " patterns from the file"))
		}
		if s.DenyPatterns != nil {
			b.field("deny", fmt.Sprint(*s.DenyPatterns, " patterns from the file"))
		}
		for _, warning := range s.Warnings {
			if s.Error == "" || !strings.HasSuffix(warning, s.Error) {
				b.field("warning", warning)
			}
		}
		b.field("fault", s.Error)
		sections = append(sections, b.String())
	}
	return strings.Join(sections, "\n")
}

type section struct{ strings.Builder }

func (b *section) field(label, value string) {
	const indent = "             "
	if value != "" {
		b.WriteString(wrap(fmt.Sprintf("  %-*s%s", len(indent)-2, label, value), indent))
	}
}

func (b *section) certificate(c *status.Summary, now time.Time) {
	b.field("subject", c.Subject)
	b.field("names", strings.Join(c.Names, ", "))
	b.field("key", c.KeyType)
	b.field("issuer", c.Issuer)
	for _, subject := range c.Chain {
		b.field("chain", subject)
	}
	b.field("serial", c.Serial)
	b.field("sha256", c.SHA256)
	b.field("starts", moment(c.NotBefore, now))
	b.field("expires", moment(c.NotAfter, now))
}

func (b *section) trust(t *status.Summary, now time.Time) {
	for _, ca := range t.CAs {
		b.field("ca", ca.Subject+", "+ca.KeyType+", expires "+moment(ca.NotAfter, now))
	}
	for _, crl := range t.CRLs {
		b.field("crl", fmt.Sprintf("%s, %d revoked, issued %s", crl.Issuer, crl.Revoked, moment(crl.ThisUpdate, now)))
	}
}

func moment(t, now time.Time) string {
	return t.UTC().Format(time.RFC3339) + " (" + relative(t, now) + ")"
}

func relative(t, now time.Time) string {
	const day = 24 * time.Hour
	// Sub would saturate: certificates may last until the year 9999.
	seconds := t.Unix() - now.Unix()
	format := "in %d%s"
	if seconds <= 0 {
		format, seconds = "%d%s ago", -seconds
	}
	for _, unit := range []struct {
		size time.Duration
		name string
	}{{day, "d"}, {time.Hour, "h"}, {time.Minute, "m"}} {
		if n := seconds / int64(unit.size.Seconds()); n >= 2 {
			return fmt.Sprintf(format, n, unit.name)
		}
	}
	return fmt.Sprintf(format, seconds, "s")
}

// wrap breaks a line at spaces, and never within a word or the indent.
func wrap(line, indent string) string {
	var out strings.Builder
	for len(line) > width {
		cut := strings.LastIndexByte(line[:width+1], ' ')
		if cut <= len(indent) {
			rest := strings.IndexByte(line[width:], ' ')
			if rest < 0 {
				break
			}
			cut = width + rest
		}
		out.WriteString(line[:cut] + "\n")
		line = indent + line[cut+1:]
	}
	return out.String() + line + "\n"
}
