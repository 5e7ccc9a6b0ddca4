package caddytest

import (
	"crypto/tls"
	"errors"
	"fmt"
	"os/exec"
	"slices"

	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

func (h *history) host() string { return fmt.Sprintf("case%d.peers.test", h.seed) }

func (h *history) tls(client *credential) *tls.Config {
	pair := &tls.Certificate{Certificate: [][]byte{client.Raw}, PrivateKey: client.Key}
	for _, ca := range client.presents {
		pair.Certificate = append(pair.Certificate, ca.Raw)
	}
	config := TLS(h.host(), nil)
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	return config
}

// judgePeer holds a client's open stream and a fresh handshake against the oracles.
func (b *historyBatch) judgePeer(h *history, client *credential) error {
	want := h.admission(client)
	b.counts[[]string{"must be refused", "may be admitted", "must be admitted"}[want]]++
	stream, open := h.streams[client]
	switch {
	case open && want == mustAdmit:
		b.counts["streams kept"]++
		if err := stream.pingWithin(patience); err != nil {
			return fmt.Errorf("is accepted, and its stream ended: %w", err)
		}
	case open && want == mustRefuse:
		b.counts["streams ended"]++
		if !stream.ends() {
			return errors.New("is refused, and its stream goes on")
		}
	}
	if want != mustAdmit {
		h.hangUp(client)
	}

	err := Request(b.Addr, h.tls(client))
	admitted := err == nil
	switch {
	case !admitted && !isAlert(err), !admitted && want == mustAdmit:
		return fmt.Errorf("got %w", err)
	case admitted && want == mustRefuse:
		return errors.New("got in")
	}
	chain := pki.Bundle(client.Cert)
	for _, ca := range client.presents {
		chain = append(chain, pki.Bundle(ca.Cert)...)
	}
	verdicts := explainedPeer(b.Caddy, chain)
	if i := slices.IndexFunc(verdicts, func(v peerVerdict) bool { return v.Path == h.dir }); i < 0 || (verdicts[i].Reason == "") != admitted {
		return fmt.Errorf("admitted is %t, and explain says of %s: %v", admitted, h.dir, verdicts)
	}
	b.counts["explain agrees"]++
	if b.withOpenSSL && h.requireCRL && h.sound {
		if err := b.askOpenSSL(h, client, admitted); err != nil {
			return err
		}
	}
	if want == mustAdmit && !open {
		webSocket := slices.Index(h.clients, client)%2 == 0
		if stream, err = dialStream(b.T.Context(), NewClient(b.Addr, h.tls(client), !webSocket), webSocket); err != nil {
			return fmt.Errorf("can open no stream: %w", err)
		}
		h.streams[client] = stream
	}
	return nil
}

func (h *history) hangUp(client *credential) {
	if stream, open := h.streams[client]; open {
		_ = stream.Close() // the server may have ended it
		delete(h.streams, client)
	}
}

// askOpenSSL leaves out where OpenSSL differs by design: it tries one path, trusts only
// roots, wants lists above a bundled intermediate, and ignores those of a namesake.
func (b *historyBatch) askOpenSSL(h *history, client *credential, admitted bool) error {
	known := append(h.bundle(), client.presents...)
	paths := wholePaths(client, known)
	for _, c := range slices.Concat(paths...) {
		if len(h.namesakes(c.issuer)) > 0 || admitted && (len(c.issuer.editions) == 0 || len(c.issuer.certs) > 1 || !c.isRoot() && !c.issuer.isAmong(known)) {
			return nil
		}
	}
	if admitted && len(paths) == 1 && !paths[0][len(paths[0])-1].isRoot() {
		return nil
	}
	// Neither file may be empty, and Root is no part of any case.
	files := pki.Files{"client": pki.Bundle(client.Cert), "trusted": pki.Bundle(Root), "others": pki.Bundle(Root)}
	for _, ca := range known {
		name := map[bool]string{true: "trusted", false: "others"}[ca.isRoot()]
		files[name] = append(files[name], pki.Bundle(ca.Cert)...)
	}
	for _, a := range h.authorities {
		files["trusted"] = append(files["trusted"], a.onDisk...)
	}
	cmd := exec.Command("openssl", "verify", "-crl_check_all", "-no-CApath", "-no-CAstore", "-CAfile", "trusted", "-untrusted", "others", "client")
	cmd.Dir = b.Dir + "/openssl"
	files.Write(cmd.Dir)
	out, err := cmd.CombinedOutput()
	if err != nil && cmd.ProcessState.ExitCode() != 2 || (err == nil) != admitted {
		return fmt.Errorf("admitted is %t, and openssl says: %s(%v)", admitted, out, err) //nolint:errorlint // it may be nil
	}
	b.counts[map[bool]string{true: "openssl admits too", false: "openssl refuses too"}[admitted]]++
	return nil
}
