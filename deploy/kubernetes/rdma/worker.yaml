apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tlworker-gpu
spec:
  template:
    spec:
      # Kubernetes gives added capabilities only to root. So the container starts as root, and setpriv changes to the
      # worker's user with IPC_LOCK as an ambient capability, which every rank inherits.
      securityContext:
        runAsNonRoot: false
        runAsUser: 0
      containers:
        - name: tlworker
          command:
            - setpriv
            - --reuid=$(TLWORKER_UID)
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - --securebits=+no_setuid_fixup  # keeps it when a run-as worker changes to the ranks' user
            - tlworker
          env:
            - {name: HOME, value: /home/tlworker}  # the container runtime would set root's
          securityContext:
            capabilities:
              # setpriv needs SETPCAP and SETUID. This list replaces run-as's, so it also has KILL and SETGID.
              add: [IPC_LOCK, KILL, SETGID, SETPCAP, SETUID]
          resources:
            # Fit this to the resourceName in your device plugin's configuration. One unit gives all of its devices.
            limits: {rdma/rdma_shared_device_a: "1"}
