package certmount_test

import (
	"encoding/json"
	"fmt"

	certmount "github.com/certmount/caddy-certmount"
)

// A Loader is the value of apps.tls.certificates.load_mounts in Caddy's JSON.
func ExampleLoader() {
	loader := certmount.Loader{
		{PairMount: certmount.PairMount{Path: "/etc/tls", Names: []string{"app.example.com"}}, Persist: true},
		{PairMount: certmount.PairMount{Path: "/etc/tenants/*"}, ExclusiveNames: true},
	}
	config, err := json.Marshal(loader)
	if err != nil {
		panic(err)
	}
	fmt.Println(loader.CaddyModule().ID)
	fmt.Println(string(config))
	// Output:
	// tls.certificates.load_mounts
	// [{"path":"/etc/tls","names":["app.example.com"],"persist":true},{"path":"/etc/tenants/*","exclusive_names":true}]
}
