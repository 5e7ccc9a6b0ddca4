# The clock starts at 0, so a date is the seconds from the start of a test.
rule_files: [alerts.yml]
tests:
  - name: a third of the life is left, or 30 days of a year
    interval: 1m
    input_series:
      - series: caddy_certmount_not_before_timestamp_seconds{path="/day",role="server"}
        values: "-57600x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/day",role="server"}
        values: "28800x30"
      - series: caddy_certmount_serving{path="/day",role="server"}
        values: "1x30"
      - series: caddy_certmount_not_before_timestamp_seconds{path="/week",role="server"}
        values: "-345600x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/week",role="server"}
        values: "172800x30"
      - series: caddy_certmount_serving{path="/week",role="server"}
        values: "1x30"
      - series: caddy_certmount_not_before_timestamp_seconds{path="/year",role="server"}
        values: "-28944000x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/year",role="server"}
        values: "2592000x30"
      - series: caddy_certmount_serving{path="/year",role="server"}
        values: "1x30"
    alert_rule_test:
      - {eval_time: 30m, alertname: CertmountExpiresSoon, exp_alerts: []}
      - {eval_time: 30m, alertname: CertmountNothingToServe, exp_alerts: []}

  - name: the renewal is overdue
    interval: 1m
    input_series:
      - series: caddy_certmount_not_before_timestamp_seconds{path="/day",role="server"}
        values: "-78600x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/day",role="server"}
        values: "7800x30"
      - series: caddy_certmount_serving{path="/day",role="server"}
        values: "1x30"
      - series: caddy_certmount_not_before_timestamp_seconds{path="/week",role="server"}
        values: "-474600x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/week",role="server"}
        values: "43800x30"
      - series: caddy_certmount_serving{path="/week",role="server"}
        values: "1x30"
      - series: caddy_certmount_not_before_timestamp_seconds{path="/year",role="server"}
        values: "-30412200x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/year",role="server"}
        values: "1123800x30"
      - series: caddy_certmount_serving{path="/year",role="server"}
        values: "1x30"
    alert_rule_test:
      - {eval_time: 4m, alertname: CertmountExpiresSoon, exp_alerts: []}
      - eval_time: 10m
        alertname: CertmountExpiresSoon
        exp_alerts:
          - exp_labels: {path: /day, role: server, severity: critical}
            exp_annotations:
              summary: What /day serves expires in 2h 0m 0s
              action: See why it has not been renewed.
          - exp_labels: {path: /week, role: server, severity: critical}
            exp_annotations:
              summary: What /week serves expires in 12h 0m 0s
              action: See why it has not been renewed.
          - exp_labels: {path: /year, role: server, severity: critical}
            exp_annotations:
              summary: What /year serves expires in 13d 0h 0m 0s
              action: See why it has not been renewed.

  - name: a bootstrap pair in its last hours, an unlistable glob, and a Secret that came late
    interval: 1m
    input_series:
      - series: caddy_certmount_not_before_timestamp_seconds{path="/bootstrap",role="server"}
        values: "-81000x30"
      - series: caddy_certmount_not_after_timestamp_seconds{path="/bootstrap",role="server"}
        values: "5400x30"
      - series: caddy_certmount_serving{path="/bootstrap",role="server"}
        values: "0x30"
      - series: caddy_certmount_serving{path="/live/*",role="server"}
        values: "0x30"
      - series: caddy_certmount_serving{path="/late",role="server"}
        values: "0x3 1x27"
    alert_rule_test:
      - {eval_time: 4m, alertname: CertmountNothingToServe, exp_alerts: []}
      - eval_time: 10m
        alertname: CertmountNothingToServe
        exp_alerts:
          - exp_labels: {path: /bootstrap, role: server, severity: critical}
            exp_annotations:
              summary: /bootstrap has nothing valid to serve
              action: Run `caddy certmount status` for the cause.
          - exp_labels: {path: /live/*, role: server, severity: critical}
            exp_annotations:
              summary: /live/* has nothing valid to serve
              action: Run `caddy certmount status` for the cause.
      - {eval_time: 10m, alertname: CertmountExpiresSoon, exp_alerts: []}

  - name: a stale mount, and one that was fixed
    interval: 1m
    input_series:
      - series: caddy_certmount_stale{path="/stale",role="server"}
        values: "1x30"
      - series: caddy_certmount_stale{path="/fixed",role="server"}
        values: "1x10 0x20"
    alert_rule_test:
      - {eval_time: 14m, alertname: CertmountStale, exp_alerts: []}
      - eval_time: 16m
        alertname: CertmountStale
        exp_alerts:
          - exp_labels: {path: /stale, role: server, severity: warning}
            exp_annotations:
              summary: /stale serves its last good content, and not its files
              action: Run `caddy certmount status` for the cause.

  - name: an overdue list, and one that came a little late
    interval: 1m
    input_series:
      - series: caddy_certmount_crl_next_update_timestamp_seconds{path="/overdue",role="trust"}
        values: "300x30"
      - series: caddy_certmount_crl_next_update_timestamp_seconds{path="/late",role="trust"}
        values: "300x10 86400x20"
    alert_rule_test:
      - {eval_time: 19m, alertname: CertmountRevocationListOverdue, exp_alerts: []}
      - eval_time: 22m
        alertname: CertmountRevocationListOverdue
        exp_alerts:
          - exp_labels: {path: /overdue, role: trust, severity: warning}
            exp_annotations:
              summary: A revocation list of /overdue is past its next update
              action: Publish the current list.

  - name: peers that no CRL covers, one such refusal, and other reasons
    interval: 1m
    input_series:
      - series: caddy_certmount_peer_refusals_total{path="/locked",role="trust",reason="no_crl"}
        values: "0+1x15 15x15"
      - series: caddy_certmount_peer_refusals_total{path="/once",role="trust",reason="no_crl"}
        values: "0 1x29"
      - series: caddy_certmount_peer_refusals_total{path="/strangers",role="trust",reason="untrusted"}
        values: "0+600x30"
      - series: caddy_certmount_peer_refusals_total{path="/strangers",role="trust",reason="expired"}
        values: "0+600x30"
    alert_rule_test:
      - {eval_time: 5m, alertname: CertmountPeersLockedOut, exp_alerts: []}
      - eval_time: 7m
        alertname: CertmountPeersLockedOut
        exp_alerts:
          - exp_labels: {path: /locked, role: trust, severity: critical}
            exp_annotations:
              summary: /locked refuses peers because no valid CRL covers them
              action: Publish the CA's current CRL. `caddy certmount status` names the CA.
      - {eval_time: 21m, alertname: CertmountPeersLockedOut, exp_alerts: []}

  - name: peers that keep trying, a short burst, a restart, and refusals that are meant
    interval: 1m
    input_series:
      - series: caddy_certmount_peer_refusals_total{path="/seldom",role="trust",reason="expired"}
        values: "0x4 1x4 2x4 3x4 4x4"
      - series: caddy_certmount_peer_refusals_total{path="/config",role="trust",reason="wrong_name"}
        values: "0+5x25"
      - series: caddy_certmount_peer_refusals_total{path="/config",role="trust",reason="wrong_usage"}
        values: "0+5x25"
      - series: caddy_certmount_peer_refusals_total{path="/burst",role="trust",reason="expired"}
        values: "0 100 200x23"
      - series: caddy_certmount_peer_refusals_total{path="/restarted",role="trust",reason="expired"}
        values: "50x5 0x20"
      - series: caddy_certmount_peer_refusals_total{path="/meant",role="trust",reason="revoked"}
        values: "0+60x25"
      - series: caddy_certmount_peer_refusals_total{path="/meant",role="trust",reason="denied"}
        values: "0+60x25"
      - series: caddy_certmount_peer_refusals_total{path="/strangers",role="trust",reason="untrusted"}
        values: "0+60x25"
    alert_rule_test:
      - {eval_time: 15m, alertname: CertmountPeersRefused, exp_alerts: []}
      - eval_time: 21m
        alertname: CertmountPeersRefused
        exp_alerts:
          - exp_labels: {path: /seldom, role: trust, reason: expired, severity: warning}
            exp_annotations:
              summary: /seldom keeps refusing peers as expired
              action: Look for "refused a peer" in Caddy's log, which names each peer.
          - exp_labels: {path: /config, role: trust, reason: wrong_name, severity: warning}
            exp_annotations:
              summary: /config keeps refusing peers as wrong_name
              action: Look for "refused a peer" in Caddy's log, which names each peer.
          - exp_labels: {path: /config, role: trust, reason: wrong_usage, severity: warning}
            exp_annotations:
              summary: /config keeps refusing peers as wrong_usage
              action: Look for "refused a peer" in Caddy's log, which names each peer.

  - name: after a day, a CA is removed too early, beside steady strangers, a few, and a short scan
    interval: 1m
    input_series:
      - series: caddy_certmount_peer_refusals_total{path="/quiet",role="trust",reason="untrusted"}
        values: "0x1500 30+30x29"
      - series: caddy_certmount_peer_refusals_total{path="/noisy",role="trust",reason="untrusted"}
        values: "0+5x1500 7800+300x29"
      - series: caddy_certmount_peer_refusals_total{path="/steady",role="trust",reason="untrusted"}
        values: "0+60x1530"
      - series: caddy_certmount_peer_refusals_total{path="/few",role="trust",reason="untrusted"}
        values: "0x1500 1x2 2x2 3x2 4x2 5x2 6x2 7x2 8x2"
      - series: caddy_certmount_peer_refusals_total{path="/scanned",role="trust",reason="untrusted"}
        values: "0x1500 1000x29"
    alert_rule_test:
      - {eval_time: 25h14m, alertname: CertmountUntrustedPeersSurge, exp_alerts: []}
      - eval_time: 25h20m
        alertname: CertmountUntrustedPeersSurge
        exp_alerts:
          - exp_labels: {path: /quiet, role: trust, reason: untrusted, severity: warning}
            exp_annotations:
              summary: /quiet refuses far more peers as untrusted than usual
              action: Look for "refused a peer" in Caddy's log. If the issuer is one of your CAs, add it to the bundle.
          - exp_labels: {path: /noisy, role: trust, reason: untrusted, severity: warning}
            exp_annotations:
              summary: /noisy refuses far more peers as untrusted than usual
              action: Look for "refused a peer" in Caddy's log. If the issuer is one of your CAs, add it to the bundle.

  - name: a new replica has no day to compare with
    interval: 1m
    input_series:
      - series: caddy_certmount_peer_refusals_total{path="/new",role="trust",reason="untrusted"}
        values: "0+30x20"
    alert_rule_test:
      - eval_time: 20m
        alertname: CertmountUntrustedPeersSurge
        exp_alerts:
          - exp_labels: {path: /new, role: trust, reason: untrusted, severity: warning}
            exp_annotations:
              summary: /new refuses far more peers as untrusted than usual
              action: Look for "refused a peer" in Caddy's log. If the issuer is one of your CAs, add it to the bundle.

  - name: a replica that is left behind, one that is a little late, and mounts that are not replicas
    interval: 1m
    input_series:
      - series: caddy_certmount_info{job="web",instance="a",path="/behind",role="server",serial="1",sha256="new"}
        values: "1x30"
      - series: caddy_certmount_info{job="web",instance="b",path="/behind",role="server",serial="1",sha256="new"}
        values: "1x30"
      - series: caddy_certmount_info{job="web",instance="c",path="/behind",role="server",serial="1",sha256="old"}
        values: "1x30"
      - series: caddy_certmount_info{job="web",instance="a",path="/late",role="server",sha256="new"}
        values: "1x30"
      - series: caddy_certmount_info{job="web",instance="b",path="/late",role="server",sha256="old"}
        values: "1x10 stale"
      - series: caddy_certmount_info{job="web",instance="b",path="/late",role="server",sha256="new"}
        values: "_x11 1x19"
      - series: caddy_certmount_info{job="web",instance="a",path="/late",role="server",file="rsa.crt",sha256="rsa"}
        values: "1x30"
      - series: caddy_certmount_info{job="web",instance="a",path="/late",role="client",sha256="client"}
        values: "1x30"
      - series: caddy_certmount_info{job="api",instance="d",path="/late",role="server",sha256="api"}
        values: "1x30"
      - series: caddy_certmount_info{job="web",namespace="staging",instance="e",path="/late",role="server",sha256="staging"}
        values: "1x30"
    alert_rule_test:
      - {eval_time: 14m, alertname: CertmountReplicasDisagree, exp_alerts: []}
      - eval_time: 16m
        alertname: CertmountReplicasDisagree
        exp_alerts:
          - exp_labels: {job: web, path: /behind, role: server, severity: warning}
            exp_annotations:
              summary: Replicas serve 2 different certificates from /behind
              action: Compare `caddy_certmount_info` by instance, and run `caddy certmount status` on the one that is behind.

  - name: a warning that lasts while another comes, one that passes, and none
    interval: 1m
    input_series:
      - series: caddy_certmount_warnings{path="/lasts",role="server"}
        values: "1x30 2x40"
      - series: caddy_certmount_warnings{path="/passes",role="server"}
        values: "1x50 0x20"
      - series: caddy_certmount_warnings{path="/none",role="server"}
        values: "0x70"
    alert_rule_test:
      - {eval_time: 59m, alertname: CertmountWarningLasts, exp_alerts: []}
      - eval_time: 61m
        alertname: CertmountWarningLasts
        exp_alerts:
          - exp_labels: {path: /lasts, role: server, severity: warning}
            exp_annotations:
              summary: /lasts has had a warning for an hour
              action: Run `caddy certmount status` to read it.
