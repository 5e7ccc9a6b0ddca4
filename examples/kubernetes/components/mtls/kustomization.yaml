# Clients of app.example.com need a certificate from a CA in the ConfigMap client-ca:
#   kubectl create configmap client-ca --from-file ca.crt
# It is not generated here, since a generated name would restart the pods on each change.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: caddy
    behavior: merge
    files: [app-mtls.caddy]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: caddy}
      spec:
        template:
          spec:
            containers:
              - name: caddy
                volumeMounts:
                  - {name: client-ca, mountPath: /etc/client-ca, readOnly: true}
            volumes:
              # Not optional: Caddy does not start without its trust.
              - name: client-ca
                configMap: {name: client-ca}
