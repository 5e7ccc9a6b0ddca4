package testpki

import (
	"encoding/base64"
	"io"
	"net/http"
	"net/url"
	"path"

	"golang.org/x/crypto/ocsp"
)

// OCSPRequest reads a request to a responder, sent by GET or by POST.
func OCSPRequest(r *http.Request) (*ocsp.Request, error) {
	if r.Method == http.MethodPost {
		return ocsp.ParseRequest(Must(io.ReadAll(r.Body)))
	}
	return ocsp.ParseRequest(Must(base64.StdEncoding.DecodeString(Must(url.PathUnescape(path.Base(r.URL.EscapedPath()))))))
}
