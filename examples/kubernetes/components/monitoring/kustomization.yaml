# For the Prometheus Operator. Add the labels that your Prometheus selects, if it asks for any.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
  - rules.yaml
