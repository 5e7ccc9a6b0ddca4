# What no example shows: a subPath.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: caddy
    behavior: merge
    files: [site-frozen.caddy]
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
                  - {name: frozen, mountPath: /etc/frozen/tls.crt, subPath: tls.crt}
                  - {name: frozen, mountPath: /etc/frozen/tls.key, subPath: tls.key}
            volumes:
              - name: frozen
                secret: {secretName: frozen}
