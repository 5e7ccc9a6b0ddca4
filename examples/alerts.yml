# These rules work unchanged for certificates that live a day or a year.
groups:
  - name: certmount
    rules:
      # Nothing at all, a bootstrap pair, something expired, or a glob that cannot be listed.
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
