package caddytest

import (
	"fmt"
	"testing"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func TestRefusedClientsLeaveNothingInMemory(t *testing.T) {
	t.Parallel()
	// Short URIs are small on the wire and large once parsed.
	var names []string
	for i := range 4000 {
		names = append(names, fmt.Sprint("a://", i))
	}
	c, _ := guarded(t, trust(Root))
	stranger := pki.NewCA("stranger")
	wantError(t, Request(c.Addr, TLS(pki.Name, stranger.Leaf())))
	before := c.Heap()
	for range 40 {
		wantError(t, Request(c.Addr, TLS(pki.Name, stranger.Leaf(pki.Names(names...)))))
	}
	if grown := c.Heap() - before; grown > 4<<20 {
		t.Fatalf("the live heap grew by %d KiB", grown>>10)
	}
}
