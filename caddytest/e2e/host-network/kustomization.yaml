# For a one-node cluster with no pod network. The replicas share the node's
# ports, so each takes a free one for HTTPS and logs it. Both listen on the
# health port, where either may answer.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment}
    patch: |
      - {op: add, path: /spec/template/spec/hostNetwork, value: true}
      - {op: replace, path: /spec/template/spec/containers/0/env/0, value: {name: PORT, value: "0"}}
      - {op: remove, path: /spec/template/spec/containers/0/ports}
      - {op: replace, path: /spec/template/spec/containers/0/readinessProbe/httpGet/port, value: 8080}
      - {op: remove, path: /spec/template/spec/containers/0/livenessProbe}
