package caddytest

import (
	"os"
	"testing"
	"time"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// BenchmarkFlatFolder compares one rotation in a flat folder with one in a glob
// of directories. Both are written by a rename and have the least settle, since
// only a swap of ..data does not wait.
func BenchmarkFlatFolder(b *testing.B) {
	rotations := func(pattern string, file func(host string) string) func(int) float64 {
		c, dir := New(b), b.TempDir()
		stage := func(i int) (cert *pki.Cert, rename func()) {
			cert, path := Issuer.Leaf(pki.Names(tenantName(i))), file(tenantName(i))
			pki.Files{path + "~": pki.Join(cert.ChainPEM(), cert.KeyPEM())}.Write(dir)
			return cert, func() { pki.Check(os.Rename(dir+"/"+path+"~", dir+"/"+path)) }
		}
		for i := range fleetSize {
			_, rename := stage(i)
			rename()
		}
		c.Start(c.Config(`{"certificates":{"load_mounts":[{"path":"` + dir + pattern + `"}]}}`))
		return func(round int) float64 {
			cert, rename := stage(round * 7919 % fleetSize)
			quiet()
			start := time.Now()
			for rename(); !c.Serves(cert); {
				if time.Since(start) > patience {
					b.Fatal("the new certificate is not served")
				}
			}
			return milliseconds(time.Since(start))
		}
	}
	compare("Swap latency, 1 of 10,000, ms", 300,
		&contender{name: "a glob of directories", sample: rotations("/*", func(host string) string { return host + "/site.pem" })},
		&contender{name: "a glob of files", sample: rotations("/*.pem", func(host string) string { return host + ".pem" })})
}
