package caddytest

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// listeners counts the process's listening TCP sockets by address. It finds
// none except on Linux.
func (c *Caddy) listeners() map[string]int {
	own := make(map[string]bool)
	for _, descriptor := range pki.Must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", c.process.Pid))) {
		target, _ := os.Readlink(descriptor) // it may have gone
		own[target] = true
	}
	counts := make(map[string]int)
	for _, name := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		for inode, address := range listening(name) {
			if own["socket:["+inode+"]"] {
				counts[address]++
			}
		}
	}
	return counts
}

// listening maps the inodes of a socket table's listeners to their addresses.
func listening(table string) map[string]string {
	const address, state, inode, listen = 1, 3, 9, "0A"
	file, err := os.Open(table)
	if err != nil {
		return nil
	}
	defer file.Close()
	found, rows := make(map[string]string), bufio.NewScanner(file)
	rows.Scan() // the heading
	for rows.Scan() {
		fields := strings.Fields(rows.Text())
		if fields[state] != listen {
			break // listeners come first, and the rest can be long
		}
		found[fields[inode]] = fields[address]
	}
	return found
}

// withOldListenersClosed runs a load and waits for the listeners it replaced.
// Caddy closes them a moment after it has answered, and until then they reset a
// connection or serve it with the old config.
func (c *Caddy) withOldListenersClosed(load func()) {
	c.T.Helper()
	before := c.listeners()
	load()
	Eventually(c.T, "the old listeners are closed", func() bool {
		for address, count := range c.listeners() {
			if count > max(1, before[address]) {
				return false
			}
		}
		return true
	})
}
