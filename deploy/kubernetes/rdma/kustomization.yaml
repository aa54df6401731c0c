# Gives the GPU workers InfiniBand or RoCE devices, and lets their ranks lock memory.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The baseline level forbids IPC_LOCK.
  - target: {kind: Namespace}
    patch: |
      - {op: replace, path: /metadata/labels/pod-security.kubernetes.io~1enforce, value: privileged}
  - target: {kind: DaemonSet, name: tlworker-gpu}
    path: worker.yaml
