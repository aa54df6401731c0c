apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tlworker-gpu
spec:
  template:
    spec:
      # Kubernetes gives added capabilities only to root. setpriv makes IPC_LOCK an ambient one, which ranks inherit.
      containers:
        - name: tlworker
          command:
            - setpriv
            - --inh-caps=+ipc_lock
            - --ambient-caps=+ipc_lock
            - --securebits=+no_setuid_fixup  # keeps it when the worker changes to the ranks' user
            - tlworker
          securityContext:
            capabilities:
              # setpriv needs SETPCAP. This list replaces the base's, so it repeats the worker's three.
              add: [IPC_LOCK, KILL, SETGID, SETPCAP, SETUID]
          resources:
            # Fit this to the resourceName in your device plugin's configuration. One unit gives all of its devices.
            limits: {rdma/rdma_shared_device_a: "1"}
