# Clients of app.example.com need a certificate from a CA in the ConfigMap client-ca:
#   kubectl create configmap client-ca --from-file ca.crt
# It is not generated here, since a generated name would restart the pods on each change.
# To refuse a client, add a line to deny.txt and apply again. The pods follow it with no restart.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: caddy
    behavior: merge
    files: [app-mtls.caddy]
  - name: client-deny
    files: [deny.txt]
    options: {disableNameSuffixHash: true} # so that a change restarts no pod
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
                  - {name: client-deny, mountPath: /etc/client-deny, readOnly: true}
            volumes:
              # Not optional: Caddy does not start without its trust.
              - name: client-ca
                configMap: {name: client-ca}
              - name: client-deny
                configMap: {name: client-deny}
