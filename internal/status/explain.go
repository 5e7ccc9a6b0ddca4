package status

import "github.com/certmount/caddy-certmount/internal/status/fault"

// An Explanation says which certificate a server gives to a handshake for a name.
type Explanation struct {
	// Listen are the addresses of the server.
	Listen []string `json:"listen"`
	// Served is nil if the handshake gets no certificate.
	Served *Choice `json:"served"`
	// Works is set if a client can connect. If not, Reason and Error say why.
	Works  bool         `json:"works"`
	Reason fault.Reason `json:"reason"`
	Error  string       `json:"error"`
	// Others are some of the certificates that cover the name and were not chosen.
	Others []Choice `json:"others"`
	// Mounts are some of the faulty mounts that might otherwise have served the name.
	Mounts []MountFault `json:"mounts"`
}

// A MountFault is what is wrong with one mount.
type MountFault struct {
	Path   string       `json:"path"`
	State  State        `json:"state"`
	Reason fault.Reason `json:"reason"`
	Error  string       `json:"error"`
}

// A Choice is a certificate for a name, and why it is or is not served.
type Choice struct {
	// Path is the path of the certificate's mount. It is empty if Caddy itself manages or loaded
	// the certificate.
	Path string `json:"path"`
	*Summary
	Why string `json:"why"`
}

// A PeerVerdict says whether one module accepts a peer's chain.
type PeerVerdict struct {
	// Module is verifier, handler or transport.
	Module string `json:"module"`
	Path   string `json:"path"`
	// Where has a verifier's server names, or else the listen addresses of the module's server.
	Where    []string `json:"where"`
	Accepted bool     `json:"accepted"`
	Reason   string   `json:"reason"`
	Error    string   `json:"error"`
}
