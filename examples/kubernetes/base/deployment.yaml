apiVersion: apps/v1
kind: Deployment
metadata:
  name: caddy
spec:
  replicas: 2
  selector:
    matchLabels:
      app: caddy
  template:
    metadata:
      labels:
        app: caddy
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: caddy
          image: caddy-certmount
          imagePullPolicy: IfNotPresent
          command: [caddy, run, --config, /etc/caddy/Caddyfile]
          env:
            - {name: PORT, value: "8443"}
            - {name: HEALTH_PORT, value: "8080"}
            - {name: CADDY_ADMIN, value: unix//data/admin.sock}
            - {name: XDG_DATA_HOME, value: /data}
            - {name: XDG_CONFIG_HOME, value: /data}
          ports:
            - name: https
              containerPort: 8443
            - name: health
              containerPort: 8080
          # Ready once the certificate works, and while the last good one does.
          readinessProbe:
            httpGet:
              path: /ready
              port: health
            periodSeconds: 5
          livenessProbe:
            tcpSocket:
              port: https
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            # No subPath: kubelet never updates one.
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            - {name: config, mountPath: /etc/caddy, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: tls
          secret:
            secretName: app-tls
            optional: true # the pod may start first
            defaultMode: 0440
        - name: config
          configMap:
            name: caddy
        # It outlives a container but not its pod; in memory, since it holds a key.
        - name: data
          emptyDir:
            medium: Memory
