apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: caddy
spec:
  selector:
    matchLabels:
      app: caddy
  podMetricsEndpoints:
    - port: health
      path: /metrics
