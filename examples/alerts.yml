# These rules work unchanged for certificates that live a day or a year.
groups:
  - name: certmount
    rules:
      # Nothing at all, a bootstrap pair, something expired, a glob that cannot be listed,
      # or a CRL that locks all of a CA's peers out.
      - alert: CertmountNothingToServe
        expr: caddy_certmount_serving == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.path }} has nothing valid to serve"
          action: Run `caddy certmount status` for the cause.

      # The last tenth of its life, and at most two weeks: issuers renew before that.
      - alert: CertmountExpiresSoon
        expr: |
          caddy_certmount_not_after_timestamp_seconds - time()
            < clamp_max((caddy_certmount_not_after_timestamp_seconds - caddy_certmount_not_before_timestamp_seconds) / 10, 14 * 86400)
          and caddy_certmount_serving == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "What {{ $labels.path }} serves expires in {{ $value | humanizeDuration }}"
          action: See why it has not been renewed.

      - alert: CertmountStale
        expr: caddy_certmount_stale == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.path }} serves its last good content, and not its files"
          action: Run `caddy certmount status` for the cause.

      - alert: CertmountRevocationListOverdue
        expr: caddy_certmount_crl_next_update_timestamp_seconds < time()
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A revocation list of {{ $labels.path }} is past its next update"
          action: Publish the current list.

      # Only a peer of a trusted CA can be refused as no_crl, so this is an outage.
      - alert: CertmountPeersLockedOut
        expr: sum without (reason) (rate(caddy_certmount_peer_refusals_total{reason="no_crl"}[5m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.path }} refuses peers because no valid CRL covers them"
          action: Publish the CA's current CRL. `caddy certmount status` names the CA.

      # A peer keeps trying with a certificate that was not renewed, or does not fit the config.
      # This pages no one, because any client can send an expired certificate of its own making.
      # Revoked and denied peers are left out, because those refusals are meant.
      - alert: CertmountPeersRefused
        expr: rate(caddy_certmount_peer_refusals_total{reason=~"expired|wrong_name|wrong_usage"}[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.path }} keeps refusing peers as {{ $labels.reason }}"
          action: Look for "refused a peer" in Caddy's log, which names each peer.

      # Anyone can be refused as untrusted, but so are all peers of a CA that was removed too early.
      # So this needs more than one refusal a minute, and ten times the rate of the day before.
      - alert: CertmountUntrustedPeersSurge
        expr: |
          rate(caddy_certmount_peer_refusals_total{reason="untrusted"}[5m]) > 1 / 60
          unless rate(caddy_certmount_peer_refusals_total{reason="untrusted"}[5m])
            < 10 * rate(caddy_certmount_peer_refusals_total{reason="untrusted"}[1d] offset 1h)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.path }} refuses far more peers as untrusted than usual"
          action: Look for "refused a peer" in Caddy's log. If the issuer is one of your CAs, add it to the bundle.

      # Replicas share a job and a namespace. Leave out a path where each has a certificate of its own.
      - alert: CertmountReplicasDisagree
        expr: |
          count by (job, namespace, path, role, file) (
            count by (job, namespace, path, role, file, sha256) (caddy_certmount_info)
          ) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Replicas serve {{ $value }} different certificates from {{ $labels.path }}"
          action: Compare `caddy_certmount_info` by instance, and run `caddy certmount status` on the one that is behind.

      - alert: CertmountWarningLasts
        expr: caddy_certmount_warnings > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.path }} has had a warning for an hour"
          action: Run `caddy certmount status` to read it.
