package mtls

import (
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/certmount/caddy-certmount/internal/pki/certfile"
	"github.com/certmount/caddy-certmount/internal/pki/trust"
)

var errBroken = errors.New("broken")

// A fakePool answers by the request's path, and counts what is done to it.
type fakePool struct {
	credentials                   Credentials
	requests, idleClosed, cleaned atomic.Int32
}

// upgraded is the body of a 101, which the proxy also writes to.
type upgraded struct{ io.ReadWriteCloser }

func (p *fakePool) RoundTrip(req *http.Request) (*http.Response, error) {
	p.requests.Add(1)
	switch req.URL.Path {
	case "/error":
		return nil, errBroken
	case "/empty":
		return &http.Response{StatusCode: http.StatusNoContent, Body: http.NoBody}, nil
	case "/upgrade":
		return &http.Response{StatusCode: http.StatusSwitchingProtocols, Body: upgraded{}}, nil
	}
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("hello"))}, nil
}

func (p *fakePool) CloseIdleConnections() { p.idleClosed.Add(1) }

func (p *fakePool) Cleanup() error {
	p.cleaned.Add(1)
	return nil
}

// A rig is a switch on a fake clock, and the pools that it has made.
type rig struct {
	*Switch
	t     *testing.T
	pools []*fakePool
	err   error // of making a pool
}

func run(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t}
		r.Switch = NewSwitch(func(credentials Credentials) (Pool, error) {
			if r.err != nil {
				return nil, r.err
			}
			r.pools = append(r.pools, &fakePool{credentials: credentials})
			return r.pools[len(r.pools)-1], nil
		})
		test(t, r)
	})
}

// get returns the body of an answer, still open.
func (r *rig) get(path string) (io.ReadCloser, error) {
	req, err := http.NewRequest(http.MethodGet, "https://backend.test"+path, nil)
	if err != nil {
		r.t.Fatal(err)
	}
	resp, err := r.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	return resp.Body, nil
}

func (r *rig) begin() io.Closer {
	r.t.Helper()
	body, err := r.get("/")
	if err != nil {
		r.t.Fatal(err)
	}
	return body
}

// wantCleaned lets all timers fire first.
func (r *rig) wantCleaned(pool int, want int32) {
	r.t.Helper()
	time.Sleep(10 * linger)
	if got := r.pools[pool].cleaned.Load(); got != want {
		r.t.Errorf("pool %d was cleaned up %d times, want %d", pool, got, want)
	}
}

func TestRequestsShareOnePool(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		if err := r.Prepare(); err != nil {
			t.Fatal(err)
		}
		r.begin().Close()
		r.begin().Close()
		if len(r.pools) != 1 {
			t.Fatalf("it made %d pools", len(r.pools))
		}
		r.wantCleaned(0, 0)
		if r.pools[0].idleClosed.Load() > 0 {
			t.Error("the current pool lost its idle connections")
		}
	})
}

func TestNewCredentialsGetANewPool(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		cas, identity := new(trust.Trust), new(certfile.Pair)
		r.SetTrust(cas)
		r.begin().Close()
		r.SetIdentity(new(certfile.Pair))
		r.SetIdentity(identity)
		r.begin().Close()
		if len(r.pools) != 2 {
			t.Fatalf("it made %d pools, want one for each request", len(r.pools))
		}
		for i, want := range []Credentials{{Trust: cas}, {Trust: cas, Identity: identity}} {
			if r.pools[i].credentials != want {
				t.Errorf("pool %d has the wrong credentials", i)
			}
			if n := r.pools[i].requests.Load(); n != 1 {
				t.Errorf("pool %d had %d requests", i, n)
			}
		}
		r.wantCleaned(0, 1)
		r.wantCleaned(1, 0)
	})
}

func TestOldPoolDrains(t *testing.T) {
	for name, retire := range map[string]func(*Switch){
		"new trust":    func(s *Switch) { s.SetTrust(new(trust.Trust)) },
		"new identity": func(s *Switch) { s.SetIdentity(new(certfile.Pair)) },
		"closed":       (*Switch).Close,
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				first, second := r.begin(), r.begin()
				retire(r.Switch)
				if synctest.Wait(); r.pools[0].idleClosed.Load() == 0 {
					t.Error("idle connections stay open")
				}
				first.Close()
				first.Close() // must not count for the second
				r.wantCleaned(0, 0)
				second.Close()
				r.wantCleaned(0, 1)
			})
		})
	}
}

func TestAnswerWithNoBodyHoldsNoPool(t *testing.T) {
	for path, want := range map[string]error{"/error": errBroken, "/empty": nil, "/upgrade": nil} {
		t.Run(path[1:], func(t *testing.T) {
			run(t, func(t *testing.T, r *rig) {
				if _, err := r.get(path); !errors.Is(err, want) {
					t.Fatalf("got %v, want %v", err, want)
				}
				r.Close()
				r.wantCleaned(0, 1)
			})
		})
	}
}

func TestUpgradedBodyStaysWritable(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		body, err := r.get("/upgrade")
		if _, ok := body.(io.Writer); !ok {
			t.Errorf("the body is a %T, and the error %v", body, err)
		}
	})
}

func TestFailedPoolNeverFallsBackToOldCredentials(t *testing.T) {
	run(t, func(t *testing.T, r *rig) {
		r.begin().Close()
		r.err = errBroken
		r.SetTrust(new(trust.Trust))
		if err := r.Prepare(); !errors.Is(err, errBroken) {
			t.Errorf("Prepare gave %v", err)
		}
		if _, err := r.get("/"); !errors.Is(err, errBroken) {
			t.Errorf("a request gave %v", err)
		}
		r.err = nil
		r.begin().Close()
		if n := r.pools[0].requests.Load(); n != 1 {
			t.Errorf("the old pool had %d requests", n)
		}
	})
}

func TestRequestAfterCloseKeepsNoPool(t *testing.T) {
	run(t, func(_ *testing.T, r *rig) {
		r.Close()
		for i := range 2 {
			r.begin().Close()
			r.wantCleaned(i, 1)
		}
	})
}
