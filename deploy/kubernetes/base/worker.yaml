# One pod holds all of a node's devices: NCCL's direct paths do not cross containers.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tlworker
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tlworker
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 100%  # so that a job restarts once, and not once for each node
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tlworker
    spec:
      # Jobs save on SIGTERM. Allow more than their longest step and save.
      terminationGracePeriodSeconds: 1800
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The daemon is root, so that ranks, which run as the image's user tlworker, cannot read its token or its state.
      securityContext:
        runAsUser: 0
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tlworker
          image: tlworker
          command: [tlworker]
          args:
            - --config=/root/config/worker.yaml
            - --state-dir=/root/state
            - --run-as=tlworker
            - --name=$(NODE_NAME)
            - --advertise=$(POD_IP)
            - --snapshot-memory=$(SNAPSHOT_MEMORY)
            - --linger=2m  # its state goes with the pod, and an update replaces the coordinator at the same time
            - --http=0.0.0.0:7422
            - --log-format=json
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 7422}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150  # a cold GPU driver can take minutes
          # Patient, since a restart kills the ranks. It does not depend on the coordinator.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [KILL, SETGID, SETUID]}
          volumeMounts:
            # fsGroup opens every volume to the ranks' group, so these two lie where only root can enter.
            # The whole Secret, since a subPath would never see a new token.
            - {name: config, mountPath: /root/config, readOnly: true}
            - {name: state, mountPath: /root/state}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          secret: {secretName: tlworker-config, defaultMode: 0440}
        - name: state
          emptyDir: {}
        # The default of 64 MiB is too little for NCCL and for PyTorch's data loaders.
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: data
          persistentVolumeClaim: {claimName: tlcoord-data}
