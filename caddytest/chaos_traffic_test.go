package caddytest

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// traffic returns the attempts that run beside the steps.
func (c *chaos) traffic() []func() error {
	client := Issuer.Leaf()
	var attempts []func() error
	for _, s := range c.sites {
		attempts = append(attempts, c.intrusions(s), c.whileUp(func() error {
			if err := Request(c.Addr, TLS(s.host, client)); err != nil {
				return fmt.Errorf("a sound client of %s: %w", s.host, err)
			}
			return nil
		}))
	}
	attempts = append(attempts, c.whileUp(c.probe))
	for i, attempt := range attempts {
		attempts[i] = paced(attempt)
	}
	return attempts
}

// paced leaves the processor to the steps on a small machine.
func paced(attempt func() error) func() error {
	tick := time.Tick(20 * time.Millisecond)
	return func() error {
		<-tick
		return attempt()
	}
}

// whileUp excuses an attempt that a reload has reset, or that overlaps a restart.
func (c *chaos) whileUp(attempt func() error) func() error {
	return despiteReloads(func() error {
		before := c.outages.Load()
		err := attempt()
		if before%2 == 1 || c.outages.Load() != before {
			return nil
		}
		return err
	})
}

// intrusions tries the barred clients in turn, also while Caddy stops and starts.
func (c *chaos) intrusions(s *chaosSite) func() error {
	turn := 0
	return func() error {
		turn++
		barred := s.barred.Load()
		client := (*barred)[turn%len(*barred)]
		// If the list was replaced meanwhile, the client may have been let in on purpose.
		if c.admits(s, client) && s.barred.Load() == barred {
			return fmt.Errorf("%s admitted %s", s.host, describeClient(client))
		}
		return nil
	}
}

// probe wants an answer from tls_mount_ready, whichever it is.
func (c *chaos) probe() error {
	client := NewClient(c.Addr, TLS(c.fleets[0].host(0), nil), false)
	defer client.CloseIdleConnections()
	if _, err := client.Fetch("/ready"); err != nil && !errors.Is(err, StatusError(http.StatusServiceUnavailable)) {
		return fmt.Errorf("the readiness probe: %w", err)
	}
	return nil
}

// admits does not verify the server, so that a bad server pair hides no admission.
func (c *chaos) admits(s *chaosSite, client *pki.Cert) bool {
	config := TLS(s.host, client)
	config.InsecureSkipVerify = true
	return Request(c.Addr, config) == nil
}

func describeClient(client *pki.Cert) string {
	if client == nil {
		return "a client with no certificate"
	}
	return fmt.Sprintf("serial %x of %s", client.SerialNumber, client.Issuer.CommonName)
}

func (c *chaos) openStream(s *chaosSite, client *pki.Cert) (duplex, error) {
	return dialStream(c.t.Context(), NewClient(c.Addr, TLS(s.host, client), true), false)
}

// holdStreams opens a stream to each site, and one more whose intermediate is about
// to expire. Caddy has to keep judging them all, without spinning.
func (c *chaos) holdStreams() {
	for _, s := range c.sites {
		stream, err := c.openStream(s, Issuer.Leaf())
		must(c.t, err)
		c.held = append(c.held, stream)
	}
	c.await("a stream opens before its intermediate expires", func() bool {
		brief := Root.Intermediate("brief", pki.Valid(-time.Hour, 2*time.Second))
		stream, err := c.openStream(c.sites[0], brief.Leaf())
		if err == nil {
			c.held, c.heldExpiry = append(c.held, stream), brief.NotAfter
		}
		return err == nil
	})
}

func (c *chaos) closeHeld() {
	for _, stream := range c.held {
		_ = stream.Close() // Caddy may have gone
	}
	c.held = nil
}
