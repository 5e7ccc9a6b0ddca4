# Each tenant's Secret is a directory of one projected volume:
#   kubectl create secret tls tenant-a-tls --cert fullchain.pem --key privkey.pem
# A listed Secret may come, change and go while the pods run. Changing the list restarts them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: caddy
    behavior: merge
    files: [site-tenants.caddy]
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
                  - {name: tenants, mountPath: /etc/tenants, readOnly: true}
            volumes:
              - name: tenants
                projected:
                  defaultMode: 0440
                  sources:
                    - secret:
                        name: tenant-a-tls
                        optional: true # else one absent Secret holds up all the others
                        items: [{key: tls.crt, path: a/tls.crt}, {key: tls.key, path: a/tls.key}]
                    - secret:
                        name: tenant-b-tls
                        optional: true
                        items: [{key: tls.crt, path: b/tls.crt}, {key: tls.key, path: b/tls.key}]
