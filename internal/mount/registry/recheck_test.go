package registry

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certmount/caddy-certmount/internal/disk/watch"
)

// A hangingSource never finishes a check.
type hangingSource struct {
	Source
	checks int
}

func (s *hangingSource) Check(ctx context.Context, _ string, _ watch.Cause) {
	s.checks++
	<-ctx.Done()
}

func TestHangingSourcesDelayAReloadByOneTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		scope, source, began := New(nil).NewScope(false), new(hangingSource), time.Now()
		for range 3 {
			scope.recheck(source)
		}
		if waited := time.Since(began); waited != recheckTimeout {
			t.Errorf("the reload waited %v, want %v", waited, recheckTimeout)
		}
		if source.checks != 3 {
			t.Errorf("%d of 3 sources were asked to read their files", source.checks)
		}
	})
}
