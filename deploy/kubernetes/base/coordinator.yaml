apiVersion: v1
kind: Service
metadata:
  name: tlcoord
spec:
  # Not headless, and not waiting for a probe: workers must find a restarted coordinator within the heartbeat timeout.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tlcoord
  ports:
    - {name: grpc, port: 7420, targetPort: grpc}
    - {name: http, port: 7421, targetPort: http, appProtocol: https}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: state-tlcoord-0
spec:
  # One node at a time can mount it, and a lock in it admits one coordinator on that node.
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}  # twice the default of --log-limit
---
# Not a StatefulSet, whose pod stays on a dead node until an operator deletes it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tlcoord
spec:
  replicas: 1  # never more: each would be a cluster of its own
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: tlcoord
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tlcoord
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The default of 5 minutes, with the volume's move, could pass the workers' --orphan-timeout.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The Secret only seeds the volume. `tlcoord token` changes the copy, and a revoked token must stay so.
        - name: seed-credentials
          image: tlcoord
          command:
            - sh
            - -ec
            - |
              cd /var/lib/tlcoord
              if [ ! -e credentials.json ]; then
                install --mode=600 /etc/tlcoord/credentials.json seed
                sync seed
                mv seed credentials.json
              fi
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/tlcoord}
            - {name: credentials, mountPath: /etc/tlcoord, readOnly: true}
      containers:
        - name: tlcoord
          image: tlcoord
          command: [tlcoord, serve]
          args:
            - --state-dir=/var/lib/tlcoord
            - --listen=0.0.0.0:7420
            - --http=0.0.0.0:7421
            - --heartbeat-timeout=15s  # every node's proxy must learn a new pod's address
            - --log-format=json
          env:
            - {name: TLCOORD_CONFIG, value: /var/lib/tlcoord/client.yaml}  # for kubectl exec
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: http, containerPort: 7421}
          # Kubernetes' gRPC probes cannot speak TLS.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: *confined
          volumeMounts:
            - {name: state, mountPath: /var/lib/tlcoord}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: credentials
          secret: {secretName: tlcoord-credentials, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
        - name: state
          persistentVolumeClaim: {claimName: state-tlcoord-0}
